"""One test for each row of the differences from eager in docs/semantics.md.

They pin our side alone, as a later torch may come to agree.
"""

import math
from math import inf, nan

import pytest
import torch

from primrefs import refs


def gradient(function, values):
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


def test_no_intermediate_leaves_the_range():
    assert refs.norm(torch.tensor([3e25, 4e25])).item() == pytest.approx(5e25)
    assert refs.mean(torch.full((4,), 2e38)).item() == pytest.approx(2e38)
    assert refs.layer_norm(torch.tensor([1e30, 3e30]), (2,)).tolist() == pytest.approx([-1, 1])
    assert refs.prod(torch.tensor([1e30, 1e30, 1e-30])).item() == pytest.approx(1e30)


def test_an_offset_costs_no_digits():
    assert refs.var(torch.tensor([2.0**24, 2.0**24 + 2])).item() == 2
    assert gradient(lambda x: refs.logsumexp(x, 0), [-1e9] * 4) == [0.25] * 4


def test_a_dominant_term_hides_no_other():
    assert refs.logsumexp(torch.tensor([0.0, -20.0]), 0).item() == pytest.approx(
        2.06115e-9, abs=1e-14
    )


def test_gradients_at_infinities_are_the_limits():
    assert gradient(lambda x: refs.logsumexp(x, 0), [1, inf]) == [0, 1]
    assert gradient(lambda x: refs.logsumexp(x, 0), [-inf, -inf]) == [0.5, 0.5]
    assert gradient(refs.norm, [1, -inf]) == [0, -1]


def test_an_unused_result_sends_no_nan_back():
    rows = [[nan, nan], [1, 3]]
    assert gradient(lambda x: refs.nanmean(x, 1)[1], rows) == [[0, 0], [0.5, 0.5]]
    assert gradient(lambda x: refs.var(x, 1)[1], rows) == [[0, 0], [-2, 2]]


def test_a_nan_extreme_takes_the_gradient():
    assert gradient(refs.amax, [1, nan, nan]) == [0, 0.5, 0.5]


def test_the_mean_beside_a_variance_keeps_an_infinity():
    assert refs.var_mean(torch.tensor([inf, 1, 2]))[1] == inf


def test_no_warning_for_no_degrees_of_freedom(recwarn):
    assert refs.var(torch.ones(1)).isnan() and not recwarn


def test_complex_logcumsumexp_takes_the_principal_branch():
    assert refs.logcumsumexp(torch.tensor([7j]), 0).item() == pytest.approx((7 - math.tau) * 1j)


def test_reported_statistics_of_a_normalization_have_no_gradient():
    x = torch.randn(2, 4, requires_grad=True)
    assert not any(y.requires_grad for y in refs.native_layer_norm(x, (4,), None, None, 0.1)[1:])
    assert refs.native_layer_norm(x[:, :0], (0,), None, None, 0.1)[1].isnan().all()


def test_the_median_of_no_integers_is_refused():
    with pytest.raises(RuntimeError, match="non-zero size"):
        refs.median(torch.zeros(0, dtype=torch.int64))


def test_the_median_of_an_expanded_dim():
    assert refs.median(torch.tensor([[3.0], [5.0]]).expand(2, 5), 1).values.tolist() == [3, 5]


def test_mode_counts_past_nan():
    assert refs.mode(torch.tensor([7, nan, 3, 7])).values == 7


def test_quantiles_of_far_apart_values():
    assert refs.quantile(torch.tensor([-3e38, 3e38]), 0.5) == 0
    assert refs.quantile(torch.tensor([-inf, 1, inf]), 1.0) == inf


def test_barely_supported_dtypes_go_by_op():
    assert refs.count_nonzero(torch.ones(3, dtype=torch.uint16)) == 3
    with pytest.raises(NotImplementedError, match="uint16"):
        refs.argmax(torch.ones(1, dtype=torch.uint16), 0)


def test_an_out_for_which_eager_has_no_kernel():
    x = torch.tensor([1, nan, 3])
    assert refs.nansum(x, 0, out=torch.empty((), dtype=torch.int64)) == 4
    assert refs.var(x[::2], 0, out=torch.empty((), dtype=torch.complex64)) == 2


def test_out_never_changes_the_answer():
    assert refs.all(torch.tensor([0.5]), out=torch.empty((), dtype=torch.uint8)) == 1
    with pytest.raises(RuntimeError, match="out has dtype"):
        refs.logsumexp(torch.tensor([1j]), 0, out=torch.empty(()))


def test_the_input_is_not_resized_as_its_own_out():
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="out is the input"):
        refs.sum(x, 0, out=x)


def test_two_results_cannot_share_an_out():
    with pytest.raises(ValueError, match="one tensor twice"):
        refs.aminmax(torch.ones(2), out=(torch.empty(()),) * 2)


def test_sparse_tensors_and_the_nuclear_norm_are_refused():
    with pytest.raises(NotImplementedError, match="to_dense"):
        refs.sum(torch.eye(2).to_sparse())
    with pytest.raises(RuntimeError, match="matrix_norm"):
        refs.norm(torch.eye(2), "nuc")
