"""State saved by some ranks under one plan continues on others under another."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import sparseloom as sl
from sharding_support import (
    PLACEMENTS,
    assert_same_tables,
    build,
    build_pair,
    features_of,
    gather,
    train,
)
from sparseloom import _sharded_state

ADAM = sl.optim.Adam(0.1)
ROWWISE = sl.optim.RowwiseAdagrad(0.1)


def features_with_slots(placement):
    features = features_of(placement)
    features["weighted"].table.optimizer = ROWWISE
    return features


def assert_continues(emb):
    single = build(features_with_slots("auto"), ADAM)
    train(single, range(4))
    train(emb, range(2, 4))
    assert_same_tables(emb, single)


def save(group, placement, folder):
    emb = build(features_with_slots(placement), ADAM, group)
    train(emb, range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sharded_state, "_CHUNK_ELEMENTS", 40)
        state = get_model_state_dict(torch.nn.ModuleDict({"emb": emb}))
    dcp.save({"model": state}, checkpoint_id=folder, process_group=group)


def resume(group, placement, folder):
    model = torch.nn.ModuleDict({"emb": build(features_with_slots(placement), ADAM, group, seed=7)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sharded_state, "_CHUNK_ELEMENTS", 30)
        state = {"model": get_model_state_dict(model)}
    dcp.load(state, checkpoint_id=folder, process_group=group)
    set_model_state_dict(model, state["model"])
    assert_continues(model["emb"])


@pytest.mark.parametrize(("ranks", "placement"), [(3, "rows"), (2, "whole"), (2, "replicated")])
def test_resuming_on_other_ranks(pool, tmp_path, ranks, placement):
    pool.run(save, ranks, placement=placement, folder=tmp_path)
    others = [each for each in PLACEMENTS if each != placement]
    for count, other in (5 - ranks, "rows"), (2, others[0]), (3, others[1]), (1, "auto"):
        pool.run(resume, count, placement=other, folder=tmp_path)

    dcp_to_torch_save(tmp_path, tmp_path / "all.pt")
    model = torch.nn.ModuleDict({"emb": build(features_with_slots("auto"), ADAM, seed=7)})
    model.load_state_dict(torch.load(tmp_path / "all.pt")["model"])
    assert_continues(model["emb"])


def save_fixed_tables(group, folder):
    features = {n: f for n, f in features_of("rows").items() if not f.table.dynamic}
    dcp.save({"emb": build(features, ADAM, group)}, checkpoint_id=folder, process_group=group)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_without_a_group_loads_fixed_tables(pool, tmp_path):
    pool.run(save_fixed_tables, 3, folder=tmp_path)
    features = {n: f for n, f in features_of("auto").items() if not f.table.dynamic}
    emb = build(features, ADAM, seed=7)
    dcp.load({"emb": emb}, checkpoint_id=tmp_path)
    assert_same_tables(emb, build(features, ADAM), tolerance=0)


@pytest.mark.parametrize("group", [2], indirect=True)
def test_saving_in_the_background(group, tmp_path):
    emb = build(features_with_slots("rows"), ADAM, group)
    train(emb, range(2))
    state = {"model": torch.nn.ModuleDict({"emb": emb}).state_dict()}
    writer = dcp.FileSystemWriter(tmp_path)
    saved = dcp.async_save(state, storage_writer=writer, process_group=group)
    emb.local_shard("movies").zero_()
    saved.result()
    resume(group, "rows", tmp_path)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_loading_the_state_of_one_process(group, placement):
    single = build(features_with_slots("auto"), ADAM)
    train(single, range(2))
    emb = build(features_with_slots(placement), ADAM, group, seed=7)
    emb.load_state_dict(single.state_dict())
    emb.load_state_dict(emb.state_dict())
    assert_continues(emb)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_loading_only_some_weights(group, placement):
    emb, single = build_pair(placement, group, ADAM)
    for module in (emb, single):
        train(module, range(2))
        module.load_state_dict({"movies.weight": torch.ones(41, 5)}, strict=False)
        train(module, range(2, 4))
    assert_same_tables(emb, single)


def test_buckets_without_slots_start_them_afresh(group):
    def make(optimizer):
        table = sl.TableConfig(4, 3, name="t", dynamic=True)
        return sl.Embedding({"x": sl.FeatureConfig(table)}, optimizer, process_group=group)

    source, emb = make(sl.optim.SGD(1.0)), make(sl.optim.Adagrad(initial_accumulator_value=2))
    source({"x": torch.arange(50)})["x"].sum().backward()
    source.apply_gradients()
    assert emb.load_state_dict(source.state_dict(), strict=False).missing_keys == ["t.accumulator"]
    buckets = [dict(pairs) for key, pairs in emb.state_dict().items() if ".bucket_" in key]
    accumulators = torch.cat([bucket["accumulator"] for bucket in buckets])
    assert torch.equal(accumulators, torch.full_like(source.local_shard("t"), 2))


def test_a_state_that_does_not_fit_changes_nothing(group):
    emb, single = build_pair("rows", group)
    other, whole = build_pair("rows", group)
    for module in (other, whole):
        train(module, range(2))
    own = other.state_dict()
    one_bucket = next(key for key in own if ".bucket_" in key)
    for state, message in [
        ({key: own[key] for key in own if key != one_bucket}, r'lacks bucket \d+ of table "users"'),
        ({**whole.state_dict(), "words.weight": torch.ones(24, 19)}, r"shape \[23, 19\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            emb.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r'lacks row \d+ of table "movies"'):
        single.load_state_dict(own)
    assert_same_tables(emb, single, tolerance=0)


def test_a_share_of_a_capacity_keeps_the_newest_rows(group):
    features = {"x": sl.FeatureConfig(sl.TableConfig(0, 2, name="t", dynamic=True, capacity=400))}
    emb, single = build(features, None, group), build(features)
    for first in (0, 200):
        single({"x": torch.arange(first, first + 200)})["x"].sum().backward()
        single.apply_gradients()
    emb.load_state_dict(single.state_dict())
    ids = torch.cat(gather(emb.local_ids("t"), group))
    assert 350 < len(ids) < 400
    assert (ids >= 200).sum() == 200
    torch.testing.assert_close(emb({"x": ids})["x"], single({"x": ids})["x"])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_rank_maps_a_file_of_its_own(group, placement, tmp_path):
    features = features_with_slots(placement)
    features["plain"].table.path = tmp_path / "movies"
    first = build(features, ADAM, group)
    train(first, range(2))
    dist.barrier(group)
    assert len(list(tmp_path.iterdir())) == group.size()

    second = build(features, ADAM, group, seed=7)
    state = {key: value for key, value in first.state_dict().items() if "movies" not in key}
    del first
    second.load_state_dict(state, strict=False)
    assert_continues(second)

    with pytest.raises(ValueError, match=r"movies\.rank0 holds this table with a process group"):
        build(features, ADAM)
    features["plain"].table.placement = "whole" if placement == "rows" else "rows"
    with pytest.raises(ValueError, match="on these ranks"):
        build(features, ADAM, group)
