"""Tables under torch's wrappers for several ranks train as in one process, or are refused."""

import io
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import recommender
import sparseloom as sl
from recommender import Recommender
from sharding_support import (
    PLACEMENTS,
    assert_same_tables,
    backward,
    batch_of,
    build,
    build_pair,
    features_of,
    gather,
    loss_of,
    train,
)

every_placement = pytest.mark.parametrize("placement", PLACEMENTS)


def own_batches(group):
    """Each rank's equal share of the same global batches."""
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    rows = recommender.examples()
    return [recommender.collate(rows[i : i + 12][rank::ranks]) for i in range(0, len(rows), 12)]


def fit(model, group, optimizer=None, after_backward=lambda model: None, after_step=lambda: None):
    optimizer = optimizer or recommender.optimizer_for(model)
    for batch in own_batches(group):
        optimizer.zero_grad()
        model(**batch).backward()
        after_backward(model)
        optimizer.step()
        after_step()


def assert_same_rows(model, expected):
    rows = expected.table[model.emb.local_ids("items")]
    torch.testing.assert_close(model.emb.local_shard("items"), rows)


CLIPS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
}


@every_placement
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("bucket_views", [False, True])
def test_clipping_and_averaging_under_ddp(group, placement, clip, bucket_views):
    model, single = Recommender(True, 0, group, placement=placement), Recommender(False)
    averages = [AveragedModel(each, use_buffers=True) for each in (model, single)]
    wrapped = DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=bucket_views
    )
    fit(wrapped, group, None, CLIPS[clip], lambda: averages[0].update_parameters(model))
    fit(single, None, None, CLIPS[clip], lambda: averages[1].update_parameters(single))
    assert_same_rows(model, single)
    assert_same_rows(averages[0].module, averages[1].module)
    batch = own_batches(group)[0]
    torch.testing.assert_close(averages[0](**batch), averages[1](**batch))


@every_placement
def test_clamping_every_kind_of_table(group, placement):
    emb, single = build_pair(placement, group, sl.optim.Adagrad(0.1))
    for module in (emb, single):
        for step in range(4):
            backward(module, step)
            nn.utils.clip_grad_value_(module.parameters(), 0.2)
            nn.utils.clip_grad_norm_(module.parameters(), 1)
            module.float().double().apply_gradients()
    assert_same_tables(emb, single, tolerance=1e-6)


@pytest.mark.parametrize("placement", ["whole", "rows"])
def test_no_broadcast_of_buffers_reaches_a_shard(group, placement):
    emb, single = build_pair(placement, group)
    for module in (emb, single):
        train(module, range(2))
    DistributedDataParallel(emb, process_group=group)
    dist._broadcast_coalesced(group, [each.detach() for each in emb.buffers()], 2**20)
    with suppress(RuntimeError):  # Torch 2.11 sends the empty tensor, and later ones ask it.
        dist.broadcast(emb.movies.weight, group=group, group_src=0)
    assert_same_tables(emb, single)


def test_ddp_broadcasts_a_whole_table_only_as_it_starts(group):
    model = Recommender(True, seed=group.rank(), frozen=True)
    wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    assert torch.equal(model.table, Recommender(False).table)
    model.table.fill_(group.rank())
    fit(wrapped, group)
    assert (model.table == group.rank()).all()


def test_prefetching_outside_ddp_needs_a_group_too(group):
    class Head(nn.Module):
        def __init__(self, emb):
            super().__init__()
            self.emb = emb

        def forward(self, activations):
            return loss_of(activations, group)

    def run(emb):
        wrapped = DistributedDataParallel(Head(emb), process_group=group)
        optimizer = torch.optim.SGD(wrapped.parameters())
        for _, activations in emb.prefetch(range(4), lambda step: batch_of(step, group)):
            wrapped(activations).backward()
            optimizer.step()

    emb, single = build_pair("rows", group)
    with pytest.raises(RuntimeError, match="each rank would train its own"):
        run(single)
    run(emb)
    train(single, range(4))
    assert_same_tables(emb, single)


@pytest.mark.parametrize("has_group", [False, True])
def test_averaging_gradients_by_hand(group, has_group):
    def average(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.data, group=group)
            parameter.grad /= group.size()

    model, single = Recommender(True, 0, group if has_group else None), Recommender(False)
    if has_group:
        fit(model, group, after_backward=average)
        fit(single, None)
        assert_same_rows(model, single)
    else:
        with pytest.raises(RuntimeError, match="each rank would train its own"):
            fit(model, group, after_backward=average)


def test_an_optimizer_that_shards_its_state(group):
    model, single = Recommender(True, 0, group, placement="rows"), Recommender(False)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adagrad, group, **recommender.ADAGRAD
    )
    fit(DistributedDataParallel(model, process_group=group), group, optimizer)
    fit(single, None)
    assert_same_rows(model, single)


