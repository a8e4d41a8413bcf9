"""Discounted returns, R[t] = reward[t] + discount[t] * R[t + 1], as one reverse scan.

Each step is the map R -> discount * R + reward, and such maps compose associatively.
"""

import torch

from primrefs import prims

AFFINE = prims.Monoid(
    combine=lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
    identity=(1.0, 0.0),
    finish=lambda state: state[1],
)


def discounted_returns(reward, done, gamma=0.99):
    """Along the last dim. An episode ends with the step at which `done` is true."""
    discount = gamma * (~done).to(reward.dtype)
    return prims.scan(AFFINE, (discount, reward), dim=reward.ndim - 1, reverse=True)


if __name__ == "__main__":
    done = torch.tensor([False, False, True, False, False])
    print(discounted_returns(torch.ones(5), done, gamma=0.5))
