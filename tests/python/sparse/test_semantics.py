"""Special values, broadcasting, and small inputs that other libraries got wrong."""

import math

import pytest
import torch

import sparseloom as sl
from matrices import ATOMIC_NOISE, dense_attention, dense_softmax, densify, mask_of, random_matrix
from support import needs_memory, pytorch_geometric

ops = torch.ops.sparseloom
INF, NAN = math.inf, math.nan


@pytest.fixture
def tensor(device):
    return lambda data, **options: torch.tensor(data, device=device, dtype=torch.float32, **options)


@pytest.fixture(params=["kernel", "composed"])
def run(request):
    """Calls a function of one tensor directly, or under vmap, where ops run their twins."""
    if request.param == "kernel":
        return lambda function, x: function(x)
    return lambda function, x: torch.vmap(function)(x[None])[0]


def assert_equals(found, expected, atol=1e-5):
    expected = torch.tensor(expected, dtype=found.dtype, device=found.device)
    torch.testing.assert_close(found, expected, equal_nan=True, atol=atol, rtol=0)


def test_softmax_of_a_batch_with_unequal_counts(tensor):
    A = sl.CSR.from_dense(tensor([[[1, 0, 2], [0, 0, 3]], [[0, 0, 0], [0, 4, 0]]]))
    expected = [[[0.268941, 0, 0.731059], [0, 0, 1]], [[0, 0, 0], [0, 1, 0]]]
    assert_equals(sl.softmax(A).to_dense(), expected)


