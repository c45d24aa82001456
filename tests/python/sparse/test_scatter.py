"""Patterns with many entries in each column, whose gradients the CPU finds with no transpose."""

import pytest
import torch
from torch.nn.functional import leaky_relu

import sparseloom as sl

# Just below and above what two threads need.
ENTRIES = [2 * 8 * 40 - 1, 9000]


def multigraph(entries):
    """Its first row and last column are empty."""
    rows, columns = torch.randint(1, 50, (entries,)), torch.randint(39, (entries,))
    A = sl.CSR.from_edge_index(torch.stack([columns, rows]), (40, 50))
    return A, *A.indices()


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(ours, plain, inputs):
    upstream = torch.randn_like(ours)
    tolerance = 1e-10 if ours.dtype == torch.float64 else 1e-3
    found, expected = ([out, *torch.autograd.grad(out, inputs, upstream)] for out in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def row_sums(terms, rows):
    return terms.new_zeros(50, *terms.shape[1:]).index_add(0, rows, terms)


def gat_weights(A, u, v, slope, bias):
    return torch.ops.sparseloom._pattern_graph_attention_weights(
        *A.pattern._stored(), u, v, slope, bias
    )


@pytest.fixture(autouse=True, params=[1, 2])
def some_threads(request, threads):
    threads(request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("heads, dim", [(4, 1), (4, 7), (4, 8), (8, 9), (4, 16), (4, 17), (6, 4)])
@pytest.mark.parametrize("entries", ENTRIES)
def test_a_product_with_narrow_heads(entries, heads, dim, dtype):
    A, rows, columns = multigraph(entries)
    inputs = values, x = leaves((entries, heads), (40, heads, dim), dtype=dtype)
    assert_same(A.with_values(values) @ x, row_sums(values[..., None] * x[columns], rows), inputs)


def test_a_batch_of_products():
    dense = torch.randn(3, 60, 5) * (torch.rand(3, 60, 5) < 0.7)
    A = sl.CSR.from_dense(dense)
    inputs = values, x = leaves((A.nnz, 4), (3, 5, 4, 6))
    B = A.with_values(values)
    assert_same(B @ x, torch.einsum("brch,bchd->brhd", B.to_dense(), x), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("heads, dim", [(1, 3), (4, 16), (3, 17), (1, 80)])
@pytest.mark.parametrize("slope", [1, 0.2])
@pytest.mark.parametrize("entries", ENTRIES)
def test_messages(entries, slope, heads, dim, dtype):
    A, rows, columns = multigraph(entries)
    shapes = (40, heads, dim), (50, heads, dim), (50, heads, dim), (entries, heads)
    x, targets, y, weights = leaves(*shapes, dtype=dtype)

    def bent():
        return leaky_relu(x[columns] + targets[rows], slope)

    options = {"targets": targets, "negative_slope": slope}
    summed = sl.aggregate(A.with_values(weights), x, **options)
    assert_same(summed, row_sums(weights[..., None] * bent(), rows), [x, targets, weights])
    scores = sl.message_scores(A, y, x, **options).values
    assert_same(scores, (y[rows] * bent()).sum(-1), [x, targets, y])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("heads", [1, 2, 4, 7, 8, 17])
@pytest.mark.parametrize("slope, has_bias", [(0.2, False), (0, True), (-0.5, True)])
@pytest.mark.parametrize("entries", ENTRIES)
def test_the_weights_of_graph_attention(entries, slope, has_bias, heads, dtype):
    A, rows, columns = multigraph(entries)
    inputs = u, v, bias = leaves((50, heads), (40, heads), (entries, heads), dtype=dtype)
    u.data[::3] += 200  # These rows need a shift.
    scores = leaky_relu(u[rows] + v[columns] + bias * has_bias, slope)
    plain = torch.cat([row.softmax(0) for row in scores.split(A.crow.diff().tolist())])
    ours = gat_weights(A, u, v, slope, bias if has_bias else None)
    assert_same(ours, plain, inputs[: 2 + has_bias])


def test_the_weights_of_graph_attention_have_every_derivative():
    A = sl.CSR.from_dense(torch.ones(20, 2))
    inputs = leaves((20, 2), (2, 2), (40, 2))

    def weights(u, v, bias):
        return gat_weights(A, u, v, 0.2, bias)

    assert torch.autograd.gradcheck(weights, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(weights, inputs, fast_mode=True)
