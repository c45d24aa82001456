"""Any optimizer that holds the variable steps the tables, at the rate that its schedule says."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import sparseloom as sl
from embedding_support import assert_equals, backward, module_of, one_table, one_weight, train_step


def steps_under(schedule, count, attach=None, rate=0.1):
    """The table's steps and the optimizer's rates. `schedule` returns what follows each step."""
    emb = one_weight(0.1)
    optimizer = torch.optim.SGD(emb.parameters(), rate)
    if attach is not None:
        emb.attach(optimizer, follow_scheduler=attach)
    advance = schedule(optimizer)
    weights, rates = [0.0], []
    for _ in range(count):
        backward(emb, [0])
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        advance()
        weights.append(emb.table("t").item())
    return -torch.tensor(weights, dtype=torch.float64).diff(), torch.tensor(rates).double()


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.03, total_steps=20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.03, step_size_up=4),
    "cyclic alone": lambda o: lr_scheduler.CyclicLR(o, 0.5, 3, 4, cycle_momentum=False),
    "linear": lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=5),
    "from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 5, 1)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=5), lr_scheduler.StepLR(o, 4)], [5]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("attach", [None, True])
def test_the_peak_of_a_schedule_is_the_tables_rate(name, attach):
    steps, rates = steps_under(lambda o: SCHEDULERS[name](o).step, 19, attach, rate=0.7)
    assert steps.max().item() == pytest.approx(0.1)
    assert_equals(steps, 0.1 * rates / rates.max(), atol=1e-7, rtol=0)


def test_a_rate_that_climbs_past_its_start_never_takes_the_tables_past_theirs():
    factors = [1, 4, 8, 4, 2]
    steps, _ = steps_under(lambda o: lr_scheduler.LambdaLR(o, lambda i: factors[i % 5]).step, 5)
    assert_equals(steps, [0.1, 0.1, 0.1, 0.05, 0.025])


@pytest.mark.parametrize("attach", [None, True])
def test_a_warm_up_that_is_written_by_hand(attach):
    def warm_up(optimizer):
        rates = iter([0, 0.2, 0.4, 0.4, 0.1, 0])
        optimizer.param_groups[0]["lr"] = next(rates)
        return lambda: optimizer.param_groups[0].update(lr=next(rates))

    assert_equals(steps_under(warm_up, 5, attach, rate=0.4)[0], [0, 0.05, 0.1, 0.1, 0.025])


def test_a_group_with_a_lower_rate_of_its_own_is_at_its_peak():
    emb = one_weight()
    optimizer = torch.optim.SGD([{"params": emb.parameters(), "lr": 0.01}], 0.1)
    backward(emb, [0])
    optimizer.step()
    assert_equals(emb.table("t"), [[-1]])


def test_a_cyclic_schedule_that_follows_another():
    emb = one_weight()
    optimizer = torch.optim.SGD(emb.parameters(), 0.1)
    for schedule in (lambda o: lr_scheduler.StepLR(o, 9), lambda o: lr_scheduler.CyclicLR(o, 1, 4)):
        schedule(optimizer)
        backward(emb, [0])
        optimizer.step()
    assert_equals(emb.table("t"), [[-1 - optimizer.param_groups[0]["lr"] / 4]])


def test_an_update_by_hand_follows_the_schedule_from_the_first_step():
    emb = one_weight()
    optimizer = torch.optim.SGD(emb.parameters(), 0.1)
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    train_step(emb, [0])
    assert_equals(emb.table("t"), [[-1 / 25]])


def test_a_schedule_can_be_left_unfollowed():
    steps, _ = steps_under(lambda o: SCHEDULERS["linear"](o).step, 3, attach=False)
    assert_equals(steps, [0.1] * 3)


@pytest.mark.parametrize("copies", [False, True])
def test_a_later_loop_leaves_the_schedule_behind(copies):
    emb = one_weight()
    optimizer = torch.optim.SGD(emb.parameters(), 0.1)
    if copies:
        emb.attach(optimizer)
    for rate in (0.1, 0):
        optimizer.param_groups[0]["lr"] = rate
        backward(emb, [0])
        optimizer.step()
    later = copy.deepcopy(emb) if copies else emb
    train_step(later, [0])
    assert_equals(later.table("t"), [[-2]])


@pytest.mark.parametrize("name", ["SGD", "AdamW", "SparseAdam", "Adafactor", "RMSprop", "LBFGS"])
def test_any_optimizer_makes_one_update_in_a_step(name, device):
    emb = one_weight(device=device)
    dense = nn.Embedding(1, 1, sparse=name == "SparseAdam", device=device, dtype=torch.float64)
    optimizer = getattr(torch.optim, name)([*emb.parameters(), *dense.parameters()])

    def closure():
        optimizer.zero_grad()
        ids = torch.tensor([0], device=device)
        loss = emb({"x": ids})["x"].sum() + dense(ids).cosh().sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        emb.apply_gradients()
    assert_equals(emb.table("t"), [[-3]])


def test_an_optimizer_inside_another_updates_once():
    class Outer(torch.optim.SGD):
        def step(self, closure=None):
            return inner.step(closure)

    asked = []
    emb = one_table([[0]], sl.optim.SGD(lambda: asked.append(1) or 1.0))
    inner, outer = torch.optim.SGD(emb.parameters()), Outer(emb.parameters())
    backward(emb, [0])
    outer.step()
    outer.step(lambda: backward(emb, [0]))
    emb.apply_gradients()
    assert_equals(emb.table("t"), [[-2]])
    assert len(asked) == 2


def test_an_optimizer_steps_only_the_modules_that_it_holds(device):
    modules = [one_weight(rate, device) for rate in (1, 2, 3)]
    optimizer = torch.optim.SGD([{"params": each.parameters()} for each in modules[:2]], 0.1)
    for emb in modules:
        backward(emb, [0], 3)
    optimizer.step()
    assert_equals(torch.cat([emb.table("t") for emb in modules]), [[-3], [-6], [0]])


def test_attach_gives_the_variable_to_an_optimizer(device):
    emb = one_weight(device=device)
    optimizer = torch.optim.SGD(nn.Linear(1, 1).named_parameters(), 0.1)
    emb.attach(optimizer)
    emb.attach(optimizer)
    for finish in (optimizer.zero_grad, optimizer.step):
        backward(emb, [0])
        finish()
        optimizer.step()
    assert_equals(emb.table("t"), [[-1]])
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias", "variable"]


def test_an_optimizer_does_not_keep_the_tables_alive(device):
    emb = one_weight(device=device)
    optimizer = torch.optim.SGD(emb.parameters(), 0.1)
    backward(emb, [0])
    optimizer.step()
    gc.collect()  # Torch's first optimizer is left in a cycle of frames.
    tables = weakref.ref(emb._tables)
    del emb
    assert tables() is None
    optimizer.step()


def test_the_state_of_an_optimizer_goes_through_a_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def make():
        emb = one_table([[0]], sl.optim.Adagrad(1))
        model = torch.compile(nn.ModuleList([emb, nn.Linear(1, 1)]), backend="eager")
        return emb, model, torch.optim.Adam(model.parameters(), 0.1)

    def step(emb, model, optimizer):
        backward(emb, [0], sum(p.sum() for p in model.parameters()).cos())
        optimizer.step()
        optimizer.zero_grad()

    first, second = make(), make()
    step(*first)
    first[2].param_groups[0]["lr"] /= 4
    dcp.save(dict(zip("mo", get_state_dict(*first[1:]), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*second[1:]), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second[1:], model_state_dict=state["m"], optim_state_dict=state["o"])
    step(*first)
    step(*second)
    torch.testing.assert_close(second[1].state_dict(), first[1].state_dict())


def test_adam_corrects_its_bias(device):
    emb = one_table([[0]], sl.optim.Adam(learning_rate=0.1), device)
    for _ in range(10):
        train_step(emb, [0])
    assert_equals(emb.table("t"), [[-1.0]], atol=1e-6, rtol=0)


@pytest.mark.parametrize("loop", ["another optimizer", "zero_grad", "our zero_grad", "nothing"])
def test_a_loop_that_never_applies_the_gradients_ends_in_an_error(loop, device):
    emb = one_weight(device=device)
    finish, passes = {
        "another optimizer": (torch.optim.SGD(nn.Linear(1, 1).parameters()).step, 10),
        "zero_grad": (nn.Sequential(emb).zero_grad, 10),
        "our zero_grad": (emb.zero_grad, 10),
        "nothing": (lambda: None, 1000),
    }[loop]
    for _ in range(passes):
        backward(emb, [0])
        finish()
    with pytest.raises(RuntimeError, match=r"nothing applies.*optimizer.*apply_gradients"):
        backward(emb, [0])


def test_steps_may_be_skipped_once_something_applies_them():
    emb = one_weight()
    emb.apply_gradients()
    for _ in range(20):
        backward(emb, [0])
        emb.zero_grad()
    train_step(emb, [0])
    assert_equals(emb.table("t"), [[-1]])


def test_a_grad_scaler_may_skip_many_of_the_first_steps(device):
    emb = one_weight(device=device, dtype=torch.float32)
    optimizer = torch.optim.SGD(emb.parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40)
    for _ in range(26):  # Until the scale fits in float16.
        optimizer.zero_grad()
        scaler.scale(emb({"x": torch.tensor(0)})["x"].half().float()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_equals(emb.table("t"), [[-1]])


def test_a_skipped_step_does_not_drop_later_gradients(device):
    emb = one_weight(device=device, dtype=torch.float32)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(emb({"x": torch.tensor(0)})["x"] * torch.inf).backward()
    scaler.step(torch.optim.SGD(emb.parameters()))
    emb.apply_gradients()
    train_step(emb, [0])
    assert_equals(emb.table("t"), [[-1]])


def test_a_dynamic_table_cannot_gather_ids_without_end(device):
    emb = module_of(sl.TableConfig(0, 1, name="t", dynamic=True), device=device)
    emb.apply_gradients()
    with pytest.raises(RuntimeError, match=r'table "t" holds .* from 1000 lookups'):
        for ids in torch.arange(1001 * 70).split(70):
            backward(emb, ids)
    emb.apply_gradients()
    assert len(emb.table_ids("t")) == 1000 * 70


def test_gradients_from_autograd_grad_cannot_stand_in_for_the_tables():
    emb = one_weight()
    optimizer = torch.optim.SGD(emb.parameters())
    (emb.variable.grad,) = torch.autograd.grad(emb({"x": torch.tensor(0)})["x"], emb.variable)
    with pytest.raises(RuntimeError, match=r"autograd.grad cannot.*loss.backward"):
        optimizer.step()


def test_a_hook_of_the_optimizer_may_clip():
    emb = one_weight()
    optimizer = torch.optim.SGD(emb.parameters())
    backward(emb, [0])
    optimizer.step()
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(emb.parameters(), 2))
    backward(emb, [0], 1000)
    optimizer.step()
    assert_equals(emb.table("t"), [[-3]])


def test_a_group_with_a_rate_of_zero_stands_still():
    assert_equals(steps_under(lambda optimizer: lambda: None, 2, rate=0)[0], [0, 0])


def test_training_in_eval_mode_is_refused():
    emb, dense = one_weight().eval(), nn.Linear(1, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD([*emb.parameters(), *dense.parameters()])

    def step():
        dense(emb({"x": torch.tensor(0)})["x"]).backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"looked up in eval mode. Call train\(\)"):
        step()
    emb({"x": torch.tensor(0)})  # Validating without no_grad does no harm.
    emb.train()
    step()
    emb.eval().requires_grad_(False)
    step()
    assert emb.t.step == 1


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("applies_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_apply_gradients_beside_a_grad_scaler(holds, applies_first, fused, device):
    emb, dense = one_weight(device=device, dtype=torch.float32), nn.Linear(1, 1, device=device)
    optimizer = torch.optim.SGD([*dense.parameters(), *[emb.variable] * holds], fused=fused)
    scaler = torch.amp.GradScaler(device.type)

    def train():
        for overflow in (1, torch.inf, 1) if holds and not applies_first else (1, 1):
            optimizer.zero_grad()
            scaler.scale(emb({"x": torch.tensor(0)})["x"] + dense.bias * overflow).backward()
            calls = [emb.apply_gradients, lambda: scaler.step(optimizer)]
            for call in calls if applies_first else reversed(calls):
                call()
            scaler.update()

    if holds and not applies_first:
        train()
        assert_equals(emb.table("t"), [[-2]])
    else:
        with pytest.raises(RuntimeError, match="has not unscaled these gradients"):
            train()
        assert_equals(emb.table("t"), [[0]])


def test_a_grad_scaler_concerns_only_the_tables_that_its_loss_reaches():
    scaled, other = one_weight(dtype=torch.float32), one_weight()
    backward(other, [0])
    torch.amp.GradScaler("cpu").scale(scaled({"x": torch.tensor(0)})["x"]).backward()
    other.apply_gradients()
    scaled.zero_grad()
    train_step(scaled, [0])
    assert scaled.table("t") == other.table("t") == -1
