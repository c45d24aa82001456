"""Every op's result and gradients against dense float64 torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparseloom as sl
from matrices import (
    ATOMIC_NOISE,
    FLOATS,
    INTEGERS,
    OPERATIONS,
    Problem,
    dense_softmax,
    random_matrix,
    with_row_lengths,
)

every_op = pytest.mark.parametrize("name", OPERATIONS)
sizes = st.integers(0, 9)
densities = st.sampled_from([0.0, 0.15, 0.5, 1.0])


@every_op
@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(sizes, sizes) | st.tuples(st.integers(0, 3), sizes, sizes),
    both_densities=st.tuples(densities, densities),
    heads=st.sampled_from([(), (1,), (3,), (2, 2)]),
    index=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_small_problem(name, device, seed, shape, both_densities, heads, index):
    torch.manual_seed(seed)
    A, B = (random_matrix(shape, device, density, index=index) for density in both_densities)
    Problem(name, A, B, heads).assert_matches_dense()


@every_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("heads", [(), (2,)])
def test_rows_around_every_vector_width(name, dtype, heads, device):
    lengths = [0, 1, 2, 3, 4, 5, 7, 8, 9, 0, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 1]
    A, B = (with_row_lengths(each, device) for each in (lengths, lengths[::-1]))
    Problem(name, A, B, heads, dtype=dtype).assert_matches_dense()


@every_op
def test_rows_longer_than_a_block_on_several_threads(name, device):
    lengths = [3, 2047, 2048, 2049, 0, 0, 40_000, 1, 4097]
    A, B = (with_row_lengths(each, device) for each in (lengths, lengths[::-1]))
    Problem(name, A, B, dim=1).assert_matches_dense(tolerance=1e-12)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("offset", [0, -100, 100])
@pytest.mark.parametrize("usual", [[400, 416, 5000, 640, 700], [4, 8, 0, 16, 33, 9] * 9])
def test_softmax_of_mostly_long_or_short_rows(dtype, offset, usual, device):
    lengths = [300, 0, 1, 17, 15, 0, 0, 2, 129, *usual] * 8 + [3]
    A = with_row_lengths(lengths, device)
    problem = Problem("softmax", A, A, dtype=dtype)
    problem.inputs[0].data[A.indices()[0] % 3 == 1] += offset  # These rows need a shift.
    problem.assert_matches_dense()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("heads", [2, 4, 8, 16])
def test_softmax_with_several_entries_in_a_vector(name, dtype, heads, device):
    A = with_row_lengths([1, 0, 2, 3, 4, 5, 7, 8, 9, 700, 0, 1], device)
    problem = Problem(name, A, A, heads=(heads,), dtype=dtype)
    problem.inputs[0].data[A.indices()[0] % 3 == 0, 1] -= 30  # One head of these needs a shift.
    problem.assert_matches_dense()


@pytest.mark.parametrize("length", [5, 300])
def test_softmax_of_logits_of_every_magnitude(length, device):
    scales = torch.logspace(-2, 37, 400, device=device)[:, None]
    logits = torch.randn(len(scales), length, device=device)
    logits[:, :2] *= scales
    A = with_row_lengths([length] * len(scales), device).with_values(logits.flatten())
    found = sl.softmax(A).values.view_as(logits)
    torch.testing.assert_close(found, logits.double().softmax(1).float(), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize(
    "name",
    ["softmax", "log_softmax", "add", "maximum", "sum over dim 0", "transpose", "edge_scores"],
)
@pytest.mark.parametrize("heads", [3, 4, 5, 7, 8, 9, 15, 16, 17, 33])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_heads_around_every_vector_width(name, heads, dtype, device):
    Problem.small(name, device, (40, 30), heads=(heads,), dtype=dtype).assert_matches_dense()


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("heads", [(), (3,), (19,)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extrema_of_special_values_are_exact(name, heads, dtype, device):
    limits = torch.finfo(dtype)
    special = [0, 1, -1, limits.max, limits.tiny / 4, torch.inf, -torch.inf, torch.nan]
    problem = Problem.small(name, device, (30, 40), heads=heads, dtype=dtype)
    for values in problem.inputs:
        values.data = values.new_tensor(special)[torch.randint(len(special), values.shape)]
    results = [function(*problem.inputs) for function in (problem.ours, problem.dense)]
    upstream = torch.randn_like(results[0])
    found, wanted = (
        [each, *torch.autograd.grad(each, problem.inputs, upstream)] for each in results
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["transpose", "segment_softmax"])
@pytest.mark.parametrize("shape", [(900, 300), (5, 200, 300), (5, 50_000)])
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_a_sort_on_several_threads(name, shape, index, threads, device):
    threads(3)
    A = random_matrix(shape, device, density=0.5, index=index)
    Problem(name, A, A).assert_matches_dense()


@pytest.mark.parametrize("name", ["mul by a row vector", "mul by a column vector"])
@pytest.mark.parametrize("heads", [(), (9,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mul_by_a_vector_on_several_threads(name, heads, dtype, threads, device):
    threads(3)
    Problem.small(name, device, (2, 300, 200), heads=heads, dtype=dtype).assert_matches_dense()


@pytest.mark.parametrize("name", ["mul by a row vector", "mul by a column vector"])
def test_a_vector_may_change_between_mul_and_its_backward(name, device):
    problem = Problem.small(name, device)
    values, vector = problem.inputs[0], problem.inputs[1].detach()
    (expected,) = torch.autograd.grad(problem.dense(values, vector).sum(), values)
    result = problem.ours(values, vector)
    vector.zero_()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), values)[0], expected)


@pytest.mark.parametrize("name", ["matmul", "sampled_matmul", "attention"])
@pytest.mark.parametrize("dim", [1, 7, 8, 9, 16, 31, 64, 65, 127, 136])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_dims_around_every_tile(name, dim, dtype, device):
    Problem.small(name, device, (2, 5, 90), heads=(2,), dim=dim, dtype=dtype).assert_matches_dense()


@pytest.mark.parametrize("dim", [2, 7, 8, 16, 17, 64, 137])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_product_of_short_rows_and_a_long_one(dim, dtype, device):
    A = with_row_lengths([0, 1, 2, 3] * 20 + [130, 0], device)
    A = A.with_values(torch.randn(A.nnz, dtype=dtype, device=device))
    x = torch.randn(A.shape[1], dim, dtype=dtype, device=device, requires_grad=True)
    ours, dense = A @ x, A.to_dense() @ x
    found, expected = ([out, *torch.autograd.grad(out, x, dense.detach())] for out in (ours, dense))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(30, 90), (3, 5, 90)])
def test_a_product_with_one_vector(shape, dtype, device):
    Problem.small("matmul", device, shape, dim=1, dtype=dtype).assert_matches_dense()


@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if op.takes_integers])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("heads", [(), (3,)])
def test_integers(name, dtype, heads, device):
    Problem.small(name, device, (2, 20, 30), heads=heads, dtype=dtype).assert_matches_dense()


@every_op
def test_inputs_that_are_not_contiguous(name, device):
    problem = Problem.small(name, device, (2, 6, 7), heads=(3,))

    def on_strided_views(*inputs):
        return problem.ours(*(torch.stack([tensor, -tensor], -1)[..., 0] for tensor in inputs))

    problem.assert_matches_dense(on_strided_views)


@every_op
@pytest.mark.parametrize(("shape", "heads"), [((3, 4), ()), ((2, 2, 3), (2,))])
def test_gradcheck(name, shape, heads, device):
    problem = Problem.small(name, device, shape, heads=heads, dim=2)
    assert torch.autograd.gradcheck(
        problem.ours, problem.inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(
        problem.ours,
        problem.inputs,
        check_fwd_over_rev=True,
        fast_mode=True,
        nondet_tol=ATOMIC_NOISE,
    )


@pytest.mark.parametrize("shape", [(9,), (6, 7), (3, 4, 5, 6), (0, 3), (4, 0)])
@pytest.mark.parametrize("density", [0.01, 0.6])  # Few entries are grouped by another sort.
def test_softmax_of_torch_coo_along_every_dim(shape, density, device):
    mask = torch.rand(shape, device=device) < density
    logits = torch.randn(shape, dtype=torch.float64, device=device) * mask
    for dim in range(len(shape)):
        found = sl.softmax(logits.to_sparse(), dim).to_dense()
        torch.testing.assert_close(found, dense_softmax(mask, logits, dim))
