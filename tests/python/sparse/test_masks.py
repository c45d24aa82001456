"""The pattern builders against dense masks, and attention in torch's layout against torch's."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import sparseloom as sl
from matrices import mask_of

N = 9
TOKENS = torch.arange(N)
DISTANCE = TOKENS[:, None] - TOKENS


def window(left, right):
    return sl.Pattern.window(N, left, right), (left >= DISTANCE) & (-right <= DISTANCE)


def documents(cuts):
    ends = torch.tensor([[*sorted(each), N] for each in cuts]).squeeze(0)
    owner = (ends[..., None] <= TOKENS).sum(-2)
    lengths = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
    return sl.Pattern.documents(lengths), owner[..., None] == owner[..., None, :]


def drawn(seed, batch):
    mask = torch.rand(*batch, N, N, generator=torch.Generator().manual_seed(seed)) < 0.3
    return sl.Pattern.from_mask(mask), mask


def repeated_edges():
    A = sl.CSR.from_edge_index(torch.tensor([[1, 1, 0], [2, 2, 5]]), N)
    return A.pattern, A.to_dense() > 0


CUTS = st.lists(st.integers(0, N), min_size=2, max_size=2)
MASKS = st.recursive(
    st.one_of(
        st.builds(window, st.integers(0, 12), st.integers(0, 12)),
        st.builds(lambda: (sl.Pattern.causal(N), DISTANCE >= 0)),
        st.builds(documents, st.lists(CUTS, min_size=1, max_size=2)),
        st.builds(drawn, st.integers(0, 99), st.sampled_from([(), (2,)])),
        st.builds(repeated_edges),
    ),
    lambda masks: st.one_of(
        st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), masks, masks),
        st.builds(lambda a, b: (a[0] & b[0], a[1] & b[1]), masks, masks),
    ),
    max_leaves=5,
)


@given(MASKS, MASKS)
def test_patterns_combine_as_masks_do(first, second):
    for pattern, mask in (
        (first[0] & second[0], first[1] & second[1]),
        (first[0] | second[0], first[1] | second[1]),
    ):
        assert pattern.nnz == mask.sum()
        assert torch.equal(mask_of(pattern), mask)
        assert pickle.loads(pickle.dumps(pattern)) == pattern


def test_a_causal_pattern_costs_only_its_rows():
    n = 1_000_000
    causal = sl.Pattern.causal(n)
    assert causal.nnz == n * (n + 1) // 2
    near = sl.Pattern.window(n, 1, 1) | sl.Pattern.window(n, 2)
    assert (causal & near & sl.Pattern.documents([n // 2] * 2)).nnz == 3 * n - 6
    assert pickle.loads(pickle.dumps(causal)).shape == (n, n)


def test_builders_on_a_device(device):
    P = sl.Pattern.window(N, 2, device=device) | sl.Pattern.from_mask((DISTANCE == 5).to(device))
    P = P & sl.Pattern.causal(N).to(device) & sl.Pattern.documents([7, 2], device=device)
    expected = (window(2, 0)[1] | (DISTANCE == 5)) & documents([[7, 7]])[1]
    assert torch.equal(mask_of(P).cpu(), expected)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo().min, -1e4])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (2, 1, 3, 4)])
def test_both_kinds_of_mask(masked, shape, device):
    mask = torch.rand(shape, device=device) < 0.5
    for given_mask in (mask, torch.where(mask, 0, masked)):
        assert torch.equal(mask_of(sl.Pattern.from_mask(given_mask)).view(shape), mask)


Q = torch.zeros(2, 4, 3, 5)
CAUSAL = sl.Pattern.causal(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.Pattern.from_mask(torch.eye(3)), "may hold only 0"),
        (lambda: sl.Pattern.from_mask(torch.eye(3).long()), r"pass mask.bool\(\)"),
        (lambda: sl.Pattern.from_mask(Q.bool()), "all heads share a pattern"),
        (lambda: sl.Pattern.window(3, -1), "must not be negative"),
        (lambda: sl.Pattern.documents([2, -1]), "must not be negative"),
        (lambda: sl.Pattern.documents([1.5]), "must be integers"),
        (lambda: sl.Pattern.documents([[2, 1], [1, 1]]), "the same number of tokens"),
        (lambda: sl.scaled_dot_product_attention(Q, Q, Q, CAUSAL, 0.0, False), "is_causal"),
        (lambda: CAUSAL & sl.Pattern.from_mask(torch.ones(2, 1, 1, 3).bool()), "expand a mask"),
        (lambda: CAUSAL & sl.Pattern.causal(4), "the sizes of the first"),
        (lambda: sl.scaled_dot_product_attention(Q, Q, Q, torch.eye(3)), "from_mask"),
        (lambda: sl.scaled_dot_product_attention(Q, Q[:, :2], Q[:, :2], CAUSAL), "enable_gqa"),
        (
            lambda: sl.scaled_dot_product_attention(Q, Q[:, :3], Q, CAUSAL, 0, 1, True),
            "must divide",
        ),
        (lambda: sl.scaled_dot_product_attention(Q.mT, Q.mT, Q.mT, CAUSAL), "shape of the scores"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call()


def operands(device, leading=(3, 4), key_leading=None, queries=5, keys=7):
    shapes = (*leading, queries, 6), *((*(key_leading or leading), keys, dim) for dim in (6, 3))
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def assert_matches_torch(function, inputs, mask, **options):
    def with_gradients(out, leaves):
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    on_cpu = [tensor.detach().cpu().requires_grad_() for tensor in inputs]
    expected = scaled_dot_product_attention(*on_cpu, mask.cpu(), **options)
    found = with_gradients(function(*inputs), inputs)
    torch.testing.assert_close(found, with_gradients(expected, on_cpu), check_device=False)


@pytest.mark.parametrize(
    ("leading", "key_leading", "mask_leading", "options"),
    [
        ((3, 4), None, (), {}),
        ((3, 4), None, (3, 1), {"scale": 0.3}),
        ((3, 4), None, (1, 1), {}),
        ((3, 4), (3, 2), (), {"enable_gqa": True}),
        ((3, 4), (3, 2), (3, 1), {"enable_gqa": True}),
        ((3, 4), (1, 1), (), {}),
        ((3,), None, (3,), {}),
        ((), None, (), {}),
        ((40, 8), None, (), {}),
    ],
)
def test_attention_matches_torchs(leading, key_leading, mask_leading, options, device):
    mask = torch.rand(*mask_leading, 5, 7, device=device) < 0.5
    mask[..., 0, :] = False
    pattern = sl.Pattern.from_mask(mask)
    assert_matches_torch(
        lambda *inputs: sl.scaled_dot_product_attention(*inputs, pattern, **options),
        operands(device, leading, key_leading),
        mask,
        **options,
    )


@pytest.mark.parametrize("how", ["vmap", "compiled", "built while compiled"])
def test_attention_under_transforms(how, device):
    torch.compiler.reset()
    outside = sl.Pattern.window(N, 2, device=device)

    def attend(q, k, v):
        pattern = outside
        if how == "built while compiled":
            pattern = sl.Pattern.window(q.size(-2), 2, 3, device=q.device)
            pattern = pattern & sl.Pattern.causal(q.size(-2), device=q.device)
        return sl.scaled_dot_product_attention(q, k, v, pattern)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    inputs = operands(device, queries=N, keys=N)
    for function in (torch.vmap(attend) if how == "vmap" else compiled, attend):
        assert_matches_torch(function, inputs, window(2, 0)[1])


def test_a_module_with_an_unused_band_exports():
    class Attend(torch.nn.Module):
        pattern = sl.Pattern.window(N, 2)

        def forward(self, q, k, v):
            return sl.scaled_dot_product_attention(q, k, v, self.pattern)

    inputs = operands("cpu", queries=N, keys=N)
    exported = torch.export.export(Attend(), tuple(inputs)).module()
    assert_matches_torch(exported, inputs, window(2, 0)[1])


def test_vmap_stores_no_vector_for_each_entry():
    pattern, (q, k, v) = sl.Pattern.window(256, 64), torch.randn(3, 4, 256, 2, 32)
    attend = torch.vmap(lambda q, k: sl.attention(q, k, v[0], pattern))
    with torch.profiler.profile(profile_memory=True) as profile:
        attend(q.requires_grad_(), k).sum().backward()
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    assert q.nbytes <= largest < pattern.nnz * 4 * 2 * 32


def test_dropout_differs_between_examples_and_keeps_the_mean():
    ones = torch.ones(2, 2, 400, 1)
    out = sl.scaled_dot_product_attention(ones, ones, ones, sl.Pattern.causal(400), dropout_p=0.5)
    assert not torch.equal(out[0], out[1])
    assert out.mean().item() == pytest.approx(1, abs=0.02)
