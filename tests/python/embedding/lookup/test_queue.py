"""A batch is looked up only for the loop that gave it."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparseloom as sl
from embedding_support import assert_same_bits, random_bags


def numbered_rows(**options):
    table = sl.TableConfig(9, 1, initializer=torch.arange(9.0)[:, None])
    return sl.Embedding({"x": sl.FeatureConfig(table)}, **options)


def batch_of(id):
    return {"x": torch.tensor(id)}


@pytest.mark.parametrize("depth", [1, 3])
def test_a_full_queue_refuses_a_batch(depth):
    emb = numbered_rows(**{"queue_depth": depth} if depth > 1 else {})
    for _ in range(depth):
        emb.enqueue(batch_of(1))
    with pytest.raises(RuntimeError, match=f"the queue is full, with queue_depth={depth}"):
        emb.enqueue(batch_of(2))
    emb.clear_queue()
    emb.enqueue(batch_of(2))
    assert emb.dequeue()["x"] == 2


@pytest.mark.parametrize("depth", [0, -1, 1.5, None])
def test_a_bad_depth(depth):
    with pytest.raises((RuntimeError, TypeError), match="queue_depth must be"):
        numbered_rows(queue_depth=depth)


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 3, 7])
@pytest.mark.parametrize("dynamic", [False, True])
def test_prefetch_gives_the_same_bits(depth, count, dynamic, device):
    features = {"x": sl.FeatureConfig(sl.TableConfig(20, 3, dynamic=dynamic))}
    emb = sl.Embedding(features, sl.optim.Adam(0.1), queue_depth=depth).to(device)
    direct = copy.deepcopy(emb)
    loader = [({"x": random_bags(20)}, torch.randn(12, 3, device=device)) for _ in range(count)]
    for module, pairs in (
        (emb, emb.prefetch(loader, features=lambda batch: batch[0])),
        (direct, ((batch, direct(batch[0])) for batch in loader)),
    ):
        for (_, target), activations in pairs:
            (activations["x"] - target).square().sum().backward()
            module.apply_gradients()
    assert emb.table_0.step == count
    assert_same_bits(emb, direct.state_dict())


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetch_reads_as_far_ahead_as_the_queue_is_deep(depth):
    loader = iter(range(9))
    next(numbered_rows(queue_depth=depth).prefetch(loader, batch_of))
    assert next(loader) == 1 + depth


def test_loops_may_be_left_nested_and_resumed():
    emb = numbered_rows()
    outer = emb.prefetch(range(9), batch_of)
    for id, activations in outer:
        for inner, rows in emb.prefetch([8, 7, 6], batch_of):
            assert rows["x"] == inner
            break
        assert activations["x"] == id
        if id == 2:
            break
    with pytest.raises(RuntimeError, match="the queue is empty"):
        emb.dequeue()
    assert [rows["x"].item() for _, rows in outer] == [3, 4, 5, 6, 7, 8]


def test_converting_in_the_middle_of_a_loop_is_refused():
    emb = numbered_rows()
    with pytest.raises(RuntimeError, match="after this batch was prefetched"):
        for _ in emb.prefetch(range(3), batch_of):
            emb.double()


def test_dequeue_is_refused_in_a_checkpointed_function():
    emb = numbered_rows(queue_depth=2)
    for id in (1, 2):
        emb.enqueue(batch_of(id))
    loss = checkpoint(lambda: emb.dequeue()["x"].square(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        loss.backward()
