"""Where the planner puts tables, and what then travels."""

import contextlib
import io

import pytest
import torch

import sparseloom as sl
from sharding_support import build, gather


def test_the_planner_follows_sizes_and_lookups(group):
    def feature(name, rows, dim, ids_per_batch=1000, **settings):
        table = sl.TableConfig(
            rows, dim, name=name, initializer=sl.Initializer("constant"), **settings
        )
        return name, sl.FeatureConfig(table, ids_per_batch=ids_per_batch)

    features = dict([
        feature("small", 100, 16),
        feature("large", 500_000, 16),
        feature("busy", 10_000, 16, ids_per_batch=50_000),
        feature("users", 0, 16, dynamic=True),
        feature("pinned", 100, 16, placement=1),
        *(feature(f"medium{i}", 20_000, 16, ids_per_batch=100) for i in range(6)),
    ])  # fmt: skip
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        emb = sl.Embedding(features, process_group=group)
    assert printed.getvalue() == (emb.plan + "\n" if group.rank() == 0 else "")

    lines = {line.split()[0]: line for line in emb.plan.splitlines()}
    assert lines["small"].endswith("replicated")
    assert lines["large"].split() == ["large", "500000", "16", "32.0", "MB", "split", "by", "rows"]
    assert lines["busy"].endswith("split by rows")
    assert lines["users"].endswith("split by hash")
    assert lines["pinned"].endswith("whole on rank 1")

    held = {name: len(emb.local_shard(name)) for name in emb.tables}
    assert held["small"] == 100
    assert abs(held["large"] - 500_000 / group.size()) < 1
    assert held["pinned"] == (100 if group.rank() == 1 else 0)
    mediums = [held[f"medium{i}"] for i in range(6)]
    assert sorted(mediums)[::-1] == [20_000] * (6 // group.size()) + [0] * (6 - 6 // group.size())


def test_local_shard_is_the_table(group):
    table = sl.TableConfig(10, 1, name="t", placement="rows")
    emb = build({"x": sl.FeatureConfig(table)}, None, group)
    emb.local_shard("t").copy_(emb.local_ids("t")[:, None] * 2)
    assert emb({"x": torch.arange(10)})["x"].flatten().tolist() == list(range(0, 20, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("clips", [False, True])
def test_each_distinct_id_travels_once(group, dtype, clips):
    ranks, dim = group.size(), 8
    table = sl.TableConfig(100 * ranks, dim, dtype=dtype, placement="rows")
    emb = build({"a": sl.FeatureConfig(table), "b": sl.FeatureConfig(table)}, None, group)
    ids = torch.arange(0, 100 * ranks, 5)
    emb.enqueue({"a": ids.repeat(7), "b": ids.flip(0)})
    remote = 20 * (ranks - 1)
    assert emb.bytes_sent[:3] == (remote * 8, 0, 0)
    sum(found.sum() for found in emb.dequeue().values()).backward()
    if clips:
        sl.clip_grad_norm_(emb, 1.0)
    emb.apply_gradients()
    assert emb.bytes_sent[:3] == (remote * 8, remote * dim * dtype.itemsize, remote * (8 + dim * 4))


def test_a_replica_sends_only_gradients(group):
    emb = build({"x": sl.FeatureConfig(sl.TableConfig(50, 8, placement="replicated"))}, None, group)
    before = emb.bytes_sent.control
    emb({"x": torch.arange(20).repeat(3)})["x"].sum().backward()
    emb.apply_gradients()
    others = group.size() - 1
    assert emb.bytes_sent == (0, 0, 20 * others * (8 + 8 * 4), before + 2 * others * 8 * (1 + 5))


@pytest.mark.parametrize("tables", [1, 9])
def test_the_collectives_do_not_multiply_with_the_tables(group, tables):
    configs = [sl.TableConfig(50, 1 + i, placement=("rows", "whole")[i % 2]) for i in range(tables)]
    emb = build({str(i): sl.FeatureConfig(each) for i, each in enumerate(configs)}, None, group)
    before = group._get_sequence_number_for_group()
    found = emb({name: torch.arange(50) for name in emb.features})
    sum(each.sum() for each in found.values()).backward()
    emb.apply_gradients()
    # Ids, activations and gradients, and the counts of the first and the last.
    assert gather(group._get_sequence_number_for_group() - before, group) == [5] * group.size()
