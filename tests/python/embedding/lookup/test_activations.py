"""tpu_embedding_activations and its mailbox."""

import pytest
import torch

import sparseloom as sl
from embedding_support import assert_equals

activations = torch.ops.sparseloom.tpu_embedding_activations


@pytest.fixture
def variable(device):
    return torch.zeros(1, dtype=torch.float64, device=device, requires_grad=True)


@pytest.fixture
def rows(device):
    return torch.randn(3, 2, dtype=torch.float64, device=device)


def test_backward_fills_the_mailbox(variable, rows):
    result = activations(variable, rows, 2, 5)
    assert torch.equal(result, rows)
    loss = result.mul_(3).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    activations(variable, rows, 0, 0).sum().backward()
    mail = sl.take_gradients(variable)
    assert list(mail) == [(0, 0), (2, 5)]
    assert_equals(mail[2, 5], 36 * rows)
    assert_equals(variable.grad, [0])
    assert sl.take_gradients(variable) == {}


def test_each_variable_has_its_own_mailbox(rows):
    storage = rows.new_zeros(2)
    first, second = (storage[i : i + 1].detach().requires_grad_() for i in range(2))
    activations(first, rows, 0, 0).sum().backward()
    assert sl.take_gradients(second) == {}
    assert len(sl.take_gradients(first)) == 1


def test_a_new_variable_inherits_no_mailbox(rows):
    for _ in range(20):
        variable = rows.new_zeros(1, requires_grad=True)
        assert sl.take_gradients(variable) == {}
        activations(variable, rows, 0, 0).sum().backward()
        del variable


def test_the_mailbox_keeps_a_copy(variable, rows):
    upstream = torch.ones_like(rows)
    sl.tpu_embedding_activations(variable, rows, 0, 0).backward(upstream)
    upstream.zero_()
    assert_equals(sl.take_gradients(variable)[0, 0], torch.ones_like(rows))


def test_derivatives(variable, rows):
    def function(variable, rows):
        return activations(variable, rows, 0, 1).sin()

    inputs = (variable, rows.requires_grad_())
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)
    assert_equals(torch.func.grad(lambda x: function(variable, x).sum())(rows), rows.cos())
    assert_equals(torch.vmap(function, (None, 0))(variable, rows), rows.sin())


def test_offloading_saved_tensors_loses_nothing(variable, rows):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        activations(variable, rows, 0, 0).square().sum().backward()
    assert_equals(sl.take_gradients(variable)[0, 0], 2 * rows)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_keeps_equal_deposits(variable, rows, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def loss(variable, rows):
        return (activations(variable, rows, 1, 1) + activations(variable, rows, 1, 1)).sum()

    loss(variable, rows).backward()
    assert_equals(sl.take_gradients(variable)[1, 1], torch.full_like(rows, 2))


def test_opcheck(variable, rows):
    torch.library.opcheck(activations, (variable, rows.requires_grad_(), 0, 1))


def test_bad_arguments(variable, rows):
    with pytest.raises(RuntimeError, match="table_id must not be negative, but is -1"):
        activations(variable, rows, -1, 0)
    with pytest.raises(RuntimeError, match="lookup_id must not be negative"):
        activations(variable, rows, 0, -2)
    with pytest.raises(RuntimeError, match="sliced_activations must be floating"):
        activations(variable, rows.long(), 0, 0)
    activations(variable, rows, 0, 0).sum().backward()
    with pytest.raises(RuntimeError, match="must have one shape"):
        activations(variable, rows[:1], 0, 0).sum().backward()