def test_a_rank_without_gradients_takes_part_in_a_step(group):
    emb, single = build_pair("rows", group)
    optimizer = torch.optim.SGD(emb.parameters())
    found = emb(batch_of(1, None) if group.rank() == 0 else {})
    if found:
        loss_of(found, group).backward()
    optimizer.step()
    train(single, [1])
    assert_same_tables(emb, single)


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.parametrize("ignores", [False, True])
@pytest.mark.parametrize("starts_on", ["cpu", "meta"])
def test_fully_shard(group, has_group, ignores, starts_on):
    with torch.device(starts_on):
        model = Recommender(True, 0, group if has_group else None, placement="rows")
    mesh = DeviceMesh.from_group(group, "cpu")
    fully_shard(model, mesh=mesh, ignored_params={model.emb.variable} if ignores else None)
    single = Recommender(False)
    if starts_on == "meta":
        model.to_empty(device="cpu")
        for each in (model, single):
            nn.init.ones_(each.head.weight)
    batch = own_batches(group)[0]
    with torch.no_grad():
        torch.testing.assert_close(model(**batch), single(**batch))
    model.reshard()
    if has_group and ignores:
        fit(model, group)
        fit(single, None)
        assert_same_rows(model, single)
    else:
        with pytest.raises(RuntimeError, match=r"process_group=.*ignored_params="):
            fit(model, group)


def test_the_fsdp_wrapper_class_is_refused(group):
    model = Recommender(True, 0, group)
    wrapped = FullyShardedDataParallel(model, group, device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match="FSDP does not reach the tables"):
        fit(wrapped, group)


def test_ranks_with_different_rates_are_refused(group):
    emb = build(features_of("replicated"), sl.optim.SGD(lambda: 0.1 + group.rank()), group)
    with pytest.raises(RuntimeError, match=r"same learning rates.*rank 1 differs"):
        train(emb, [1])


@every_placement
def test_one_ranks_part_is_not_saved_as_the_whole(group, placement):
    state = Recommender(True, 0, group, placement=placement).state_dict()
    dynamic = Recommender(True, 0, group, placement=placement, dynamic=True, initializer=None)
    for save in (
        lambda: torch.save(state, io.BytesIO()),
        lambda: torch.save(dict(state), io.BytesIO()),
        lambda: torch.save({key: each.detach().cpu() for key, each in state.items()}, io.BytesIO()),
        lambda: torch.save(dynamic.state_dict(), io.BytesIO()),
        state["emb.items.weight"].untyped_storage,
    ):
        refusal = pytest.raises((TypeError, RuntimeError), match=r"one rank's rows.*checkpoint")
        with nullcontext() if placement == "replicated" else refusal:
            save()


def test_one_rank_may_evaluate_replicated_tables_alone(group):
    emb, single = build_pair("replicated", group)
    if group.rank() == 1:
        torch.testing.assert_close(emb.eval()(batch_of(0, None)), single(batch_of(0, None)))
        with pytest.raises(TypeError, match="must be a tensor"):
            emb({"plain": [1]})
    for module in (emb.train(), single):
        train(module, range(2))
    assert_same_tables(emb, single)


def test_two_steps_after_two_lookups(group):
    emb, single = build_pair("rows", group)
    for module in (emb, single):
        optimizer = torch.optim.SGD(module.parameters())
        own = module.process_group
        first, second = module(batch_of(1, own)), module(batch_of(2, None))
        loss_of(first, own).backward()
        optimizer.step()
        if own is None or own.rank() == 0:
            loss_of(second, own).backward()
        optimizer.step()
    assert_same_tables(emb, single)


def test_files_at_different_steps_are_refused(group, tmp_path):
    def make(**options):
        return Recommender(True, 0, group, placement="rows", path=tmp_path / "t", **options)

    make().emb.items.step.fill_(group.rank())
    with pytest.raises(RuntimeError, match=r"at different steps.*accept_interrupted"):
        make()
    assert make(accept_interrupted=True).emb.items.step == group.rank()


@every_placement
def test_a_checkpoint_of_the_wrapper(group, placement, tmp_path):
    model, other = (Recommender(True, seed, group, placement=placement) for seed in (0, 1))
    first, second = (DistributedDataParallel(m, process_group=group) for m in (model, other))
    fit(first, group)
    dcp.save(get_model_state_dict(first), checkpoint_id=tmp_path, process_group=group)
    state = get_model_state_dict(second)
    dcp.load(state, checkpoint_id=tmp_path, process_group=group)
    set_model_state_dict(second, state)
    for each in (first, second):
        fit(each, group)
    assert_same_tables(other.emb, model.emb, tolerance=0)


@every_placement
def test_a_module_on_the_meta_device_loads_its_own_rows(group, placement):
    single = build(features_of("auto"), sl.optim.Adagrad(0.1))
    train(single, range(2))
    with torch.device("meta"):
        emb = build(features_of(placement), sl.optim.Adagrad(0.1), group)
    emb.load_state_dict(single.state_dict())
    for module in (emb, single):
        train(module, range(2, 4))
    assert_same_tables(emb, single)


@every_placement
def test_reset_parameters_takes_the_seeds_of_rank_0(group, placement):
    emb, single = build_pair(placement, group)
    train(emb, range(2))
    for module, seed in (emb, 3 + group.rank()), (single, 3):
        torch.manual_seed(seed)
        module.reset_parameters()
    assert_same_tables(emb, single, tolerance=0)
    assert len(set(gather(emb.movies.seed.item(), group))) == 1
