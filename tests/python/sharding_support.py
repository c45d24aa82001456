"""One model and its global batches, for a process group and for the one process it must equal."""

from dataclasses import replace

import torch
import torch.distributed as dist

import sparseloom as sl
from embedding_support import random_bags

PLACEMENTS = ["replicated", "whole", "rows"]
BATCH = 12


def features_of(placement, dtype=torch.float64):
    """Every kind of table and of feature."""

    def table(name, rows, dim, **settings):
        return sl.TableConfig(rows, dim, name=name, dtype=dtype, placement=placement, **settings)

    movies = table("movies", 41, 5, padding_id=30)
    pretrained = torch.arange(14.0).view(7, 2).sin()
    return {
        "plain": sl.FeatureConfig(movies),
        "bags": sl.FeatureConfig(movies),
        "sequence": sl.FeatureConfig(movies, max_sequence_length=3),
        "unpooled": sl.FeatureConfig(movies, pooled=False),
        "weighted": sl.FeatureConfig(table("words", 23, 19, combiner="sqrtn")),
        "hashed": sl.FeatureConfig(table("buckets", 17, 3, hashed=True, padding_id=0)),
        "dynamic": sl.FeatureConfig(
            table("users", 0, 4, dynamic=True, admit_after=2, padding_id=0)
        ),
        "tiny": sl.FeatureConfig(table("flags", 2, 1, combiner="sum")),
        "frozen": sl.FeatureConfig(table("fixed", 7, 2, initializer=pretrained, frozen=True)),
    }


def build(features, optimizer=None, group=None, seed=0):
    """Only rank 0's seed may matter."""
    torch.manual_seed(seed + (group.rank() if group else 0))
    emb = sl.Embedding(features, optimizer, queue_depth=2, process_group=group, print_plan=False)
    return emb.to(torch.get_default_device())


def build_pair(placement, group, optimizer=None, **settings):
    features = features_of(placement, **settings)
    return build(features, optimizer, group), build(features, optimizer)


def global_batch(step):
    def far_apart(bags):
        return replace(bags, ids=bags.ids * -0x1234_5678_9ABC_DEF)

    torch.manual_seed(1000 + step)
    return {
        "plain": torch.randint(41, (BATCH, 2)),
        **{name: random_bags(41, BATCH) for name in ("bags", "sequence", "unpooled")},
        "weighted": random_bags(23, BATCH, weighted=True),
        "hashed": far_apart(random_bags(100, BATCH)),
        "dynamic": far_apart(random_bags(60, BATCH)),
        "tiny": random_bags(2, BATCH),
        "frozen": torch.randint(7, (BATCH,)),
    }


def examples_of(step, group):
    """Uneven shares, of which one is empty at every other step."""
    if group is None:
        return 0, BATCH
    cuts = {1: [], 2: [0, 5, BATCH, 8], 3: [0, 2, 7, 7, 3, BATCH, 4, 8]}[group.size()]
    inner = group.size() - 1
    bounds = [0, *cuts[step % 4 * inner :][:inner], BATCH]
    return bounds[group.rank()], bounds[group.rank() + 1]


def batch_of(step, group):
    first, end = examples_of(step, group)

    def cut(value):
        if isinstance(value, torch.Tensor):
            return value[first:end]
        ids = slice(value.offsets[first], value.offsets[end])
        weights = None if value.weights is None else value.weights[ids]
        return sl.Bags(value.ids[ids], value.offsets[first : end + 1] - ids.start, weights)

    return {name: cut(value) for name, value in global_batch(step).items()}


def loss_of(activations, group):
    """The mean of these over the ranks is the loss of the global batch."""
    total = sum((x + torch.arange(1, x.shape[-1] + 1)).sin().sum() for x in activations.values())
    return total * (group.size() if group else 1) / BATCH


def backward(emb, step):
    loss = loss_of(emb(batch_of(step, emb.process_group)), emb.process_group)
    loss.backward()
    return loss.detach()


def train(emb, steps):
    for step in steps:
        backward(emb, step)
        emb.apply_gradients()


def gather(value, group):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def rows_by_id(emb, name):
    """The whole table, put together from its shards and sorted by id."""
    parts = [(emb.local_ids(name), emb.local_shard(name).clone())]
    if emb.is_sharded(name):
        parts = gather(parts[0], emb.process_group)
    ids, rows = map(torch.cat, zip(*parts, strict=True))
    return ids.sort().values, rows[ids.argsort()]


def assert_same_tables(emb, expected, tolerance=1e-10):
    for name in emb.tables:
        torch.testing.assert_close(
            rows_by_id(emb, name),
            rows_by_id(expected, name),
            rtol=tolerance,
            atol=tolerance,
            msg=f"{name}: {{}}".format,
        )
        assert emb._engine.step_count(name) == expected._engine.step_count(name)
        if emb.process_group and not emb.is_sharded(name):
            assert all(map(emb.table(name).equal, gather(emb.table(name), emb.process_group)))
