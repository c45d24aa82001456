"""Saving, copying, moving and pipelining."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import sparseloom as sl
from embedding_support import (
    OPTIMIZERS,
    TABLE,
    assert_equals,
    assert_same_bits,
    module_of,
    one_table,
    random_bags,
    random_ids,
    snapshot,
    train_step,
)

KINDS = {
    "plain": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "hashed": {"hashed": True},
    "dynamic": {"dynamic": True, "admit_after": 2, "capacity": 12},
    "host": {"on_host": True},
    "mapped": {"path": True},
}


def through_a_file(emb, fresh, assign=False):
    file = io.BytesIO()
    torch.save(emb.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file), assign=assign)
    return fresh


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda o: o.name)
@pytest.mark.parametrize("kind", KINDS)
def test_continuing_gives_the_same_bits(optimizer, kind, device, tmp_path):
    def make(file):
        options = {"path": tmp_path / file} if kind == "mapped" else KINDS[kind]
        return module_of(sl.TableConfig(40, 11, **options), optimizer, device)

    def train(emb, steps):
        for bags, upstream in steps:
            train_step(emb, bags, upstream)

    forms = [random_bags, random_ids] * 5
    steps = [(form(40, 6), torch.randn(6, 11, device=device)) for form in forms]
    emb = make("first")
    train(emb, steps[:5])
    copies = [
        through_a_file(emb, make("second")),
        through_a_file(emb, make("third"), assign=True),
        copy.deepcopy(emb),
        pickle.loads(pickle.dumps(emb)),
    ]
    for each in (emb, *copies):
        train(each, steps[5:])
        assert_same_bits(each, emb.state_dict())


def test_lookup_before_and_after_saving(device):
    bags = {"x": sl.Bags.from_lists([[1, 3]], [[2, 0.5]])}
    emb = one_table(device=device, combiner="sum")
    loaded = through_a_file(emb, one_table(torch.zeros(4, 2), device=device, combiner="sum"))
    for each in (emb, loaded):
        assert_equals(each(bags)["x"], [[9.5, 12]])


def test_a_copy_is_independent_and_stays_frozen(device):
    emb = one_table(optimizer=sl.optim.Adagrad(), device=device)
    emb.attach(torch.optim.SGD(emb.parameters(), 0.1))
    emb.set_frozen("t")
    random_state = torch.get_rng_state()
    other = copy.deepcopy(emb)
    assert torch.equal(random_state, torch.get_rng_state())
    assert not other({"x": torch.tensor(0)})["x"].requires_grad
    other.set_frozen("t", False)
    train_step(other, [0])
    assert_equals(emb.table("t"), TABLE)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("y.weight", torch.zeros(3, 2), r"y.weight must be floating with shape \[4, 2\]"),
        ("y.ids", torch.tensor([1, 1, 2, 3]), "ids must be unique"),
        ("y.step", torch.tensor(-1), "step is not a count"),
        ("version", torch.tensor(2), "has version 2"),
    ],
)
def test_a_bad_state_changes_nothing(key, value, message):
    tables = [sl.TableConfig(4, 2, name="x"), sl.TableConfig(4, 2, name="y", dynamic=True)]
    emb = sl.Embedding({table.name: sl.FeatureConfig(table) for table in tables})
    emb({"y": torch.arange(4)})["y"].sum().backward()
    emb.apply_gradients()
    before = snapshot(emb)
    with pytest.raises(RuntimeError, match=message):
        emb.load_state_dict(before | {"x.weight": torch.zeros(4, 2), key: value})
    assert_same_bits(emb, before)


def test_a_table_that_was_thawed_loads_into_its_frozen_config(device):
    saved, fresh = (one_table(TABLE, sl.optim.Adagrad(), device, frozen=True) for _ in range(2))
    saved.set_frozen("t", False)
    train_step(saved, [0, 2])
    fresh.load_state_dict(saved.state_dict())
    assert_same_bits(fresh, saved.state_dict())
    assert fresh.tables["t"].frozen


def test_weights_load_without_slots():
    served = one_table(optimizer=sl.optim.SGD())
    trained = one_table(torch.ones(4, 2), sl.optim.Adagrad())
    result = served.load_state_dict(trained.state_dict(), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == ([], ["t.accumulator"])
    assert_equals(served.table("t"), torch.ones(4, 2))
    assert trained.load_state_dict(served.state_dict(), strict=False).missing_keys


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda o: o.name)
@pytest.mark.parametrize("earlier_ids", [[], [1, 2]])
@pytest.mark.parametrize("assign", [False, True])
def test_missing_slots_of_a_dynamic_table_start_afresh(optimizer, earlier_ids, assign, device):
    def make(**options):
        return sl.TableConfig(4, 3, name="t", **options)

    source = module_of(make(dynamic=True), sl.optim.SGD(1.0), device)
    train_step(source, [70, 80])
    emb = module_of(make(dynamic=True), optimizer, device)
    if earlier_ids:
        train_step(emb, earlier_ids)
    result = emb.load_state_dict(source.state_dict(), strict=False, assign=assign)

    state, untrained = emb.state_dict(), module_of(make(), optimizer, device).state_dict()
    assert sorted(result.missing_keys) == sorted(state.keys() - source.state_dict().keys())
    for key in result.missing_keys:
        assert torch.equal(state[key], untrained[key][:2])
    assert torch.equal(emb.table("t"), source.table("t"))
    train_step(emb, [70, 90])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_parent_converts_tables_and_activations(dtype, device):
    emb = one_table(optimizer=sl.optim.Adagrad(1, initial_accumulator_value=0), dtype=torch.half)
    variable = emb.variable
    torch.nn.Sequential(emb).to(device, dtype)
    assert emb.variable is variable
    for each in (copy.deepcopy(emb), emb):
        rows = each({"x": torch.tensor([1])})["x"]
        assert (rows.dtype, each.table("t").dtype) == (dtype, dtype)
        train_step(each, [1])
        assert_equals(each.table("t")[1], [2, 3])


def test_converting_in_the_middle_of_a_step_is_refused():
    emb = one_table()
    rows = emb({"x": torch.tensor([1])})["x"]
    emb.float()
    with pytest.raises(RuntimeError):
        rows.sum().backward()
    emb.enqueue({"x": torch.tensor([1])})
    with pytest.raises(RuntimeError, match="1 batches are enqueued"):
        emb.double()


@pytest.mark.parametrize("kind", ["plain", "hashed", "dynamic", "bfloat16"])
@pytest.mark.parametrize("form", [random_bags, random_ids])
def test_pipelining_gives_the_same_bits(kind, form, device):
    table = sl.TableConfig(40, 5, name="t", **KINDS[kind])
    features = {key: sl.FeatureConfig(table) for key in "ab"}
    direct = sl.Embedding(features, sl.optim.Adam(), queue_depth=2).to(device)
    pipelined = copy.deepcopy(direct)
    batches = [{key: form(40, 60) for key in "ab"} for _ in range(9)]
    pipelined.enqueue(batches[0])
    for step in range(8):
        # Only the state at the time of `dequeue` counts.
        pipelined.set_frozen("t", step == 0)
        pipelined.train(step != 1).enqueue(batches[step + 1])
        pipelined.train().set_frozen("t", False)
        for emb, rows in ((direct, direct(batches[step])), (pipelined, pipelined.dequeue())):
            sum(rows[key].square().sum() for key in ("ab" if step % 3 else "b")).backward()
            sl.clip_grad_norm_(emb, 1)
            if step != 4:
                emb.apply_gradients()
    assert_same_bits(pipelined, direct.state_dict())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("hashed", [False, True])
def test_forking_while_a_batch_is_prepared(hashed):
    emb = module_of(sl.TableConfig(100_000, 1, hashed=hashed))
    batch = {"x": torch.randint(100_000, (1_000_000,))}
    expected = emb(batch)["x"].detach()
    emb.enqueue(batch)
    batch["x"].zero_()

    def in_child(_):
        # Dropping the batch would wait for a thread that the child does not have.
        return torch.equal(emb.eval().dequeue()["x"], expected)

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=in_child, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [True]
    emb.dequeue()["x"].sum().backward()
    emb.apply_gradients()


def test_get_model_state_dict_finds_the_tables():
    model, other = (torch.nn.ModuleDict({"emb": one_table()}) for _ in range(2))
    train_step(model["emb"], [1, 2])
    set_model_state_dict(other, get_model_state_dict(model))
    assert_same_bits(other["emb"], model["emb"].state_dict())
