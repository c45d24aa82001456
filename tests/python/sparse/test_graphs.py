"""Repeated edges, the order of edges, and the operators that graph code uses."""

import copy
import io
import math

import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparseloom as sl
from matrices import random_matrix


def graph(device, sources=5, targets=5, edges=30):
    """A multigraph, its edge_index and its weights."""
    edge_index = torch.stack(
        [torch.randint(n, (edges,), device=device) for n in (sources, targets)]
    )
    weights = torch.randn(edges, dtype=torch.float64, device=device)
    return sl.CSR.from_edge_index(edge_index, (sources, targets), weights), edge_index, weights


def summed(edge_index, weights, shape):
    return weights.new_zeros(shape).index_put(tuple(edge_index.flip(0)), weights, accumulate=True)


def test_a_repeated_edge_is_attended_to_twice(device):
    edge_index = torch.tensor([[1, 1, 2], [0, 0, 0]], device=device)
    zeros, v = torch.zeros(3, 1, device=device), torch.tensor([[0.0], [1], [4]], device=device)
    A = sl.CSR.from_edge_index(edge_index, 3)
    assert sl.attention(zeros, zeros, v, A)[0].item() == pytest.approx(2)
    assert (sl.softmax(A) @ v)[0].item() == pytest.approx(2)
    assert sl.matmul(A, v, "mean")[0].item() == pytest.approx(2)
    assert sl.maximum(A, A.T).to_dense()[0, 1] == 2
    merged = sl.CSR.from_edge_index(edge_index, 3, duplicates="sum")
    assert merged.values.tolist() == [2, 1]
    assert sl.attention(zeros, zeros, v, merged)[0].item() == pytest.approx(2.5)


def test_edge_values_are_in_the_order_of_edge_index(device):
    A = sl.CSR.from_edge_index(torch.tensor([[2, 0, 1], [1, 2, 0]], device=device), 3)
    B = A.with_edge_values(torch.tensor([10, 20, 30], device=device))
    assert B.to_dense().tolist() == [[0, 30, 0], [0, 0, 10], [20, 0, 0]]
    for same_edges in (B, B.T, B.T.T, B.detach(), B * 1, B.to("cpu"), copy.deepcopy(B)):
        assert same_edges.edge_values.tolist() == [10, 20, 30]


def test_a_matrix_without_an_order_of_edges_says_so(device):
    A, edge_index, weights = graph(device)
    merged = sl.CSR.from_edge_index(edge_index, 5, duplicates="sum")
    for B in (A + A.T, A.coalesce(), A @ A, sl.prune(A), merged, sl.CSR.stack([A])):
        with pytest.raises(RuntimeError, match="no order of edges"):
            B.edge_values  # noqa: B018
        with pytest.raises(RuntimeError, match="no order of edges"):
            B.with_edge_values(B.values)
        with pytest.raises(RuntimeError, match="no order of edges"):
            sl.aggregate(B, B.to_dense()[..., :1], edges=B.values[:, None])
    with pytest.raises(RuntimeError, match="a row for each of the 30 entries"):
        A.with_edge_values(weights[1:])
    with pytest.raises(ValueError, match='duplicates must be "keep" or "sum", but is "max"'):
        sl.CSR.from_edge_index(edge_index, 5, duplicates="max")


CONSUMERS = {
    "to_dense": (lambda A, B: A.to_dense(), lambda a, b: a),
    "transpose": (lambda A, B: A.T.to_dense(), lambda a, b: a.T),
    "add": (lambda A, B: (A - B).to_dense(), lambda a, b: a - b),
    "mul": (lambda A, B: (A * B).to_dense(), lambda a, b: a * b),
    "minimum": (lambda A, B: sl.minimum(A, B).to_dense(), torch.minimum),
    "product": (lambda A, B: (A @ B.T).to_dense(), lambda a, b: a @ b.T),
    "sum": (lambda A, B: sl.sum(A, 0), lambda a, b: a.sum(0)),
    "prune": (lambda A, B: (sl.prune(A) + B).to_dense(), lambda a, b: a + b),
}


@pytest.mark.parametrize("name", CONSUMERS)
@pytest.mark.parametrize("how", ["eager", "compiled", "exported", "torch.func"])
def test_what_needs_one_value_for_a_place_sums_first(name, how, device):
    torch.compiler.reset()
    ours, dense = CONSUMERS[name]
    (A, edge_index, weights), (B, *other) = graph(device, 4, 6), graph(device, 4, 6)

    class Module(torch.nn.Module):
        def forward(self, A, B, weights):
            return ours(A.with_edge_values(weights), B)

    function = Module()
    if how == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif how == "exported":
        function = torch.export.export(function, (B, A, weights)).module()

    def result_and_gradient(f):
        if how == "torch.func":
            return f(weights), torch.func.grad(lambda w: f(w).square().sum())(weights)
        leaf = weights.clone().requires_grad_()
        return f(leaf), torch.autograd.grad(f(leaf).square().sum(), leaf)[0]

    torch.testing.assert_close(
        result_and_gradient(lambda w: function(A, B, w)),
        result_and_gradient(lambda w: dense(summed(edge_index, w, (6, 4)), summed(*other, (6, 4)))),
    )


