"""Whatever walks a model's parameters and buffers finds the tables."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sparseloom as sl
from embedding_support import (
    TABLE,
    assert_equals,
    assert_same_bits,
    backward,
    module_of,
    one_table,
    one_weight,
    snapshot,
    train_step,
)

KINDS = {
    "plain": {},
    "pretrained": {"initializer": torch.arange(12.0).view(6, 2)},
    "function": {"initializer": nn.init.ones_},
    "bfloat16": {"dtype": torch.bfloat16},
    "host": {"on_host": True},
    "dynamic": {"dynamic": True},
}


def make(kind, device, seed=0):
    torch.manual_seed(seed)
    with torch.device(device):
        table = sl.TableConfig(6, 2, name="t", **KINDS[kind])
        return sl.Embedding({"x": sl.FeatureConfig(table)}, sl.optim.Adagrad(0.1))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_an_averaged_model(use_buffers, mapped, device, tmp_path):
    emb = one_weight(device=device, path=tmp_path / "t" if mapped else None)
    average = AveragedModel(emb, use_buffers=use_buffers)
    for _ in range(5):
        train_step(emb, [0])
        average.update_parameters(emb)
    assert_equals(average({"x": torch.tensor(0)})["x"], [-3 if use_buffers else -5])
    assert_equals(emb.table("t"), [[-5]])


def test_a_moving_average_leaves_the_optimizers_state_alone(device):
    emb = one_table(optimizer=sl.optim.Adam(0.1), device=device, frozen=True)
    average = AveragedModel(emb, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    emb.set_frozen("t", False)
    expected = None
    for _ in range(3):
        train_step(emb, [1, 2])
        average.update_parameters(emb)
        expected = emb.table("t").clone() if expected is None else (expected + emb.table("t")) / 2
    assert_equals(average.module.table("t"), expected)
    assert average.module.t.seed == emb.t.seed
    assert [name for name, _ in emb.named_buffers()] == ["t.weight"]


def test_a_dynamic_table_is_followed_but_not_averaged(device):
    emb = make("dynamic", device)
    latest, mean = (AveragedModel(emb, use_buffers=each) for each in (False, True))
    for ids in ([7], [8, 9]):
        train_step(emb, ids)
        latest.update_parameters(emb)
        assert_same_bits(latest.module, emb.state_dict())
    assert_equals(emb.t.weight + 0, emb.table("t"))
    mean.update_parameters(emb)
    with pytest.raises(RuntimeError, match=r'"t" is dynamic.*use_buffers=False'):
        mean.update_parameters(emb)


@pytest.mark.parametrize("kind", KINDS)
def test_to_empty_gives_the_initial_values(kind, device):
    emb, expected = make(kind, "meta"), make(kind, device)
    assert all(tensor.is_meta for tensor in (*emb.parameters(), *emb.buffers()))
    with pytest.raises(RuntimeError, match="meta device"):
        train_step(emb, [1])
    nn.Sequential(emb).to_empty(device=device)
    optimizer = torch.optim.SGD(emb.parameters())
    backward(emb, [1, 2])
    optimizer.step()
    train_step(expected, [1, 2])
    assert_same_bits(emb, expected.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["assign", "to_empty", "back from meta", "copy", "pickle"])
def test_loading_into_a_module_on_the_meta_device(kind, way, device):
    source = make(kind, device)
    train_step(source, [1, 2])
    emb = make(kind, device, 1).to("meta") if way == "back from meta" else make(kind, "meta", 1)
    if way == "to_empty":
        emb.to_empty(device=device)
    elif way in ("copy", "pickle"):
        emb = copy.deepcopy(emb) if way == "copy" else pickle.loads(pickle.dumps(emb))
    state = snapshot(source)
    emb.load_state_dict(state, assign=way != "to_empty")
    assert (emb.table("t").data_ptr() == state["t.weight"].data_ptr()) == (way != "to_empty")
    for each in (emb, source):
        optimizer = torch.optim.SGD(each.parameters())
        backward(each, [2, 3])
        optimizer.step()
    assert_same_bits(emb, source.state_dict())


def test_a_table_on_the_meta_device_takes_no_memory():
    with torch.device("meta"):
        emb = sl.Embedding({"x": sl.FeatureConfig(sl.TableConfig(2**34, 512))}, sl.optim.Adam())
    assert emb.state_dict()["table_0.momentum"].shape == (2**34, 512)


def test_what_a_state_lacks_gets_its_initial_values():
    emb = make("plain", "meta")
    emb.load_state_dict({"t.weight": torch.ones(6, 2)}, strict=False, assign=True)
    assert_same_bits(emb, make("plain", "cpu").state_dict() | {"t.weight": torch.ones(6, 2)})


def test_from_modules_on_the_meta_device():
    with torch.device("meta"):
        module = nn.Embedding(5, 2, padding_idx=0)
    emb = sl.Embedding.from_modules({"x": module}).to_empty(device="cpu")
    assert emb.table("x")[1:].all() and not emb.table("x")[0].any()


@pytest.mark.parametrize("kind", ["plain", "function", "dynamic"])
def test_reset_parameters_starts_as_a_new_module_does(kind, device):
    emb = make(kind, device)
    train_step(emb, [1, 2])
    torch.manual_seed(5)
    emb.reset_parameters()
    assert_same_bits(emb, make(kind, device, seed=5).state_dict())


@pytest.mark.parametrize(
    "replace",
    [
        "emb.t.weight = rows",
        "emb.t.weight = torch.nn.Parameter(rows)",
        "emb.t.weight.data = rows",
        "emb.t._buffers['weight'] = rows",
        "emb.t.weight.copy_(rows)",
        "emb.t.weight = rows.float().T.contiguous().T",
    ],
)
def test_the_weight_can_be_replaced(replace, device):
    emb = one_table(optimizer=sl.optim.SGD(1), device=device)
    backward(emb, [0])
    exec(replace, {"emb": emb, "rows": torch.zeros_like(emb.table("t")), "torch": torch})
    emb.apply_gradients()
    assert_equals(emb({"x": torch.tensor([0, 1])})["x"], [[-1, -1], [0, 0]])
    assert emb.t.weight.data_ptr() == emb.table("t").data_ptr()


def test_a_weight_of_another_shape_is_refused():
    emb = one_table()
    emb.t.weight = torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match=r"t.weight must be floating with shape \[4, 2\]"):
        emb({"x": torch.tensor([3])})
    assert_equals(emb.table("t"), TABLE)


def test_functional_call_swaps_the_table_and_swaps_it_back(device):
    emb, batch = one_table(device=device), {"x": torch.tensor(1)}
    other = {name: -each.detach() for name, each in (*emb.named_buffers(), *emb.named_parameters())}
    with torch.no_grad():
        assert_equals(torch.func.functional_call(emb, other, (batch,))["x"], [-3, -4])
    optimizer = torch.optim.SGD(emb.parameters())
    backward(emb, [1], 100)
    optimizer.step()
    assert_equals(emb(batch)["x"], [2, 3])


def test_a_step_after_functional_call_updates_the_modules_own_table(device):
    emb, other = one_weight(device=device), torch.full((1, 1), 5.0, device=device).double()
    optimizer = torch.optim.SGD(emb.parameters())
    found = torch.func.functional_call(emb, {"t.weight": other}, ({"x": torch.tensor(0)},))
    found["x"].square().backward()
    optimizer.step()
    assert (emb.table("t").item(), other.item()) == (-10, 5)


def test_functional_call_with_a_whole_state_leaves_no_trace():
    emb, other = make("plain", "cpu"), make("plain", "cpu", seed=1)
    train_step(other, [1])
    expected, batch = copy.deepcopy(emb), {"x": torch.tensor(1)}
    backward(emb, [2])
    found = torch.func.functional_call(emb, other.state_dict(), (batch,))["x"]
    assert_equals(found, other.table("t")[1])
    emb.apply_gradients()
    train_step(expected, [2])
    assert_same_bits(emb, expected.state_dict())


@pytest.mark.parametrize(("kind", "message"), [("dynamic", "replaced"), ("plain", "no gradient")])
def test_swaps_that_cannot_work_are_refused(kind, message):
    emb = make(kind, "cpu")
    train_step(emb, [1])
    before, weight = snapshot(emb), torch.ones_like(emb.table("t")).requires_grad_()
    with pytest.raises(RuntimeError, match=message):
        torch.func.functional_call(emb, {"t.weight": weight}, ({"x": torch.tensor(1)},))
    assert_same_bits(emb, before)


def test_a_state_outlives_a_move_to_the_meta_device():
    emb = make("plain", "cpu")
    train_step(emb, [1])
    expected, state = snapshot(emb), emb.state_dict()
    emb.to("meta").load_state_dict(state, assign=True)
    assert_same_bits(emb, expected)


def test_an_average_of_state_dicts_loads():
    first, second = make("plain", "cpu"), make("plain", "cpu", seed=1)
    for _ in range(4):
        train_step(second, [1])
    a, b = snapshot(first), snapshot(second)
    mean = {key: (a[key] + b[key]) / 2 for key in a}
    first.load_state_dict(mean)
    assert_same_bits(
        first, mean | {k: a[k] for k in ("t.seed", "version")} | {"t.step": b["t.step"] // 2}
    )


def test_a_table_is_frozen_as_any_submodule_is():
    emb = one_table(optimizer=sl.optim.Adagrad(), frozen=True)
    emb.t.requires_grad_(True)
    train_step(emb, [0])
    assert emb.t.accumulator[0].min() > 1
    emb.t.requires_grad_(False)
    assert not emb({"x": torch.tensor(0)})["x"].requires_grad


@pytest.mark.parametrize("kind", ["plain", "dynamic"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_loss_that_uses_the_weight_is_refused_unless_it_is_a_constant(kind, compiles):
    emb, hidden = make(kind, "cpu"), torch.ones(2, requires_grad=True)
    train_step(emb, [1, 2])

    def tied():
        return (hidden @ emb.t.weight.T).sum()

    tied = torch.compile(tied, backend="aot_eager") if compiles else tied
    assert_equals(tied(), emb.table("t").sum())
    for loss in (tied(), emb.t.weight.square().sum()):
        with pytest.raises(RuntimeError, match="only a lookup gives its rows gradients"):
            loss.backward()
    hidden.grad = None
    (hidden @ emb.t.weight.detach().T).sum().backward()
    emb.set_frozen("t")
    tied().backward()
    assert_equals(hidden.grad, 2 * emb.table("t").sum(0))
    emb.eval()
    assert_equals(tied(), emb.table("t").sum())


def test_a_table_is_frozen_and_thawed_through_its_weight():
    emb = one_weight()
    emb.t.weight.requires_grad = False
    assert not emb({"x": torch.tensor(0)})["x"].requires_grad
    emb.t.weight.requires_grad_()
    train_step(emb, [0])
    assert_equals(emb.table("t"), [[-1]])


def test_tables_may_have_any_names():
    def build():
        names = ["type", "train", "a", "a.b", "version", "variable", "0"]
        return sl.Embedding({n: sl.FeatureConfig(sl.TableConfig(3, 2, name=n)) for n in names})

    emb, other = build(), build().train().type(torch.float32)
    other.load_state_dict(emb.state_dict())
    assert_same_bits(copy.deepcopy(other), emb.state_dict())
    assert [name for name, _ in emb.named_buffers()] == [f"{name}.weight" for name in emb.tables]
    for name in ("type", "a.b"):
        with pytest.raises(AttributeError):
            emb.get_buffer(f"{name}.weight")
    assert other.load_state_dict({"a.b.c": 1}, strict=False).unexpected_keys == ["a.b.c"]


def test_a_subclass_keeps_its_own_state():
    class Scaled(sl.Embedding):
        def __init__(self):
            super().__init__({"x": sl.FeatureConfig(sl.TableConfig(3, 2))})
            self.head = nn.Linear(2, 1)
            self.register_buffer("scale", torch.ones(1))

    emb = copy.deepcopy(Scaled()).double()
    emb.load_state_dict(emb.state_dict())
    assert emb.head.weight.dtype == emb.scale.dtype == torch.float64


def test_share_memory(device):
    emb = module_of(sl.TableConfig(3, 2, name="t"), sl.optim.Adam()).share_memory()
    assert all(each.is_shared() for key, each in emb.state_dict().items() if key.startswith("t."))


def test_data_parallel_is_refused():
    with pytest.raises(RuntimeError, match="DistributedDataParallel and a process_group"):
        one_table()._replicate_for_data_parallel()
