"""References: torch's reductions, each written once as a short function of prims."""

from . import linalg, numpy
from .exponentials import log_softmax, logcumsumexp, logsumexp, softmax
from .extremes import amax, amin, aminmax, argmax, argmin, cummax, cummin, max, min
from .logic import all, any, count_nonzero
from .moments import std, std_mean, var, var_mean
from .normalization import group_norm, layer_norm, native_group_norm, native_layer_norm, rms_norm
from .norms import dist, norm
from .order import kthvalue, median, mode, nanmedian, nanquantile, quantile, topk
from .sums import cumprod, cumsum, mean, nanmean, nansum, prod, sum, trace

__all__ = [
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "dist",
    "group_norm",
    "kthvalue",
    "layer_norm",
    "linalg",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "mode",
    "nanmean",
    "nanmedian",
    "nanquantile",
    "nansum",
    "native_group_norm",
    "native_layer_norm",
    "norm",
    "numpy",
    "prod",
    "quantile",
    "rms_norm",
    "softmax",
    "std",
    "std_mean",
    "sum",
    "topk",
    "trace",
    "var",
    "var_mean",
]
