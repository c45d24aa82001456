"""What goes wrong on one rank is raised on all, and leaves the module usable."""

import pickle

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import sparseloom as sl
from sharding_support import (
    PLACEMENTS,
    assert_same_tables,
    backward,
    batch_of,
    build,
    build_pair,
    features_of,
    loss_of,
    train,
)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("call", ["forward", "enqueue"])
def test_a_bad_batch_on_one_rank(group, placement, call):
    emb, single = build_pair(placement, group)
    mistakes = [
        ({"plain": torch.tensor([3, 41])}, r'"plain": ids must be in the range \[0, 41\).* has 41'),
        ({"bags": sl.Bags(torch.tensor([1]), torch.tensor([0, 2]))}, "offsets must end at"),
        ({"movie": torch.tensor([1])}, 'no feature "movie"'),
        ({"plain": [1, 2]}, "must be a tensor or Bags"),
    ]
    for bad, message in mistakes:
        is_guilty = group.rank() == 1
        expected = message if is_guilty else f"rank 1 refused its batch.*{message}"
        with pytest.raises((RuntimeError, TypeError), match=expected):
            getattr(emb, call)(bad if is_guilty else batch_of(0, group))
    with pytest.raises(RuntimeError, match="the queue is empty"):
        emb.dequeue()
    for module in (emb, single):
        train(module, range(2))
    assert_same_tables(emb, single)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("clips", [False, True])
def test_a_nan_gradient_on_one_rank(group, placement, clips):
    emb, single = build_pair(placement, group, sl.optim.Adagrad(0.1))
    loss = loss_of(emb(batch_of(3, group)), group)
    (loss * (torch.nan if group.rank() == 1 else 1)).backward()
    if clips:
        assert sl.clip_grad_norm_(emb, 1.0).isinf()
    with pytest.raises(RuntimeError, match="the gradient on rank 1 is not finite"):
        emb.apply_gradients()
    assert_same_tables(emb, single, tolerance=0)
    for module in (emb, single):
        train(module, range(2))
    assert_same_tables(emb, single)


def test_ranks_that_are_out_of_step(group):
    emb = build(features_of("rows"), None, group)
    backward(emb, 1)
    with pytest.raises(RuntimeError, match=r"is at a lookup.*same calls in the same order"):
        emb({}) if group.rank() == 0 else emb.apply_gradients()


def test_ranks_that_are_configured_differently(group):
    is_odd = group.rank() == 1
    table = sl.TableConfig(10, 2)
    for features, optimizer in [
        ({"x": sl.FeatureConfig(sl.TableConfig(10**7 + is_odd, 2))}, None),
        ({"x": sl.FeatureConfig(table)}, sl.optim.SGD(0.1 + is_odd)),
        (features_of("rows") if is_odd else {"x": sl.FeatureConfig(table)}, None),
    ]:
        with pytest.raises(RuntimeError, match="rank 1 differs from rank 0"):
            build(features, optimizer, group)


def test_bad_settings(group):
    for table, feature, message in [
        ({"placement": "columns"}, {}, "placement must be one of auto, replicated, whole, rows"),
        ({"placement": group.size()}, {}, "its rank must be in the range"),
        ({"placement": 0.5}, {}, "placement must be a 64-bit integer"),
        ({"initializer": torch.nn.init.normal_}, {}, "must be an Initializer or a tensor"),
        ({}, {"ids_per_batch": float("nan")}, "ids_per_batch must be in the range"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            build({"x": sl.FeatureConfig(sl.TableConfig(10, 2, **table), **feature)}, None, group)
    with pytest.raises(TypeError, match="process_group must be a"):
        sl.Embedding({}, process_group=torch.distributed.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.parametrize("placement", ["whole", "rows"])
def test_a_sharded_table_is_not_handed_out_whole(group, placement):
    emb = build(features_of(placement), None, group)
    for method, name in (emb.table, "movies"), (emb.export_int8, "words"), (emb.table_ids, "users"):
        with pytest.raises(RuntimeError, match=f'"{name}" is sharded.*local_shard'):
            method(name)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(emb)
    assert "on this rank" in repr(emb)


def test_no_group_inside_distributed_data_parallel(group):
    emb = build(features_of("auto"))
    wrapped = DistributedDataParallel(emb, process_group=group)
    for call in (wrapped.forward, wrapped):
        with pytest.raises(RuntimeError, match="each rank would train its own"):
            call(batch_of(1, group))
    with torch.no_grad():
        assert wrapped(batch_of(1, group))
