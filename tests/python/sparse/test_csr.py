"""Conversions, and what a pattern remembers."""

import copy
import gc
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import sparseloom as sl
from matrices import ATOMIC_NOISE, from_mask, mask_of, random_matrix
from support import real_data


def assert_same(found, expected):
    assert found.pattern == expected.pattern
    torch.testing.assert_close(found.values, expected.values)


def storage_of(matrix):
    return StorageWeakRef(matrix.pattern._col.untyped_storage())


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5)])
@pytest.mark.parametrize("has_duplicates", [False, True])
@pytest.mark.parametrize("order", ["random", "by row", "by column"])
def test_from_coo_sorts_and_sums(shape, has_duplicates, order, device):
    size = math.prod(shape)
    places = torch.randint(size, (40,)) if has_duplicates else torch.randperm(size)[:15]
    keys = {"random": torch.arange(len(places)), "by row": places, "by column": places % shape[-1]}
    indices = torch.stack(torch.unravel_index(places[keys[order].argsort()], shape)).to(device)
    values = torch.randn(len(places), 2, dtype=torch.float64, device=device, requires_grad=True)
    expected = torch.sparse_coo_tensor(
        indices, values, (*shape, 2), check_invariants=True
    ).coalesce()
    A = sl.CSR.from_coo(indices, values, shape)
    torch.testing.assert_close((A.indices(), A.values), (expected.indices(), expected.values()))
    torch.testing.assert_close(A.to_dense(), expected.to_dense())
    assert torch.autograd.gradcheck(lambda v: sl.CSR.from_coo(indices, v, shape).to_dense(), values)


# One bucket, many, and one for each row; then shapes too wide for a packed word, and for an int64.
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1), (1, 2**30), (70_000, 1), (3000, 5000), (7, 300, 2**20), (2**21, 9), (900, 2**46)],
        *[(900, 2**47), (3, 40, 2**50), (900, 2**62)],
    ],
)
@pytest.mark.parametrize("entries", [0, 1, 9, 70_001])
@pytest.mark.parametrize("order", ["random", "by row", "by row alone", "by column"])
def test_from_coo_against_numpy(shape, entries, order, device, threads):
    threads(3)
    rng = np.random.default_rng(0)
    # Cubes crowd the first rows, and the picks repeat.
    tuples = ((1 - rng.random((entries, len(shape)))) ** 3 * shape).astype(np.int64) % shape
    tuples[:1] = np.array(shape) - 1
    tuples = tuples[rng.integers(entries, size=entries)] if entries > 9 else tuples
    keys = {"by row": tuples.T[::-1], "by row alone": tuples.T[-2::-1], "by column": tuples.T[-1:]}
    tuples = tuples[np.lexsort(keys[order])] if order in keys else tuples
    distinct, inverse = np.unique(tuples, axis=0, return_inverse=True)
    numbers = rng.integers(1000, size=entries)
    values = torch.tensor(numbers, dtype=torch.float64, device=device, requires_grad=True)
    dtype = torch.int32 if max(shape) < 2**31 and order != "by row" else torch.int64

    A = sl.CSR.from_coo(torch.tensor(tuples, dtype=dtype, device=device).T, values, shape)
    A.values.backward(torch.arange(A.nnz).to(values))

    assert A.col.dtype == dtype
    np.testing.assert_array_equal(A.indices().T.cpu(), distinct)
    np.testing.assert_array_equal(A.values.detach().cpu(), np.bincount(inverse.ravel(), numbers))
    np.testing.assert_array_equal(values.grad.cpu(), inverse.ravel())


def test_from_coo_keeps_no_memory_of_sorted_inputs(device):
    indices = torch.tensor([[0, 0, 1], [1, 2, 0]], device=device)
    values = torch.ones(3, device=device)
    A = sl.CSR.from_coo(indices, values, (2, 3))
    indices.fill_(99)
    values.zero_()
    assert A.to_dense().tolist() == [[0, 1, 1], [1, 0, 0]]


def test_from_coo_reads_lazily_negated_indices(device):
    indices = torch._neg_view(-torch.tensor([[1, 0], [0, 2]], device=device))
    A = sl.CSR.from_coo(indices, torch.tensor([1.0, 2.0], device=device), (2, 3))
    assert A.to_dense().tolist() == [[0, 0, 2], [1, 0, 0]]


def test_from_edge_index_has_a_row_for_each_target(device):
    edges = torch.tensor([[0, 2, 0], [1, 0, 1]], device=device)
    assert sl.CSR.from_edge_index(edges, 3).to_dense().tolist() == [[0, 0, 1], [2, 0, 0], [0, 0, 0]]
    assert sl.CSR.from_edge_index(edges[:, :0], 3).nnz == 0


def test_eye_and_to(device):
    A = sl.CSR.eye(3).to(device, torch.float64)
    torch.testing.assert_close(A.to_dense(), torch.eye(3, dtype=torch.float64, device=device))
    assert A.to(torch.half).pattern is A.pattern


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil"])
def test_scipy_round_trip(format):
    matrix = scipy.sparse.random_array((6, 7), density=0.4, format=format, random_state=0)
    A = sl.CSR.from_scipy(matrix)
    assert A.to_dense().tolist() == matrix.toarray().tolist() == A.to_scipy().toarray().tolist()


