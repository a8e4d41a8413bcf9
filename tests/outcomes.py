"""What a call came to, in a form that compares across eager, refs and shape inference."""

import functools
import random
import warnings

import torch
from hypothesis import strategies as st

from primrefs import refs

# The refs follow the interface of torch 2.16. Before 2.14, these ops took other dtypes, or checked
# less of an empty input.
IS_OLDER_TORCH = torch.__version__ < "2.14"
CHANGED_SINCE = {"nansum", "nanmean", "cummax", "cummin", "trace", "group_norm"}


def is_comparable(name, x, kwargs):
    """Whether the installed eager has the interface that the refs follow, for this call."""
    is_ordinary = x.dtype in (torch.float32, torch.float64) and x.numel() and "dtype" not in kwargs
    return is_ordinary or not (IS_OLDER_TORCH and name in CHANGED_SINCE)


def ref_of(name):
    return functools.reduce(getattr, name.split("."), refs)


def eager_of(name):
    return functools.reduce(getattr, name.split("."), torch)


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def attempt(function, *args, **kwargs):
    """The results as a tuple, or the exception."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return as_tuple(function(*args, **kwargs))
    except Exception as error:
        return error


def describe(outcome, number=int):
    """An exception's type, or each result's shape, dtype and the strides that mean something."""
    if isinstance(outcome, Exception):
        # Other releases refuse the same calls, but some with other types.
        return type(outcome) if torch.__version__.startswith("2.16") else Exception
    described = []
    for x in outcome:
        shape = tuple(map(number, x.shape))
        moves = [size > 1 and 0 not in shape for size in shape]
        strides = tuple(number(s) if m else None for s, m in zip(x.stride(), moves, strict=True))
        described.append((shape, x.dtype, strides))
    return described


def seeds(count):
    """A fixed set of generators. Hypothesis's own draws change with the modules that are loaded."""
    return st.sampled_from(range(count)).map(random.Random)
