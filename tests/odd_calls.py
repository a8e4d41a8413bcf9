"""Odd calls of every ref: 0-d, empty and permuted inputs, bad dims, and every dtype."""

import itertools
import math
from typing import NamedTuple

import torch

from primrefs.meta import dense_strides, dtypes

DTYPES = sorted(dtypes.STANDARD | {torch.uint16, torch.uint64, torch.complex32}, key=str)
LAYOUTS = [  # a shape, and its dims from outermost to innermost
    ((), ()),
    ((0,), (0,)),
    ((1,), (0,)),
    ((3,), (0,)),
    ((2, 0), (0, 1)),
    ((0, 4), (0, 1)),
    ((2, 4), (0, 1)),
    ((3, 4), (1, 0)),
    ((2, 1, 3), (2, 1, 0)),
    ((2, 4, 3), (1, 2, 0)),
    ((2, 4, 3, 5), (0, 2, 3, 1)),
]


def _grid(**choices):
    """Every combination of keyword arguments. `...` leaves one out."""
    return [
        {name: value for name, value in zip(choices, values, strict=True) if value is not ...}
        for values in itertools.product(*choices.values())
    ]


ONE = [0, -1, 1, 5, -5]
MANY = [..., None, *ONE, (), (0, 1), (-1, 0), (0, 0), (1, -1), (0, 7)]
KEEP = [..., True]
ORDERS = [..., 0, 1, -1, 0.5, 3, math.inf, -math.inf]
CASTS = [torch.bool, torch.int8, torch.uint16, torch.float16, torch.float64, torch.complex64]


def _with_casts(calls, **plain):
    return calls + [plain | {"dtype": dtype} for dtype in CASTS]


def _table(*rows):
    return {name: calls for names, calls in rows for name in names.split()}


ARGUMENTS = _table(
    ("sum mean nansum nanmean", _with_casts([{}, *_grid(dim=MANY[1:], keepdim=KEEP)], dim=0)),
    ("prod", _with_casts([{}, *_grid(dim=ONE, keepdim=KEEP)], dim=0)),
    ("amax amin logsumexp", _grid(dim=MANY[2:], keepdim=KEEP)),
    ("all any", [{}, *_grid(dim=MANY[1:], keepdim=KEEP)]),
    ("count_nonzero", _grid(dim=MANY)),
    ("argmax argmin aminmax", _grid(dim=[..., None, *ONE], keepdim=KEEP)),
    ("max min median nanmedian", [{}, *_grid(dim=ONE, keepdim=KEEP)]),
    ("var std var_mean std_mean", _grid(dim=MANY, keepdim=KEEP, correction=[0, 2.5])),
    ("cumsum cumprod softmax log_softmax", _with_casts(_grid(dim=ONE), dim=0)),
    ("cummax cummin logcumsumexp", _grid(dim=ONE)),
    ("linalg.vector_norm", _with_casts(_grid(ord=ORDERS, dim=MANY) + _grid(keepdim=[True]))),
    ("norm", _with_casts(_grid(p=[..., 1, math.inf, -1], dim=MANY) + _grid(keepdim=[True]))),
    ("trace", [{}]),
    ("mode", _grid(dim=[..., *ONE], keepdim=KEEP)),
    ("kthvalue", _grid(k=[0, 1, 3], dim=[..., *ONE], keepdim=KEEP)),
    ("topk", _grid(k=[-1, 0, 1, 3], dim=[..., *ONE])),
    ("quantile nanquantile", _grid(q=[0.5, 2.0], dim=[..., *ONE], keepdim=KEEP)),
    ("layer_norm rms_norm", _grid(normalized_shape=[(), (0,), (3,), (4,), (4, 3), (3, 5)])),
    ("group_norm", _grid(num_groups=[-1, 1, 2, 3])),
)


class Call(NamedTuple):
    shape: tuple
    order: tuple
    dtype: torch.dtype
    kwargs: dict

    def input(self, device="cpu"):
        strides = dense_strides(self.shape, self.order)
        x = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=device)
        return x.copy_(torch.arange(x.numel(), device=device).reshape(self.shape) % 5)


def odd_calls(name):
    for (shape, order), dtype, kwargs in itertools.product(LAYOUTS, DTYPES, ARGUMENTS[name]):
        yield Call(shape, order, dtype, kwargs)
