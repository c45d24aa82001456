"""Torch's tools, and loops that people write by hand, see the rows through `variable.grad`."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import sparseloom as sl
from embedding_support import (
    assert_equals,
    backward,
    one_table,
    one_weight,
    random_bags,
    random_ids,
)


@pytest.fixture
def model(device):
    """The table's row has the gradients 1 and 2, and a dense parameter has 4."""
    emb, dense = one_weight(device=device), nn.Linear(1, 1, False, device, torch.float64)
    backward(emb, [0, 0], torch.tensor([[1], [2]], device=device))
    (4 * dense.weight).backward()
    return nn.ModuleList([emb, dense])


def updated(emb):
    emb.apply_gradients()
    return emb.table("t").item()


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_by_norm(model, foreach):
    assert clip_grad_norm_(model.parameters(), 1, foreach=foreach).item() == pytest.approx(5)
    assert updated(model[0]) == pytest.approx(-0.6)
    assert model[1].weight.grad.item() == pytest.approx(0.8)


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_clipping_by_value(foreach, sign, device):
    emb = one_weight(device=device)
    backward(emb, [0], sign * 1000)
    clip_grad_value_(emb.parameters(), 0.5, foreach)
    assert updated(emb) == sign * -0.5


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, math.inf, "value"])
@pytest.mark.parametrize("kind", [{}, {"dynamic": True}, {"on_host": True}])
@pytest.mark.parametrize("enqueues", [False, True])
def test_clipping_equals_that_of_dense_gradients(order, kind, enqueues, device):
    start = sl.Initializer("constant")
    a, b = (
        sl.TableConfig(9, 3, name=n, dtype=torch.double, initializer=start, **kind) for n in "ab"
    )
    features = {"ids": sl.FeatureConfig(a), "bags": sl.FeatureConfig(a), "b": sl.FeatureConfig(b)}
    emb = sl.Embedding(features, sl.optim.SGD(1)).to(device)
    dense = {n: torch.zeros(9, 3, dtype=torch.double, device=device).requires_grad_() for n in "ab"}
    for _ in range(1 if enqueues else 3):
        ids, bags = random_ids(9, device=device), random_bags(9, device=device)
        batch = {"ids": ids, "bags": bags, "b": ids}
        pooled = nn.functional.embedding_bag(bags.ids, dense["a"], bags.offsets[:-1])
        upstream = list(torch.randn(3, 12, 3, dtype=torch.double, device=device))
        torch.autograd.backward([dense["a"][ids], pooled, dense["b"][ids]], upstream)
        found = next(emb.prefetch([batch]))[1] if enqueues else emb(batch)
        torch.autograd.backward(list(found.values()), upstream)
    if order == "value":
        for parameters in (emb.parameters(), dense.values()):
            clip_grad_value_(parameters, 0.7)
    else:
        norms = [clip_grad_norm_(each, 0.7, order) for each in (emb.parameters(), dense.values())]
        torch.testing.assert_close(*norms)
    emb.apply_gradients()
    for name, expected in dense.items():
        assert_equals(emb.table(name), -expected.grad[emb.local_ids(name)])


@pytest.mark.parametrize(
    "norm",
    [
        lambda grads: sum(g.norm() ** 2 for g in grads).sqrt(),
        lambda grads: math.hypot(*(g.data.norm(2).item() for g in grads)),
        lambda grads: torch.stack([torch.norm(g.detach().float(), p=2) for g in grads]).norm(),
        lambda grads: sum(g.pow(2).sum() for g in grads).sqrt(),
        lambda grads: sum((g**2).sum() for g in grads).sqrt(),
        lambda grads: sum((g * g).sum() for g in grads).sqrt(),
        lambda grads: torch.cat([g.view(-1) for g in grads]).norm(),
        lambda grads: sum(torch.linalg.norm(g / 8) ** 2 for g in grads).sqrt() * 8,
        nn.utils.get_total_norm,
    ],
)
def test_a_norm_that_is_written_by_hand(model, norm):
    assert float(norm([p.grad for p in model.parameters()])) == pytest.approx(5)
    assert updated(model[0]) == -3


