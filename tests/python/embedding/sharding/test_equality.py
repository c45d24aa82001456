"""Several ranks give what one process gives on the same global batches."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import sparseloom as sl
from embedding_support import OPTIMIZERS
from sharding_support import (
    BATCH,
    PLACEMENTS,
    assert_same_tables,
    backward,
    batch_of,
    build,
    build_pair,
    examples_of,
    features_of,
    gather,
    global_batch,
    loss_of,
    train,
)

pytestmark = pytest.mark.usefixtures("device")

ADAGRAD = sl.optim.Adagrad(0.1)
every_placement = pytest.mark.parametrize("placement", PLACEMENTS)


@every_placement
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer.name)
def test_tables_and_losses(group, placement, optimizer):
    emb, single = build_pair(placement, group, optimizer)
    assert_same_tables(emb, single, tolerance=0)
    for step in range(4):
        losses = gather(backward(emb, step), group)
        torch.testing.assert_close(sum(losses) / group.size(), backward(single, step))
        emb.apply_gradients()
        single.apply_gradients()
    assert_same_tables(emb, single)
    assert len(single.table("users")) > 10


@every_placement
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_activations_have_the_same_bits(group, placement, dtype):
    emb, single = build_pair(placement, group, dtype=dtype)
    for step in range(2):
        batch = batch_of(step, group)
        torch.testing.assert_close(emb(batch), single(batch), rtol=0, atol=0)
        with torch.inference_mode():
            torch.testing.assert_close(emb(batch), single(batch), rtol=0, atol=0)


@every_placement
def test_the_padding_of_a_sequence_is_not_the_id_minus_one(group, placement):
    table = sl.TableConfig(0, 2, name="t", dynamic=True, placement=placement)
    features = {"x": sl.FeatureConfig(table, max_sequence_length=3)}
    bags = sl.Bags.from_lists([[-1], [5, -2]])
    emb, single = build(features, None, group), build(features)
    for module in (emb, single):
        module({"x": bags})["x"].sum().backward()
        module.apply_gradients()
    torch.testing.assert_close(emb({"x": bags}), single({"x": bags}))
    assert_same_tables(emb, single, tolerance=1e-6)


def test_stochastic_rounding_does_not_depend_on_the_ranks(group):
    table = sl.TableConfig(60, 8, name="t", dtype=torch.bfloat16, placement="rows")
    emb, single = (build({"x": sl.FeatureConfig(table)}, None, each) for each in (group, None))
    before = single.table("t").clone()
    for module in (emb, single):
        (module({"x": torch.arange(60)})["x"] * 3 / 64).sum().backward()  # Exact, also in thirds.
        module.apply_gradients()
    assert 0.1 < (single.table("t") != before).float().mean() < 0.9
    assert_same_tables(emb, single, tolerance=0)


@pytest.mark.parametrize("group", [1, 3], indirect=True)
def test_placements_and_dtypes_mix(group):
    features = features_of("auto")
    for name, placement in ("plain", "rows"), ("weighted", group.size() - 1), ("tiny", "rows"):
        features[name].table.placement = placement
    features["weighted"].table.dtype = torch.float32
    emb, single = build(features, ADAGRAD, group), build(features, ADAGRAD)
    for module in (emb, single):
        train(module, range(2))
        module.double().set_frozen("fixed", False)
        train(module, range(2, 4))
    assert_same_tables(emb, single, tolerance=1e-5)


@every_placement
def test_enqueued_batches_read_the_latest_rows(group, placement):
    emb, single = build_pair(placement, group, ADAGRAD)
    emb.enqueue(batch_of(0, group))
    emb.enqueue(batch_of(1, group))
    for step in range(4):
        activations = emb.dequeue()
        emb.enqueue(batch_of(step + 2, group))
        loss_of(activations, group).backward()
        with torch.no_grad():
            emb(batch_of(9, group))
        emb.apply_gradients()
    train(single, range(4))
    assert_same_tables(emb, single)


@every_placement
def test_an_enqueued_batch_reaches_every_row_of_a_larger_table(group, placement):
    zeros = sl.Initializer("constant")
    table = sl.TableConfig(5000, 1, name="t", initializer=zeros, placement=placement)
    emb = build({"x": sl.FeatureConfig(table)}, sl.optim.SGD(1), group)
    emb.enqueue({"x": torch.arange(5000).repeat(2)})
    emb.dequeue()["x"].sum().backward()
    emb.apply_gradients()
    assert emb.local_shard("t").allclose(torch.tensor(-2.0))


@every_placement
@pytest.mark.parametrize("norm_type", [2.0, float("inf")])
def test_clipping_and_accumulation(group, placement, norm_type):
    emb, single = build_pair(placement, group, ADAGRAD)
    norms = []
    for module in (emb, single):
        found = []
        backward(module, 0)
        found.append(sl.clip_grad_norm_(module, 0.5, norm_type))
        module.zero_grad()
        for step in range(18):  # Enough for the waiting gradients to be merged.
            backward(module, step)
            if step in (1, 17):
                found.append(sl.clip_grad_norm_(module, 0.5, norm_type))
        found.append(sl.clip_grad_norm_(module, 100, norm_type))
        module.apply_gradients()
        norms.append(found)
    assert min(norms[1][:3]) > 0.5
    torch.testing.assert_close(*norms)
    assert_same_tables(emb, single)


@every_placement
def test_ranks_may_use_different_features_or_none(group, placement):
    emb, single = build_pair(placement, group, sl.optim.Adam(0.1, lazy_adam=False))
    names = [[], ["bags", "dynamic"], ["weighted"]][: group.size()]
    for step in range(3):
        batch = global_batch(step)
        if found := emb({name: batch[name] for name in names[group.rank()]}):
            loss_of(found, group).backward()
        loss_of(single({name: batch[name] for own in names for name in own}), None).backward()
        for module in (emb, single):
            sl.clip_grad_norm_(module, 0.5)
            module.apply_gradients()
            module.apply_gradients()  # With nothing on any rank, this is no step.
    assert_same_tables(emb, single)


@every_placement
@pytest.mark.parametrize("name", ["plain", "sequence", "unpooled"])
@pytest.mark.parametrize("enqueues", [False, True])
def test_the_only_feature_of_a_table(group, placement, name, enqueues):
    emb, single = build_pair(placement, group, ADAGRAD)
    for module in (emb, single):
        for step in range(6):
            batch = {name: batch_of(step, module.process_group)[name]}
            if enqueues:
                module.enqueue(batch)
            loss_of(
                module.dequeue() if enqueues else module(batch), module.process_group
            ).backward()
            if step % 3 != 1:  # Some steps have two passes.
                sl.clip_grad_norm_(module, 0.5)
                module.apply_gradients()
    assert_same_tables(emb, single)


@every_placement
@pytest.mark.parametrize("name", ["plain", "bags"])
def test_backward_may_run_in_inference_mode(group, placement, name):
    emb, single = build_pair(placement, group, ADAGRAD)
    _, expected = build_pair(placement, group, ADAGRAD)
    for module in (emb, single, expected):
        batch = {name: batch_of(0, module.process_group)[name]}
        loss = loss_of(module(batch), module.process_group)
        with torch.inference_mode(module is not expected):
            loss.backward()
        assert sl.clip_grad_norm_(module, 0.01) > 0.01
        module.apply_gradients()
    assert_same_tables(emb, expected)
    assert_same_tables(single, expected)


@every_placement
def test_a_batch_of_padding_changes_no_row(group, placement):
    emb, untrained = build_pair(placement, group, ADAGRAD)
    found = emb({"plain": torch.full((4,), 30)})["plain"]
    found.sum().backward()
    emb.apply_gradients()
    assert not found.any()
    assert emb.local_shard("movies").equal(untrained.table("movies")[emb.local_ids("movies")])


@every_placement
def test_weights_get_their_gradients(group, placement):
    gradients = []
    for module in build_pair(placement, group):
        bags = batch_of(1, group)["weighted"]
        weights = bags.weights.clone().requires_grad_()
        loss_of(module({"weighted": replace(bags, weights=weights)}), group).backward()
        gradients.append(weights.grad)
    torch.testing.assert_close(*gradients)


class Model(nn.Module):
    def __init__(self, placement, group, dtype=torch.float64):
        super().__init__()
        self.emb = build(features_of(placement, dtype), ADAGRAD, group)
        torch.manual_seed(0)
        self.head = nn.Linear(28, 1, dtype=dtype)

    def forward(self, step):
        group = self.emb.process_group
        found = self.emb(batch_of(step, group))
        scores = self.head(torch.cat([found[n] for n in ("bags", "weighted", "dynamic")], 1))
        targets = torch.arange(*examples_of(step, group))[:, None]
        return (scores - targets).square().sum() * (group.size() if group else 1) / BATCH


@every_placement
@pytest.mark.parametrize("bucket_views", [False, True])
def test_inside_distributed_data_parallel(group, placement, bucket_views):
    model, single = Model(placement, group), Model(placement, None)
    wrapped = DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=bucket_views
    )
    for call, module in (wrapped, model), (single, single):
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        module.emb.attach(optimizer)
        for step in range(0, 6, 2):
            optimizer.zero_grad()
            with getattr(call, "no_sync", nullcontext)():
                call(step).backward()
            call(step + 1).backward()
            assert sl.clip_grad_norm_(call, 1.0) > 1
            optimizer.step()
    torch.testing.assert_close(model.head.state_dict(), single.head.state_dict())
    assert_same_tables(model.emb, single.emb)


def test_compressed_dense_gradients_leave_the_tables_alone(group):
    model, single = Model("rows", group, torch.float32), Model("rows", None, torch.float32)
    wrapped = DistributedDataParallel(model, process_group=group)
    wrapped.register_comm_hook(group, fp16_compress_hook)
    for call, module in (wrapped, model), (single, single):
        call(1).backward()
        module.emb.apply_gradients()
    assert_same_tables(model.emb, single.emb, tolerance=1e-5)


@every_placement
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_on_every_rank(group, placement, fused):
    model, single = (Model(placement, each, torch.float32) for each in (group, None))
    wrapped = DistributedDataParallel(model, process_group=group)
    for call, module in (wrapped, model), (single, single):
        optimizer = torch.optim.Adam(module.parameters(), 0.01, fused=fused)
        module.emb.attach(optimizer)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=1024)

        def overflow(_module, _inputs, found):
            found["bags"].register_hook(lambda gradient: gradient * torch.inf)

        for step in range(4):
            overflows = step == 1 and (module is single or group.rank() == 0)
            optimizer.zero_grad()
            with module.emb.register_forward_hook(overflow) if overflows else nullcontext():
                scaler.scale(call(step)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        assert module.emb._engine.step_count("movies") == 3
    assert_same_tables(model.emb, single.emb, tolerance=1e-4)


def test_replicas_stay_equal_when_ranks_clip_differently(group):
    emb = build(features_of("replicated"), ADAGRAD, group)
    backward(emb, 1)
    sl.clip_grad_norm_(emb, 0.1 * group.rank())
    emb.apply_gradients()
    assert emb._engine.step_count("movies") == 1
    assert all(map(emb.table("movies").equal, gather(emb.table("movies"), group)))


def test_pretrained_replicas_start_from_rank_0(group):
    bag = nn.EmbeddingBag(5, 2, _weight=torch.full((5, 2), 1.0 + group.rank()))
    assert (sl.Embedding.from_modules({"x": bag}, process_group=group).table("x") == 1).all()


def test_a_capacity_is_shared_out(group):
    table = sl.TableConfig(0, 2, name="t", dynamic=True, capacity=301)
    emb = build({"x": sl.FeatureConfig(table)}, None, group)
    for step in range(3):
        emb({"x": torch.arange(1000) + 1000 * step})["x"].sum().backward()
        emb.apply_gradients()
    held = gather(emb.local_ids("t"), group)
    assert len(torch.cat(held).unique()) == 301
    assert all(ids.min() >= 2000 and abs(len(ids) - 301 / group.size()) < 3 for ids in held)
