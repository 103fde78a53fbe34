import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lazyllm_export.fitting.dkm import edkm, k_means, nearest_indices, plain_dkm
from lazyllm_export.fitting.error_feedback import InputStatistics
from lazyllm_runtime.bundle.palettes import looked_up, pack_indices


def grid_weights(rows, columns, seed=0):
    return (18 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))).round().clamp(-64, 64)


@pytest.mark.parametrize(("bits", "temperature", "iterations"), [(3, 20, 1), (3, 60, 3), (4, 5, 2)])
def test_the_saving_changes_no_value_and_no_gradient(bits, temperature, iterations):
    start = k_means(grid_weights(130, 200), 2**bits).double()  # More rows than are taken at once.
    pull, found = grid_weights(130, 200, seed=1).double(), []
    for method in plain_dkm, edkm:
        weights = grid_weights(130, 200).double().requires_grad_()
        soft, centroids = method(weights, start, temperature, iterations)
        (soft.sin() * pull).sum().backward()
        found.append((soft.detach(), centroids, weights.grad))
    assert found[0][2].abs().mean() > 1
    for plain, saving in zip(*found, strict=True):
        torch.testing.assert_close(saving, plain, rtol=1e-8, atol=1e-8)


def test_the_backward_pass_keeps_about_a_byte_a_weight():
    weights, kept = grid_weights(64, 1024).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        edkm(weights, k_means(weights.detach(), 16), 5, 3)
    assert weights.numel() <= sum(kept) < 1.1 * weights.numel()


@pytest.mark.parametrize(("bits", "best_error"), [(3, 0.0345), (4, 0.0095)])
def test_k_means_comes_close_to_the_best_table_for_a_gaussian(bits, best_error):
    """The figures are Max's (1960)."""
    weights = grid_weights(8, 8192)
    table = k_means(weights, 2**bits)
    error = (table.gather(1, nearest_indices(weights, table)) - weights).square().mean() / weights.var()
    assert error < 1.1 * best_error


@given(st.sampled_from([3, 4]), st.integers(1, 70), st.integers(1, 5))
def test_packed_indices_give_their_table_entries(bits, rows, groups):
    generator = np.random.default_rng(rows)
    indices = generator.integers(2**bits, size=(rows, 8 * groups), dtype=np.uint8)
    table, packed = generator.normal(size=(rows, 2**bits)), pack_indices(indices, bits)
    assert 8 * packed.nbytes == bits * indices.size
    expected = np.take_along_axis(table, indices, 1)
    np.testing.assert_array_equal(looked_up(packed, table), expected)
    np.testing.assert_array_equal(looked_up(packed, table, transposed=True), expected.T)


def test_error_feedback_beats_rounding_on_correlated_inputs_and_undoes_drift():
    torch.manual_seed(0)
    exact = torch.randn(2000, 12) @ torch.randn(12, 96) + 0.3 * torch.randn(2000, 96)
    weight = 3 * torch.randn(20, 96)

    def error(rows, matrix):
        return (rows @ matrix.T - exact @ weight.T).norm()

    fed_back, _ = InputStatistics(exact, exact).rounded(weight, lambda _, column: column.round())
    assert torch.equal(fed_back, fed_back.round())
    assert error(exact, fed_back) < 0.5 * error(exact, weight.round())
    assert error(0.9 * exact, InputStatistics(0.9 * exact, exact).corrected(weight)) < 0.2 * error(0.9 * exact, weight)