def test_softmax_of_rows_far_apart(tensor):
    A = sl.CSR.from_dense(tensor([[1000, 1001], [-1001, -1000]]))
    assert_equals(sl.softmax(A).values, [0.268941, 0.731059] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softmax_keeps_its_relative_precision_at_any_offset(device, dtype):
    offsets = torch.arange(-120, 120, 0.37, device=device)
    logits = (offsets[:, None] + torch.randn(len(offsets), 5, device=device) * 8).to(dtype)
    found = sl.softmax(sl.CSR.from_dense(logits)).to_dense()
    tolerance = 40 * torch.finfo(dtype).eps
    torch.testing.assert_close(found.double(), logits.double().softmax(1), rtol=tolerance, atol=0)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_softmax_of_a_million_equal_entries(device, heads):
    values = torch.full((10**6, *heads), 0.3, device=device)
    found = ops.sparse_matrix_softmax(torch.tensor([0, 10**6], device=device), values)
    torch.testing.assert_close(found, torch.full_like(values, 1e-6), rtol=2e-4, atol=0)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_infinities_and_nan(tensor, device, run, heads, log):
    crow = torch.arange(0, 13, 2, device=device)
    special = tensor([-INF, 0, -INF, -INF, INF, 1, NAN, 1, NAN, -INF, 0, 0])
    values = torch.stack([special, torch.zeros_like(special)], 1)[:, :heads].requires_grad_()
    op = ops.sparse_matrix_log_softmax if log else ops.sparse_matrix_softmax
    result = run(lambda x: op(crow, x), values)
    probabilities = result.exp() if log else result
    assert_equals(probabilities[:, 0], [0, 1, 0, 0, *[NAN] * 6, 0.5, 0.5])
    assert (probabilities[:, 1:] - 0.5).abs().sum() < 1e-5
    for create_graph in (False, True):
        (grad,) = torch.autograd.grad(result, values, torch.ones_like(result), True, create_graph)
        assert_equals(grad[2:, 0], [0, 0, *[NAN] * 6, 0, 0])


def test_softmax_gradient_through_torch_coo(tensor):
    logits = tensor([[1, 2]]).to_sparse().requires_grad_()
    sl.softmax(logits, dim=-1).values()[0].backward()
    assert_equals(logits.grad.to_dense(), [[0.196612, -0.196612]])


def test_mul_refuses_to_grow_the_pattern(tensor):
    with pytest.raises(RuntimeError, match="cannot grow"):
        sl.CSR.from_dense(tensor([[2], [5]])) * tensor([[1, 10, 100]])


def test_maximum_shares_the_gradient_of_a_tie(tensor, run):
    A, B = sl.CSR.from_dense(tensor([[-2, 3, 0, 1]])), sl.CSR.from_dense(tensor([[0, 1, -4, 1]]))
    both = torch.stack([A.values, B.values]).requires_grad_()
    result = run(lambda x: sl.maximum(A.with_values(x[0]), B.with_values(x[1])).values, both)
    result.sum().backward()
    assert_equals(result, [0, 3, 0, 1])
    assert_equals(both.grad, [[0, 1, 0.5], [0, 0, 0.5]])


@pytest.mark.parametrize("function", [sl.maximum, sl.minimum])
def test_extremum_of_nan_and_of_a_stored_zero(tensor, function):
    A = sl.CSR.from_dense(tensor([[1, 1, 0, 1]])).with_values(tensor([NAN, 1, 0]).requires_grad_())
    result = function(A, sl.CSR.from_dense(tensor([[1, NAN, NAN, 0]]))).values
    result.sum().backward()
    assert_equals(result, [NAN, NAN, NAN, 0])
    assert A.values.grad[2] == 0.5


def test_an_infinite_factor_leaves_the_other_side_alone(tensor, run):
    A, B = sl.CSR.from_dense(tensor([[1, 0]])), sl.CSR.from_dense(tensor([[0, 2]]))
    assert_equals(run(lambda x: sl.add(A.with_values(x), B, INF).values, A.values), [INF, 2])


def test_large_integers_are_exact(device):
    A = sl.CSR.from_dense(torch.tensor([[2**60 + 1]], device=device))
    assert (A + A).values.item() == (A * 2.0).values.item() == 2**61 + 2
    with pytest.raises(RuntimeError, match="too large"):
        A * torch.tensor(1e30, device=device)


def test_float16_attention_scales_before_it_sums(tensor, device):
    q = torch.full((1, 64), 100, dtype=torch.half, device=device)
    k = q.new_zeros(2, 64).requires_grad_()
    result = sl.attention(q, k, tensor([[1], [-1]]).half(), sl.CSR.from_dense(tensor([[1, 1]])))
    result.backward(torch.full_like(result, 2048))
    assert_equals(k.grad[:, 0], [12800, -12800])


@pytest.mark.parametrize(("key", "value"), [(100, 1), (1, 100)])
def test_float16_attention_rounds_the_gradient_of_q_last(tensor, device, key, value):
    q = torch.zeros((1, 64), dtype=torch.half, device=device, requires_grad=True)
    k, v = tensor([[key] * 64, [0] * 64]).half(), tensor([[value], [-value]]).half()
    result = sl.attention(q, k, v, sl.CSR.from_dense(tensor([[1, 1]])))
    result.backward(torch.full_like(result, 2048))
    assert_equals(q.grad[0], [12800] * 64)


@pytest.mark.parametrize("size", [3, 10**6])
def test_matmul_allocates_nothing_square(tensor, device, size):
    values, x = tensor([2, 3, 4], requires_grad=True), torch.zeros(size, 2, device=device)
    x[:3] = tensor([[1, 2], [3, 4], [5, 6]])
    indices = torch.tensor([[0, 1, 2], [2, 0, 1]], device=device)
    result = sl.CSR.from_coo(indices, values, (size, size)) @ x.requires_grad_()
    result.sum().backward()
    assert_equals(result[:3], [[10, 12], [3, 6], [12, 16]])
    assert_equals(values.grad, [11, 3, 7])
    assert_equals(x.grad[:3], [[3, 3], [4, 4], [2, 2]])


def test_second_derivative_of_matmul(tensor):
    A, W = sl.CSR.from_dense(tensor([[1, 0], [2, 3]])), tensor([[1], [-1]], requires_grad=True)
    A.values.requires_grad_()
    (g,) = torch.autograd.grad((A @ W).square().sum(), W, create_graph=True)
    g.square().sum().backward()
    assert_equals(g, [[-2], [-6]])
    assert_equals(A.values.grad, [-16, -80, 112])


def test_attention_with_a_query_that_sees_nothing(tensor):
    Q = tensor([[1, 0], [0, 1]], requires_grad=True)
    mask = sl.CSR.from_dense(tensor([[1, 1, 0], [0, 0, 0]]).bool())
    result = sl.attention(Q, tensor([[1, 0], [0, 1], [1, 1]]), tensor([[1], [2], [4]]), mask, 1)
    result.sum().backward()
    assert_equals(result, [[1.2689], [0]], atol=1e-4)
    assert_equals(Q.grad, [[-0.1966, 0.1966], [0, 0]], atol=1e-4)


def test_attention_with_infinite_bias(device, run):
    A = random_matrix((4, 70), device, density=1)
    q, k = (torch.randn(rows, 4, dtype=torch.float64, device=device) for rows in A.shape)
    bias = torch.zeros(A.shape, dtype=torch.float64, device=device)
    bias[0], bias[1, :69], bias[2, 40], bias[3, 0] = -INF, -INF, INF, NAN
    result = run(lambda q: sl.attention(q, k, k, A, bias=bias.flatten()), q.requires_grad_())
    result.sum().backward()
    assert_equals(result, [[0] * 4, k[69].tolist(), [NAN] * 4, [NAN] * 4])
    assert_equals(q.grad[:2], [[0] * 4] * 2)


def test_attention_dropout(device):
    A = random_matrix((60, 60), device)
    q = torch.randn(60, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    identity = torch.eye(60, dtype=torch.float64, device=device)
    full, dropped = (sl.attention(q, q, identity, A, dropout_p=p) for p in (0, 0.25))
    kept = dropped != 0
    torch.testing.assert_close(dropped[kept], full[kept] / 0.75)
    assert kept.sum().item() / (2 * A.nnz) == pytest.approx(0.75, abs=0.03)
    assert not sl.attention(q, q, identity, A, dropout_p=1).any()

    def with_one_mask(x):
        torch.manual_seed(1)
        return sl.attention(x, x, x, A, dropout_p=0.5)

    assert torch.autograd.gradcheck(with_one_mask, q, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(with_one_mask, q, fast_mode=True, nondet_tol=ATOMIC_NOISE)


def test_operands_without_heads_broadcast(device):
    plain, headed = random_matrix((4, 4), device), random_matrix((4, 4), device, heads=(3,))
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=device)
    a, b, shared = plain.to_dense(), headed.to_dense(), x[:, :1].expand_as(x)
    torch.testing.assert_close((plain + headed).to_dense(), a[..., None] + b)
    torch.testing.assert_close((headed * plain).to_dense(), a[..., None] * b)
    torch.testing.assert_close(plain @ x, torch.einsum("ij,jhd->ihd", a, x))
    torch.testing.assert_close(headed @ x[:, 0], torch.einsum("ijh,jd->ihd", b, x[:, 0]))
    torch.testing.assert_close(plain @ x[:, 0, 0], a @ x[:, 0, 0])
    torch.testing.assert_close(
        sl.attention(x, x[:, 0], x[:, 0], plain, bias=plain.values),
        dense_attention(mask_of(plain), x, shared, shared, plain.values[:, None]),
    )


@pytest.mark.parametrize("form", ["unsorted", "sorted", "ptr"])
def test_segment_softmax_replaces_pytorch_geometric(device, form):
    geometric = pytorch_geometric().utils
    index = torch.randint(9, (50,), device=device)
    index = index if form == "unsorted" else index.sort().values
    ptr = torch.searchsorted(index, torch.arange(10, device=device)) if form == "ptr" else None
    for dim, shape in [(0, (50,)), (0, (50, 3)), (-1, (2, 3, 50)), (1, (2, 50, 3))]:
        src = torch.randn(shape, device=device)
        expected = geometric.softmax(src, index, dim=dim)
        torch.testing.assert_close(sl.segment_softmax(src, index, ptr, 12, dim), expected)
        torch.testing.assert_close(sl.segment_softmax(src, index * 2**50, ptr, dim=dim), expected)


def test_shapes_with_more_elements_than_int64(device, tensor):
    far = 2**62
    a, b = ([[0, 5], [far - 1, 0], [far - 1, far - 1]], [[0, far - 1], [far - 1, 0]])
    a, b = (torch.tensor(tuples, device=device) for tuples in (a, b))
    indices, values = ops.sparse_sparse_maximum(
        a, tensor([1, 2, -3]), [far, far], b, tensor([4, 5]), [far, far]
    )
    assert indices.tolist() == [[0, 5], [0, far - 1], [far - 1, 0], [far - 1, far - 1]]
    assert_equals(values, [1, 4, 5, 0])

    A = sl.CSR.from_coo(torch.stack([a[:, 0] % 8, a[:, 1]]).flip(1), tensor([3, 2, 1]), (8, far))
    B = sl.CSR.from_coo(torch.stack([b[:, 0] % 8, b[:, 1]]), tensor([4, 5]), (8, far))
    assert (A + B).indices().tolist() == [[0, 0, 7, 7], [5, far - 1, 0, far - 1]]
    assert_equals((A + B).values, [1, 4, 7, 3])


@pytest.mark.parametrize("shape", [(9,), (3, 4), (2, 3, 2, 4)])
def test_coo_of_any_rank(device, shape):
    masks = torch.rand(2, *shape, device=device) < 0.6
    a, b = (
        densify(m, torch.randn(int(m.sum()), dtype=torch.float64, device=device)) for m in masks
    )
    A, B = a.to_sparse().requires_grad_(), b.to_sparse()
    a.requires_grad_()
    pairs = [(sl.add(A, B, 2, -1), 2 * a - b), (sl.mul(A, B), a * b), (sl.mul(A, b[0]), a * b[0])]
    pairs += [(sl.maximum(A, B), a.maximum(b)), (sl.minimum(A, B), a.minimum(b))]
    pairs += [(sl.softmax(A, dim), dense_softmax(masks[0], a, dim)) for dim in range(len(shape))]
    pairs += [(sl.log_softmax(A), dense_softmax(masks[0], a, -1, log=True))]
    for found, expected in pairs:
        assert found.layout == torch.sparse_coo
        torch.testing.assert_close(found.to_dense(), expected)
        (grad,) = torch.autograd.grad(found.values().square().sum(), A)
        (wanted,) = torch.autograd.grad(expected.square().sum(), a)
        assert grad.layout == torch.sparse_coo
        torch.testing.assert_close(grad.to_dense(), wanted * masks[0])


@pytest.mark.parametrize("rows", [1, 3, 300])
@pytest.mark.parametrize("columns", [2**25, 2**32 // 3, 2**32 // 3 + 1, 2**32 - 1, 2**32, 2**58])
def test_a_union_around_each_width_of_its_keys(rows, columns, device):
    def entries():
        near_an_edge = torch.randint(-2000, 2000, (6000,)) % columns
        last = [(rows - 1, columns - 1)]
        return {
            *zip(torch.randint(rows, (6000,)).tolist(), near_an_edge.tolist(), strict=True),
            *last,
        }

    def matrix(pairs, value):
        indices = torch.tensor(list(pairs), device=device).T
        return sl.CSR.from_coo(indices, torch.full_like(indices[0], value), (rows, columns))

    a, b = entries(), entries()
    united, expected = matrix(a, 1) + matrix(b, 2), sorted(a | b)
    assert united.indices().T.tolist() == [list(pair) for pair in expected]
    assert united.values.tolist() == [(pair in a) + 2 * (pair in b) for pair in expected]


@pytest.mark.slow
@needs_memory(gibibytes=48)
def test_a_union_past_two_billion_entries_has_int64_indices():
    columns = 2**30 + 1
    col = torch.arange(columns, dtype=torch.int32)
    first, second = (torch.tensor([0, n, columns], dtype=torch.int32) for n in (columns, 0))
    ones, one = torch.ones(1, dtype=torch.int8).expand(columns), torch.tensor(1)
    crow, *_ = ops.sparse_matrix_add(first, col, ones, second, col, ones, (2, columns), one, one)
    assert crow.tolist() == [0, columns, 2 * columns]


@pytest.mark.parametrize("special", [INF, NAN])
def test_a_sum_is_untouched_by_the_rows_around_it(special, device):
    dense = torch.ones(40, 3, device=device)
    dense[::2, 0] = special
    found = sl.sum(sl.CSR.from_dense(dense), -1)
    torch.testing.assert_close(found, dense.sum(-1), equal_nan=True)


def test_a_transpose_of_values_that_are_not_plain_memory(device):
    A = random_matrix((5, 4), device)
    for values in (A.values._neg_view(), torch._efficientzerotensor(A.nnz, device=device)):
        found = A.with_values(values).transpose().to_dense()
        torch.testing.assert_close(found, densify(mask_of(A), values.clone()).T)


@pytest.mark.parametrize("layout", [None, torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("masked", [-INF, torch.finfo(torch.float32).min, -1e4, 0])
def test_attention_refuses_values_that_mask_their_entries(layout, masked, tensor):
    q, k, v = tensor([[0]]), tensor([[0], [0], [0]]), tensor([[1], [2], [100]])
    A = sl.CSR.from_dense(tensor([[1, 1, 1]])).with_values(tensor([1, -3, masked]))
    with pytest.raises(RuntimeError, match=r"A stores entry 2 with a value that masks it.*pattern"):
        sl.attention(q, k, v, A if layout is None else A.to_torch(layout))
        sl.check()
    assert sl.attention(q, k, v, A.pattern).item() == pytest.approx(103 / 3)


def test_an_additive_mask_is_refused_with_a_remedy_that_works(tensor):
    q, k, v = tensor([[0]]), tensor([[0], [0], [0]]), tensor([[1], [2], [100]])
    mask = tensor([[0, 0, -INF]])
    with pytest.raises(RuntimeError, match=r"additive mask Pattern.from_mask\(mask\)"):
        sl.attention(q, k, v, sl.CSR.from_dense(mask))
        sl.check()
    assert sl.attention(q, k, v, sl.Pattern.from_mask(mask)).item() == 1.5


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16])
def test_attention_checks_each_head_of_any_dtype(dtype, device):
    A, x = sl.CSR.eye(3, device=device), torch.randn(3, 2, 4, device=device)
    values = torch.ones(3, 2, dtype=dtype, device=device)
    torch.testing.assert_close(sl.attention(x, x, x, A.with_values(values)), x)
    values[1, 1] = 0
    with pytest.raises(RuntimeError, match="stores entry 1 with"):
        sl.attention(x, x, x, A.with_values(values))
        sl.check()
