"""Non-local means: each pixel becomes a mean of the pixels around it whose patches look alike.

Both steps reduce views of the image, so the differences of all the patches are never stored.
"""

import torch
import torch.nn.functional as F

from primrefs import prims

SQUARED_DISTANCE = prims.Monoid(torch.add, identity=0.0, lift=lambda a, b: (a - b) ** 2)


def _weighted(distance, value):
    weight = torch.exp(-distance)
    return weight * value, weight


WEIGHTED_MEAN = prims.Monoid(
    lift=_weighted,
    combine=lambda p, q: (p[0] + q[0], p[1] + q[1]),
    identity=(0.0, 0.0),
    finish=lambda state: state[0] / state[1],  # a pixel's own weight is 1, so this is never 0 / 0
)


def _windows(x, radius):
    """A view with two more dims: the square around each place in the first two."""
    return x.unfold(0, 2 * radius + 1, 1).unfold(1, 2 * radius + 1, 1)


def denoise(image, strength, patch=1, search=3):
    """For a 2-d image. `patch` and `search` are radii, and `strength` is about the noise level."""
    padded = F.pad(image[None], [patch + search] * 4, mode="reflect")[0]
    theirs = _windows(_windows(padded, patch), search).permute(0, 1, 4, 5, 2, 3)
    own = theirs[:, :, search, None, search, None].expand_as(theirs)
    distance = prims.reduce(SQUARED_DISTANCE, (own, theirs), dims=(4, 5))
    scaled = distance / (2 * strength**2 * (2 * patch + 1) ** 2)
    return prims.reduce(WEIGHTED_MEAN, (scaled, theirs[..., patch, patch]), dims=(2, 3))


if __name__ == "__main__":
    stripes = (torch.arange(96) // 16 % 2).float()
    clean = (stripes[:, None] - stripes).abs()
    noisy = clean + 0.1 * torch.randn_like(clean)
    for name, image in ("noisy", noisy), ("denoised", denoise(noisy, strength=0.1)):
        print(f"{name}: root mean square error {(image - clean).square().mean().sqrt():.3f}")