@pytest.mark.parametrize(
    "measure",
    [
        lambda g: g.abs().max(),
        lambda g: g.data.abs().sum(),
        lambda g: g.abs().pow(3).sum(),
        lambda g: g.pow(4).sum(),
        lambda g: (g.detach() * -2).abs().flatten().amax(),
        lambda g: g.clone().mul_(3).norm(),
        lambda g: torch.cat([g.flatten(), g.new_ones(2)]).norm(1),
        lambda g: torch.cat([g.new_ones(2), g.flatten()]).abs().max(),
    ],
)
def test_other_norms_that_are_written_by_hand(measure, device):
    emb, gradient = one_table(device=device), torch.randn(4, 2, device=device).double() * 5
    backward(emb, [0, 1, 2, 3], gradient)
    assert_equals(measure(emb.variable.grad), measure(gradient))


@pytest.mark.parametrize(
    ("edit", "gradient"),
    [
        ("p.grad.data.clamp_(-1, 1)", 1),
        ("p.grad.clamp_(max=2)", 2),
        ("p.grad *= 0.5", 1.5),
        ("p.grad /= 2", 1.5),
        ("p.grad.data.div_(2)", 1.5),
        ("p.grad = p.grad / 2", 1.5),
        ("p.grad = torch.tensor(2.0) * p.grad", 6),
        ("p.grad.data = p.grad.data * 2", 6),
        ("torch._foreach_div_([p.grad], 2)", 1.5),
        ("p.grad.zero_()", 0),
        ("torch._foreach_zero_([p.grad])", 0),
        ("p.grad = torch.zeros_like(p)", 0),
        ("del p.grad", 0),
        ("assert p.grad.isfinite().all() and p.grad.shape == (1,) and repr(p.grad)", 3),
    ],
)
def test_edits_that_reach_the_rows(model, edit, gradient):
    exec(edit, {"p": model[0].variable, "torch": torch})
    assert updated(model[0]) == -gradient
    assert model[0].t.step == (gradient != 0)


@pytest.mark.parametrize(
    "edit",
    [
        "p.grad.add_(torch.randn_like(p))",
        "p.grad.data += 0.01",
        "p.grad[0] = 1",
        "p.grad.copy_(p.grad.sign())",
        "torch.add(p.grad, 1, out=p.grad)",
        "p.grad = p.grad + 0.01",
        "p.grad = p.grad.abs()",
        "p.grad = p.grad.clamp(-1, 1)",
        "p.grad.clone().clamp_(-1, 1)",
    ],
)
def test_edits_that_cannot_reach_the_rows_are_refused(model, edit):
    with pytest.raises(RuntimeError, match="Leave the variable out"):
        exec(edit, {"p": model[0].variable, "torch": torch})
    assert updated(model[0]) == -3


@pytest.mark.parametrize(("clears", "adds"), [(True, False), (True, True), (False, True)])
def test_a_gradient_that_was_put_aside_cannot_come_back(model, clears, adds):
    saved = model[0].variable.grad.clone()
    if clears:
        model.zero_grad()
    if adds:
        backward(model[0], [0])
    with pytest.raises(RuntimeError, match="assigning another tensor"):
        model[0].variable.grad = saved


def test_a_hook_may_watch_the_variable_but_not_edit_its_gradient():
    emb, seen = one_weight(), []
    emb.variable.register_hook(seen.append)
    backward(emb, [0])
    assert len(seen) == 1
    emb.variable.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with pytest.raises(RuntimeError, match="not changed by a hook"):
        backward(emb, [0])


def test_an_overflow_shows_in_the_norm(device):
    emb = one_weight(device=device)
    backward(emb, [0], math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(emb.parameters(), 1, error_if_nonfinite=True)
