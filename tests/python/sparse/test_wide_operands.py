"""Operands too large for the cache, whose heads the CPU kernels take in groups."""

import math

import pytest
import torch

import sparseloom as sl
from matrices import densify, from_mask

SHAPE, HEADS = (2, 330, 350), 13  # The last group is smaller than the others.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 2e-2}


@pytest.fixture(params=["scattered", "banded"])
def mask(request, device):
    if request.param == "scattered":
        return torch.rand(SHAPE, device=device) < 0.08
    return torch.ones(SHAPE, dtype=torch.bool, device=device).triu().tril(40)


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    return request.param


def operand(mask, axis, dim, dtype):
    return torch.randn(SHAPE[0], SHAPE[axis], HEADS, dim, device=mask.device).to(dtype)


def assert_same_with_gradients(ours, dense, *inputs):
    leaves = [tensor.requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = ours(*leaves), dense(*exact)
    upstream = torch.randn_like(found)
    for a, b in zip(
        (found, *torch.autograd.grad(found, leaves, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream.double())),
        strict=True,
    ):
        assert (a - b).abs().max() <= TOLERANCES[found.dtype] * b.abs().max()


def test_matmul(mask, dtype):
    A = from_mask(mask, (HEADS,), dtype)
    assert_same_with_gradients(
        lambda a, x: A.with_values(a) @ x,
        lambda a, x: torch.einsum("bijh,bjhd->bihd", densify(mask, a), x),
        A.values,
        operand(mask, 2, 62, dtype),
    )


def test_sampled_matmul(mask, dtype):
    assert_same_with_gradients(
        lambda q, k: sl.sampled_matmul(from_mask(mask), q, k).values,
        lambda q, k: torch.einsum("bihd,bjhd->bijh", q, k)[mask],
        operand(mask, 1, 62, dtype),
        operand(mask, 2, 62, dtype),
    )


@pytest.mark.parametrize("with_bias_and_dropout", [False, True])
def test_attention(mask, dtype, with_bias_and_dropout):
    A = from_mask(mask, (HEADS,), dtype)
    inputs = [operand(mask, axis, dim, dtype) for axis, dim in [(1, 20), (2, 20), (2, 62)]]
    dropout = 0.25 * with_bias_and_dropout

    def ours(q, k, v, bias=None):
        torch.manual_seed(1)
        return sl.attention(q, k, v, A, scale=0.3, bias=bias, dropout_p=dropout)

    def dense(q, k, v, bias=None):
        scores = 0.3 * torch.einsum("bihd,bjhd->bijh", q, k)
        scores = scores if bias is None else scores + densify(mask, bias)
        weights = scores.masked_fill(~mask[..., None], -math.inf).softmax(2)
        torch.manual_seed(1)
        kept = torch.rand(A.values.shape, device=mask.device) >= dropout
        return torch.einsum("bijh,bjhd->bihd", weights * densify(mask, kept), v) / (1 - dropout)

    assert_same_with_gradients(ours, dense, *inputs, *[A.values] * with_bias_and_dropout)
