"""Inputs on which reductions have gone wrong in torch or elsewhere, by the kind of fault.

`fault.check(refs)` calls the refs directly. `fault.check(torch, wrap)` runs the same call in
torch's names through `wrap`, which may be a `torch.compile`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
import pytest
import torch
from outcomes import as_tuple


@dataclass(frozen=True)
class Fault:
    name: str
    make: Callable  # fresh inputs
    call: Callable  # of a namespace and the inputs
    right: Any  # a value, or the type of an exception
    rtol: float = 0
    grad: bool = False  # `right` is the gradient of the result's sum by the first input
    dtype: torch.dtype | None = None

    @property
    def raises(self):
        return isinstance(self.right, (type, tuple))

    def run(self, ops, wrap=lambda function: function):
        first, *rest = as_tuple(self.make())
        result = wrap(lambda *inputs: self.call(ops, *inputs))(
            first.requires_grad_(self.grad), *rest
        )
        return torch.autograd.grad(result.sum(), first)[0] if self.grad else result

    def check(self, ops, wrap=lambda function: function, wrapped_errors=()):
        """`wrapped_errors` are the types that `wrap` may raise in place of the right one."""
        if self.raises:
            with pytest.raises((*as_tuple(self.right), *wrapped_errors)):
                self.run(ops, wrap)
            return
        got = self.run(ops, wrap)
        assert got.shape == np.shape(self.right)
        assert self.dtype in (None, got.dtype)
        np.testing.assert_allclose(got.double().numpy(), self.right, rtol=self.rtol, atol=0)


KINDS = {
    "overflow": [
        Fault(
            "norm_overflow",
            lambda: torch.tensor([3e25, 4e25]),
            lambda ops, x: ops.linalg.vector_norm(x),
            5e25,
            rtol=1e-05,
        ),
        Fault(
            "norm_overflow_grad",
            lambda: torch.tensor([3e25, 4e25]),
            lambda ops, x: ops.linalg.vector_norm(x),
            [0.6, 0.8],
            rtol=1e-05,
            grad=True,
        ),
        Fault(
            "mean_overflow",
            lambda: torch.full((4,), 2e38),
            lambda ops, x: ops.mean(x),
            2e38,
            rtol=1e-06,
        ),
        Fault(
            "mean_half_overflow",
            lambda: torch.full((6,), 3e4, dtype=torch.float16),
            lambda ops, x: ops.mean(x),
            3e4,
            rtol=0.001,
        ),
        Fault(
            "quantile_wide",
            lambda: torch.tensor([-3e38, 3e38]),
            lambda ops, x: ops.quantile(x, 0.5),
            0.0,
        ),
        Fault(
            "prod_half",
            lambda: torch.tensor([512.0, 512.0, 2.0**-9, 2.0**-9], dtype=torch.float16),
            lambda ops, x: ops.prod(x),
            1.0,
            rtol=0.001,
        ),
        Fault(
            "logsumexp_half_long",
            lambda: torch.zeros(100_000, dtype=torch.float16),
            lambda ops, x: ops.logsumexp(x, 0),
            math.log(1e5),
            rtol=0.001,
        ),
    ],
    "underflow": [
        Fault(
            "std_tiny",
            lambda: torch.tensor([1e-25, 3e-25, 5e-25]),
            lambda ops, x: ops.std(x),
            2e-25,
            rtol=0.0001,
        ),
        Fault(
            "prod_underflow_grad",
            lambda: torch.tensor([1e-25, 1e-25, 4.0]),
            lambda ops, x: ops.prod(x),
            [4e-25, 4e-25, 0.0],
            rtol=0.0001,
            grad=True,
        ),
    ],
    "offset": [
        Fault(
            "var_offset",
            lambda: 3e6 + (torch.arange(3001) % 3).float(),
            lambda ops, x: ops.var(x),
            np.var(np.arange(3001) % 3, ddof=1),
            rtol=0.0001,
        ),
        Fault(
            "var_two_values",
            lambda: torch.tensor([2.0**24, 2.0**24 + 2]),
            lambda ops, x: ops.var(x),
            2.0,
            rtol=0.0001,
        ),
        Fault(
            "log_softmax_offset",
            lambda: torch.full((4,), 5e8),
            lambda ops, x: ops.log_softmax(x, 0),
            np.full(4, -math.log(4)),
            rtol=1e-05,
        ),
        Fault(
            "log_softmax_half_outer",
            lambda: torch.full((2, 3), -3e4, dtype=torch.float16),
            lambda ops, x: ops.log_softmax(x, 0),
            np.full((2, 3), -math.log(2)),
            rtol=0.001,
        ),
        Fault(
            "logsumexp_large_grad",
            lambda: torch.full((4,), -1e9),
            lambda ops, x: ops.logsumexp(x, 0),
            [0.25] * 4,
            rtol=0.0001,
            grad=True,
        ),
    ],
    "length": [
        Fault(
            "mean_large_n",
            lambda: torch.full((20_000_000,), 0.3),
            lambda ops, x: ops.mean(x),
            0.3,
            rtol=0.0001,
        ),
        Fault(
            "norm_large_n",
            lambda: torch.full((20_000_000,), 0.3),
            lambda ops, x: ops.linalg.vector_norm(x),
            0.3 * math.sqrt(2e7),
            rtol=0.0001,
        ),
        Fault(
            "l0_norm_large_n",
            lambda: torch.ones(20_000_000),
            lambda ops, x: ops.linalg.vector_norm(x, 0),
            2e7,
            rtol=1e-06,
        ),
        Fault(
            "sum_outer_large_n",
            lambda: torch.full((2_000_000, 8), 0.3),
            lambda ops, x: ops.sum(x, 0),
            [6e5] * 8,
            rtol=0.0001,
        ),
        Fault(
            "quantile_large",
            lambda: torch.ones(2**24 + 2),
            lambda ops, x: ops.quantile(x, 0.25),
            1.0,
        ),
    ],
    "ties": [
        Fault(
            "min_ties_index",
            lambda: torch.tensor([[4.0, 1.0, 7.0, 1.0] * 6]),
            lambda ops, x: ops.min(x, 1)[1],
            [1],
        ),
        Fault(
            "bool_max_index",
            lambda: torch.arange(40).reshape(1, 40) == 23,
            lambda ops, x: ops.max(x, 1)[1],
            [23],
        ),
        Fault(
            "tie_count_bf16",
            lambda: (torch.arange(1, 41) * 0.37).reshape(2, 20).bfloat16(),
            lambda ops, x: ops.sum(x / 3.1 == ops.amax(x / 3.1, 1, keepdim=True), 1),
            [1, 1],
        ),
        Fault(
            "amax_bf16_grad",
            lambda: (torch.arange(1, 41) * 0.37).reshape(2, 20).bfloat16(),
            lambda ops, x: ops.amax(x / 3.1, 1),
            np.tile(np.eye(20)[19] / 3.1, (2, 1)),
            rtol=0.01,
            grad=True,
        ),
    ],
    "special values": [
        Fault(
            "argmax_nan",
            lambda: torch.tensor([2.0, 9.0, nan, 1.0] * 5),
            lambda ops, x: ops.argmax(x),
            2,
        ),
        Fault(
            "sum_negative_zero",
            lambda: torch.tensor([-0.0, -0.0, -0.0]),
            lambda ops, x: torch.reciprocal(ops.sum(x)),
            inf,
        ),
        Fault(
            "softmax_overflowed_scale",
            lambda: (torch.tensor([[1e30, 2e30]]), torch.tensor([1e20])),
            lambda ops, x, y: ops.softmax(x * y, 1),
            [[nan, nan]],
        ),
        Fault(
            "mode_nan",
            lambda: torch.tensor([7.0, nan, 3.0, 7.0]),
            lambda ops, x: ops.mode(x)[0],
            7.0,
        ),
        Fault(
            "logsumexp_neg_inf_grad",
            lambda: torch.tensor([[-inf, -inf], [0.0, 0.0]]),
            lambda ops, x: ops.logsumexp(ops.logsumexp(x, 1), 0),
            [[0.0, 0.0], [0.5, 0.5]],
            rtol=1e-06,
            grad=True,
        ),
        Fault(
            "logsumexp_pos_inf_grad",
            lambda: torch.tensor([1.0, inf]),
            lambda ops, x: ops.logsumexp(x, 0),
            [0.0, 1.0],
            grad=True,
        ),
        Fault(
            "logcumsumexp_masked_grad",
            lambda: torch.tensor([-inf, 0.0, 0.0]),
            lambda ops, x: ops.logcumsumexp(x, 0)[2],
            [0.0, 0.5, 0.5],
            rtol=1e-05,
            grad=True,
        ),
        Fault(
            "nanmean_all_nan_row_grad",
            lambda: torch.tensor([[nan, nan], [1.0, 3.0]]),
            lambda ops, x: ops.nanmean(x, 1)[1],
            [[0.0, 0.0], [0.5, 0.5]],
            rtol=1e-06,
            grad=True,
        ),
        Fault(
            "prod_single_zero_grad",
            lambda: torch.tensor([0.0]),
            lambda ops, x: ops.prod(x, 0),
            [1.0],
            grad=True,
        ),
        Fault(
            "std_constant_grad",
            lambda: torch.full((3,), 7.0),
            lambda ops, x: ops.std(x),
            [0.0] * 3,
            grad=True,
        ),
    ],
    "dtype": [
        Fault(
            "uint8_amin",
            lambda: torch.arange(50, 87, dtype=torch.uint8),
            lambda ops, x: ops.amin(x),
            50,
        ),
        Fault(
            "any_uint8_dtype",
            lambda: torch.tensor([0, 7, 0], dtype=torch.uint8),
            lambda ops, x: ops.any(x),
            1,
            dtype=torch.uint8,
        ),
        Fault(
            "sum_half_to_bool",
            lambda: torch.ones(21, dtype=torch.float16),
            lambda ops, x: ops.sum(x, dtype=torch.bool),
            True,
        ),
        Fault(
            "cumsum_const_dtype",
            lambda: torch.zeros(2, 3),
            lambda ops, x: ops.cumsum(
                torch.ones(x.shape, dtype=torch.bool), 1, dtype=torch.float16
            ),
            [[1.0, 2.0, 3.0]] * 2,
            dtype=torch.float16,
        ),
        Fault(
            "cumsum_out_int",
            lambda: (torch.tensor([0.75, 0.75, 0.75]), torch.zeros(3, dtype=torch.int64)),
            lambda ops, x, y: ops.cumsum(x, 0, out=y),
            [0, 0, 0],
        ),
        Fault(
            "nansum_to_int",
            lambda: torch.tensor([4.0, nan, 5.0]),
            lambda ops, x: ops.nansum(x, dtype=torch.int32),
            9,
        ),
        Fault(
            "logsumexp_int_ref",
            lambda: torch.tensor([3, 250, 7]),
            lambda ops, x: ops.logsumexp(x, 0),
            250.0,
            rtol=1e-06,
        ),
        Fault(
            "var_complex_ref",
            lambda: torch.tensor([1j, -1j, 2, -2]),
            lambda ops, x: ops.var(x),
            10 / 3,
            rtol=1e-05,
        ),
        Fault(
            "sum_int8_dtype",
            lambda: torch.ones(32, dtype=torch.int8),
            lambda ops, x: ops.sum(x, dtype=torch.int8),
            32,
        ),
        Fault(
            "sum_cast_half",
            lambda: torch.tensor([2049.0, -2048.0]),
            lambda ops, x: ops.sum(x, dtype=torch.float16),
            0.0,
        ),
        Fault(
            "logsumexp_int8_wrap",
            lambda: torch.tensor([-100, 100], dtype=torch.int8),
            lambda ops, x: ops.logsumexp(x, 0),
            100.0,
            rtol=1e-06,
        ),
    ],
    "shape and layout": [
        Fault(
            "argmin_transposed_add",
            lambda: torch.tensor([[5.0, 6.0, -9.0], [7.0, 8.0, 4.0]]),
            lambda ops, x: ops.argmin(torch.t(x) + 1),
            4,
        ),
        Fault("var_mean_empty", lambda: torch.zeros(0), lambda ops, x: ops.var_mean(x)[1], nan),
        Fault(
            "var_negative_dof",
            lambda: torch.tensor([3.0]),
            lambda ops, x: ops.var_mean(x, correction=4)[0],
            nan,
        ),
        Fault(
            "cumsum_const_0d",
            lambda: torch.zeros(()),
            lambda ops, x: x + ops.cumsum(torch.full((), 3.0), 0),
            3.0,
        ),
        Fault(
            "norm_empty_dim_list",
            lambda: torch.tensor([[3.0, 0.0], [0.0, 4.0]]),
            lambda ops, x: ops.linalg.vector_norm(x, dim=[]),
            5.0,
            rtol=1e-06,
        ),
        Fault(
            "nansum_empty_dim_list",
            lambda: torch.ones(3, 4),
            lambda ops, x: ops.nansum(x, dim=[]),
            12.0,
        ),
        Fault(
            "aminmax_0d_keepdim",
            lambda: torch.tensor(2.0),
            lambda ops, x: ops.aminmax(x, dim=0, keepdim=True)[0],
            2.0,
        ),
        Fault(
            "any_no_dims_stride",
            lambda: torch.ones(3, 2).t(),
            lambda ops, x: ops.any(x, dim=[]),
            [[True] * 3] * 2,
        ),
        Fault(
            "any_no_dims",
            lambda: torch.tensor([[0.0, 1.0], [0.0, 0.0]]),
            lambda ops, x: ops.any(x, dim=[]),
            [[False, True], [False, False]],
        ),
        Fault(
            "inf_norm_no_rows",
            lambda: torch.zeros(0, 4),
            lambda ops, x: ops.linalg.vector_norm(x, inf, dim=-1),
            [],
        ),
    ],
    "missed error": [
        Fault(
            "argmax_bool_accepted",
            lambda: torch.tensor([-2.0, 3.0, 1.0]),
            lambda ops, x: ops.argmax(x > 0),
            RuntimeError,
        ),
        Fault(
            "softmax_int_accepted",
            lambda: torch.tensor([1, 2, 3]),
            lambda ops, x: ops.softmax(x, 0),
            RuntimeError,
        ),
        Fault(
            "cummin_empty_bad_dim",
            lambda: torch.zeros(0),
            lambda ops, x: ops.cummin(x, 9)[0],
            IndexError,
        ),
        Fault(
            "aminmax_out_dtype",
            lambda: (
                torch.ones(2, 3),
                torch.zeros(2, dtype=torch.float64),
                torch.zeros(2, dtype=torch.float64),
            ),
            lambda ops, x, y, z: ops.aminmax(x, dim=1, out=(y, z))[0],
            RuntimeError,
        ),
        Fault(
            "amax_empty_error_type",
            lambda: torch.zeros(2, 0),
            lambda ops, x: ops.amax(x, 1),
            IndexError,
        ),
        Fault(
            "median_empty_int",
            lambda: torch.zeros(0, dtype=torch.int64),
            lambda ops, x: ops.median(x),
            (RuntimeError, IndexError),
        ),
        Fault(
            "amax_empty",
            lambda: torch.zeros(4, 0),
            lambda ops, x: ops.amax(x),
            (RuntimeError, IndexError),
        ),
        Fault(
            "max_dim_empty_meta",
            lambda: torch.zeros(3, 0),
            lambda ops, x: ops.max(x, 1)[0],
            IndexError,
        ),
        Fault("max_all_empty", lambda: torch.zeros(0), lambda ops, x: ops.max(x), RuntimeError),
        Fault(
            "softmax_bad_dim_meta",
            lambda: torch.ones(2, 3),
            lambda ops, x: ops.softmax(x, 7),
            IndexError,
        ),
        Fault(
            "amax_complex_meta",
            lambda: torch.ones(3, dtype=torch.complex64),
            lambda ops, x: ops.amax(x),
            RuntimeError,
        ),
    ],
}
FAULTS = [fault for faults in KINDS.values() for fault in faults]