@pytest.mark.parametrize("name", ["bcsstk13", "cryg2500", "ml100k_ratings", "pubmed_graph"])
def test_real_matrices_against_scipy(name, device):
    a = scipy.io.mmread(real_data(f"matrices/{name}.mtx")).tocsr().astype("float64")
    b = a[::-1]
    A, B = sl.CSR.from_scipy(a).to(device), sl.CSR.from_scipy(b).to(device)
    for found, expected in [(A - B, a - b), (sl.maximum(A, B), a.maximum(b)), (A.transpose(), a.T)]:
        assert (found.to_scipy() != expected).nnz == 0


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(("batch", "heads"), [((), ()), ((2,), ()), ((), (3,))])
def test_gradients_through_torch_sparse_stay_sparse(layout, batch, heads, device):
    A = from_mask((torch.rand(4, 5, device=device) < 0.5).expand(*batch, 4, 5), heads)
    A.values.requires_grad_()
    given = A.detach().to_torch(layout).requires_grad_()
    torch.testing.assert_close(given.detach().to_dense(), A.to_dense())
    result = sl.softmax(given)
    assert result.layout == layout
    sl.sum(sl.mul(result, given), -1).square().sum().backward()
    sl.sum(sl.softmax(A) * A, -1).square().sum().backward()
    assert given.grad.layout == (torch.sparse_coo if batch or heads else layout)
    assert_same(sl.CSR.from_torch(given.grad), A.with_values(A.values.grad))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_huge_torch_matrix_is_never_densified(layout, device):
    indices = torch.tensor([[0, 0, 999_999], [1, 999_999, 7]], device=device)
    values = torch.ones(3, device=device, requires_grad=True)
    matrix = sl.CSR.from_coo(indices, values, (10**6, 10**6)).to_torch(layout)
    sl.matmul(sl.mul(matrix, 3), torch.ones(10**6, 2, device=device)).sum().backward()
    assert values.grad.tolist() == [6, 6, 6]


def test_torch_csr_refuses_unequal_counts(device):
    A = sl.CSR.from_dense(torch.tensor([[[1.0, 2]], [[0, 3]]], device=device))
    with pytest.raises(RuntimeError, match=r"torch\.sparse_csr cannot hold"):
        A.to_torch(torch.sparse_csr)
    torch.testing.assert_close(A.to_torch().to_dense(), A.to_dense())


def test_pickle_save_and_deepcopy(device):
    A = random_matrix((2, 3, 4), device, heads=(2,))
    file = io.BytesIO()
    torch.save(A, file)
    file.seek(0)
    for other in (pickle.loads(pickle.dumps(A)), copy.deepcopy(A), torch.load(file)):
        assert_same(other, A)
        assert other.values.data_ptr() != A.values.data_ptr()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_stacks_matrices(workers):
    matrices = [random_matrix((3, 4), "cpu") for _ in range(3)]
    (batch,) = torch.utils.data.DataLoader(matrices, batch_size=3, num_workers=workers)
    torch.testing.assert_close(batch.to_dense(), torch.stack([A.to_dense() for A in matrices]))
    singles = torch.utils.data.DataLoader(matrices, batch_size=None, num_workers=workers)
    for found, expected in zip(singles, matrices, strict=True):
        assert_same(found, expected)


def test_repr():
    assert repr(sl.CSR.eye(2)).splitlines() == [
        "CSR(shape=(2, 2), nnz=2,",
        "    crow=tensor([0, 1, 2]),",
        "    col=tensor([0, 1]),",
        "    values=tensor([1., 1.]))",
    ]


def test_no_write_reaches_a_patterns_indices(device):
    crow, col = torch.tensor([0, 1, 2], device=device), torch.tensor([1, 0], device=device)
    A = sl.CSR(crow, col, torch.ones(2, device=device), (2, 2))
    for indices in (crow, col, A.crow, A.col, A.indices(), A.to_torch().col_indices()):
        indices.data.fill_(10**9)
    assert (A @ torch.eye(2, device=device)).tolist() == [[0, 1], [1, 0]]


def test_a_pattern_keeps_its_transpose_and_latest_unions(device):
    A, *others = (random_matrix((20, 20), device) for _ in range(7))
    assert A.transpose().pattern is A.transpose().pattern
    first = storage_of(A + others[0])
    assert storage_of(sl.maximum(A.with_values(-A.values), others[0])) == first
    for B in others[1:]:
        assert torch.equal(mask_of(A + B), mask_of(A) | mask_of(B))
    assert first.expired()
    assert (A + A).pattern is A.pattern


def test_a_running_sum_keeps_no_old_patterns(device):
    start = total = random_matrix((30, 30), device, density=0.05)
    storages = []
    for _ in range(4):
        total = total + random_matrix((30, 30), device, density=0.05)
        storages.append(storage_of(total))
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True, True, False]
    assert start.nnz < total.nnz


def test_threads_share_patterns(device):
    matrices = [random_matrix((40, 40), device) for _ in range(7)]

    def check(step):
        A, B = matrices[step % 7], matrices[step // 7 % 7].transpose()
        return torch.allclose((A + B * A).to_dense(), A.to_dense() * (1 + B.to_dense()))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(300)))


@pytest.mark.parametrize("step", [sl.CSR.transpose, lambda A: A * sl.CSR.eye(5, device=A.device)])
def test_a_long_chain_of_patterns_is_not_kept(step, device):
    start = current = sl.CSR.eye(5, device=device)
    storages = []
    for _ in range(40):
        current = step(current)
        storages.append(storage_of(current))
    assert sum(not storage.expired() for storage in storages) <= 9
    assert_same(current, start)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_second_derivatives_through_torch_sparse(layout, device):
    A = random_matrix((4, 4), device)
    x = torch.randn(4, 2, dtype=torch.float64, device=device, requires_grad=True)

    def attend(x):
        scores = sl.sampled_matmul(A.to_torch(layout), x, x)
        return sl.matmul(sl.add(sl.softmax(scores), scores), x)

    assert torch.autograd.gradcheck(attend, x)
    assert torch.autograd.gradgradcheck(attend, x, nondet_tol=ATOMIC_NOISE)
