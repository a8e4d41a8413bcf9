"""LU with partial pivoting, for batches of real or complex matrices.

The pivot search is a masked argmax, so no shape changes from step to step.
"""

import torch

from primrefs import refs


def lu(a):
    """`order`, `lower` and `upper`, such that the rows `order` of `a` are `lower @ upper`."""
    n = a.shape[-1]
    index = torch.arange(n, device=a.device)
    order = index.expand(a.shape[:-1])
    for k in range(n):
        best = refs.numpy.argmax(a[..., k].abs(), axis=-1, keepdims=True, where=index >= k)
        swap = torch.where(index == k, best, torch.where(index == best, k, index))
        a, order = a.take_along_dim(swap[..., None], -2), order.take_along_dim(swap, -1)

        pivot = a[..., k, k, None]
        factors = torch.where(index > k, a[..., k] / torch.where(pivot == 0, 1, pivot), 0)
        eliminated = a - factors[..., None] * torch.where(index > k, a[..., k, None, :], 0)
        a = torch.where((index > k)[:, None] & (index == k), factors[..., None], eliminated)
    return order, a.tril(-1) + torch.eye(n, dtype=a.dtype, device=a.device), a.triu()


if __name__ == "__main__":
    a = torch.randn(4, 4, dtype=torch.complex128)
    order, lower, upper = lu(a)
    print("largest residual:", (a[order] - lower @ upper).abs().max().item())