def test_conversions_and_copies_of_a_multigraph(device):
    A, edge_index, weights = graph(device)
    expected = summed(edge_index, weights, (5, 5))
    for layout in (torch.sparse_coo, torch.sparse_csr):
        assert A.to_torch(layout)._nnz() == expected.count_nonzero()
        torch.testing.assert_close(A.to_torch(layout).to_dense(), expected)
    assert A.to_scipy().has_canonical_format
    assert A.coalesce().pattern is A.coalesce().pattern

    batch = sl.CSR.stack([A, A.T])
    assert batch.nnz == 60
    file = io.BytesIO()
    torch.save([A, batch], file)
    file.seek(0)
    loaded, loaded_batch = torch.load(file, weights_only=True)
    assert (loaded.pattern, loaded_batch.pattern) == (A.pattern, batch.pattern)
    assert torch.equal(loaded.edge_values, weights)
    torch.testing.assert_close(loaded_batch.to_dense(), torch.stack([expected, expected.T]))


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_share_the_gradient_and_nan_spreads(reduce, device):
    A = sl.CSR.from_edge_index(torch.tensor([[0, 0, 1, 2, 0], [0, 0, 0, 1, 1]], device=device), 3)
    x = torch.tensor([[0.0], [0], [math.nan]], device=device, requires_grad=True)
    out = sl.matmul(A, x, reduce)
    torch.testing.assert_close(out.cpu(), torch.tensor([[0], [math.nan], [0]]), equal_nan=True)
    out[0].backward()
    assert x.grad[:2, 0].tolist() == pytest.approx([2 / 3, 1 / 3])


def test_dividing_by_degrees_spares_the_gradient_of_a_lone_node(device):
    weights = torch.tensor([1.0, 3], device=device, requires_grad=True)
    A = sl.CSR.from_edge_index(torch.tensor([[1, 2], [0, 0]], device=device), 3, weights)
    degrees = sl.sum(A, -1)
    degrees.retain_grad()
    shares = A / degrees[:, None]
    assert shares.values.tolist() == [0.25, 0.75]
    shares.values[0].backward()
    assert degrees.grad.tolist() == [-1 / 16, 0, 0]


def test_functions_of_the_stored_values(device):
    A = sl.CSR.from_dense(torch.tensor([[1, 0, 4], [0, -2, 0]], device=device))
    assert (A / 2).values.tolist() == [0.5, 2, -1]
    assert (A / torch.tensor([4.0, 1, 8], device=device)).values.tolist() == [0.25, 0.5, -2]
    assert (A**2).values.tolist() == [1, 16, 4]
    relu = A.map(torch.relu)
    assert (relu.values.tolist(), relu.pattern) == ([1, 4, 0], A.pattern)
    assert sl.prune(relu).indices().tolist() == [[0, 0], [0, 2]]
    heads = A.with_values(torch.tensor([[0, 0], [0, math.nan], [1, 0]], device=device))
    assert sl.prune(heads).col.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("shape", "rows"), [((4, 5), ()), ((4, 5), (3,)), ((4, 5), (2, 3)), ((2, 4, 5), (2, 3))]
)
def test_dense_times_sparse(shape, rows, device):
    A = random_matrix(shape, device)
    x = torch.randn(*rows, 4, dtype=torch.float64, device=device, requires_grad=True)
    torch.testing.assert_close(x @ A, x @ A.to_dense())
    assert torch.autograd.gradcheck(
        lambda x, a: x @ A.with_values(a), (x, A.values.requires_grad_()), fast_mode=True
    )


@given(
    st.integers(0, 40),
    st.integers(0, 40),
    st.sampled_from([0, 1, 63, 65, 4097, 300_000, 20_000_000]),
    st.data(),
)
def test_sparse_products_match_scipy(rows, inner, columns, data):
    def draw(*shape):
        density = min(data.draw(st.integers(0, 12)) / max(shape[1], 1), 1)
        return scipy.sparse.random_array(shape, density=density, rng=data.draw(st.integers(0, 99)))

    a, b = draw(rows, inner), draw(inner, columns)
    found, expected = (sl.CSR.from_scipy(a) @ sl.CSR.from_scipy(b)).to_scipy(), (a @ b).tocsr()
    expected.sort_indices()
    assert found.indptr.tolist() == expected.indptr.tolist()
    assert found.indices.tolist() == expected.indices.tolist()
    assert found.data == pytest.approx(expected.data)


def test_a_product_keeps_its_pattern_and_its_cancelled_entries(device):
    A = sl.CSR.from_dense(torch.tensor([[1.0, 1], [1, -1]], device=device))
    C = A @ A
    assert C.values.tolist() == [2, 0, 0, 2]
    assert (A.map(torch.exp) @ (2 * A)).pattern is C.pattern
    assert sl.matmul(A.to_torch(), A).layout == torch.sparse_csr
    with pytest.raises(RuntimeError, match=r"B must have leading sizes \[2\], but has \[3\]"):
        A @ sl.CSR.eye(3, device=device)
    with pytest.raises(ValueError, match="reduce must be 'sum'"):
        sl.matmul(A, A, "max")
