"""Training loops must give with sl.Embedding what they give with nn.EmbeddingBag."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparseloom as sl
from embedding_support import (
    assert_equals,
    bags_of_one,
    one_table,
    random_bags,
    random_ids,
    train_step,
)


class Plain(nn.ModuleDict):
    def forward(self, features):
        bags = {k: x if isinstance(x, sl.Bags) else bags_of_one(x) for k, x in features.items()}
        return {key: self[key](each.ids, each.offsets) for key, each in bags.items()}


class Model(nn.Module):
    def __init__(self, emb, dense):
        super().__init__()
        self.emb, self.dense = emb, dense

    def forward(self, features, used="ab"):
        rows = self.emb(features)
        return sum(self.dense(rows[key]).square().mean() for key in used)


def make_pair(device, optimizer=torch.optim.Adagrad, **options):
    """(model, optimizer) with our tables, then the same with torch's."""
    plain = Plain({key: nn.EmbeddingBag(20, 4, include_last_offset=True) for key in "ab"}).to(
        device
    )
    dense = nn.Linear(4, 1).to(device)
    fused = sl.optim.SGD(0.1)
    if optimizer is torch.optim.Adagrad:
        fused = sl.optim.Adagrad(0.1)
        options |= {"initial_accumulator_value": 0.1, "eps": 0}
    ours = Model(sl.Embedding.from_modules(plain, fused), copy.deepcopy(dense))
    pairs = [(m, optimizer(m.parameters(), lr=0.1, **options)) for m in (ours, Model(plain, dense))]
    return pairs


def compare(loop, device, pairs=None):
    """Runs `loop(model, optimizer, batches)` on both models."""
    pairs = pairs or make_pair(device)
    batches = [
        {"a": random_bags(20, device=device), "b": random_ids(20, device=device)} for _ in range(4)
    ]
    (ours, _), (theirs, _) = pairs
    start = ours.emb.table("a").clone()
    for model, optimizer in pairs:
        loop(model, optimizer, batches)
    assert not torch.equal(ours.emb.table("a"), start)
    for key in "ab":
        assert_equals(ours.emb.table(key), theirs.emb[key].weight.detach())
    assert_equals(ours.dense.weight, theirs.dense.weight)


def each_step(backward):
    def loop(model, optimizer, batches):
        for batch in batches:
            optimizer.zero_grad()
            backward(model, batch, batches[0])
            optimizer.step()

    return loop


@each_step
def one_pass(model, batch, other):
    model(batch).backward()


@each_step
def several_forwards(model, batch, other):
    model(other)
    (model(batch) * model(other)).backward()


@each_step
def micro_batches(model, batch, other):
    for i in range(37):
        (model(batch if i % 3 else other) / 37).backward()


@each_step
def unused_feature(model, batch, other):
    model(batch, used="a").backward()


@each_step
def retain_graph(model, batch, other):
    loss = model(batch)
    loss.backward(retain_graph=True)
    (2 * loss).backward()


@each_step
def a_backward_for_each_feature(model, batch, other):
    for rows in model.emb(batch).values():
        rows.square().sum().backward()


@each_step
def zero_grad_between_passes(model, batch, other):
    model(other).backward()
    model.zero_grad(set_to_none=batch is other)
    model(batch).backward()


@each_step
def gradient_of_other_inputs(model, batch, other):
    torch.autograd.grad(model(other), model.dense.weight)
    model(batch).backward()


@each_step
def gradient_of_all_parameters(model, batch, other):
    loss = model(batch)
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward(inputs=list(model.parameters()))


@each_step
def clipping(model, batch, other):
    for inputs in (batch, other):
        model(inputs).backward()
        sl.clip_grad_norm_(model, 0.1)


@each_step
def clipping_by_torch(model, batch, other):
    for inputs in (batch, other):
        model(inputs).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@each_step
def clamping_by_torch(model, batch, other):
    for inputs in (batch, other):
        model(inputs).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)


@each_step
def converting_before_the_step(model, batch, other):
    model(batch).backward()
    model.double()
    model(other).backward()
    model.float()


def applying(first):
    def loop(model, optimizer, batches):
        apply = getattr(model.emb, "apply_gradients", lambda: None)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).backward()
            for call in (apply, optimizer.step) if first else (optimizer.step, apply):
                call()
            schedule.step()

    return loop


applying_before_the_step, applying_after_the_step = applying(True), applying(False)


def maximizing(model, optimizer, batches):
    optimizer.param_groups[0]["maximize"] = True
    one_pass(model, optimizer, batches)


def a_compiled_step_that_clips(model, optimizer, batches):
    @torch.compile(backend="eager")
    def step():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        step()


def a_compiled_step(model, optimizer, batches):
    step = torch.compile(optimizer.step, backend="eager")
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        step()


@each_step
def offloading(model, batch, other):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        model(batch).backward()


@each_step
def checkpointing(model, batch, other):
    anchor = torch.ones((), requires_grad=True)
    reentrant = checkpoint(lambda x: x * model(other), anchor, use_reentrant=True)
    (checkpoint(model, batch, use_reentrant=False) + reentrant + model(batch)).backward()


def closure(model, optimizer, batches):
    for batch in batches:
        optimizer.step(lambda batch=batch: optimizer.zero_grad() or model(batch).backward())


def scheduler(model, optimizer, batches):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for batch in batches:
        one_pass(model, optimizer, [batch])
        schedule.step()


def resuming_after_a_cut_in_the_rate(model, optimizer, batches):
    one_pass(model, optimizer, batches)
    optimizer.param_groups[0]["lr"] /= 4
    resumed = type(optimizer)(model.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    one_pass(model, resumed, batches)


LOOPS = (
    "one_pass several_forwards micro_batches unused_feature retain_graph "
    "a_backward_for_each_feature zero_grad_between_passes gradient_of_other_inputs clipping "
    "gradient_of_all_parameters offloading checkpointing closure scheduler "
    "resuming_after_a_cut_in_the_rate clipping_by_torch clamping_by_torch maximizing "
    "converting_before_the_step applying_before_the_step applying_after_the_step a_compiled_step "
    "a_compiled_step_that_clips"
)


@pytest.mark.parametrize("loop", LOOPS.split())
def test_loop(loop, device):
    compare(globals()[loop], device)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("overflows_in", ["tables", "dense"])
def test_grad_scaler_with_a_skipped_step(fused, clips, overflows_in, device):
    def loop(model, optimizer, batches):
        scaler = torch.amp.GradScaler(device.type, init_scale=1000)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            spoiled = model.dense.bias if overflows_in == "dense" else model.emb(batch)["a"]
            scaler.scale(model(batch)).backward()
            if step == 1:
                scaler.scale(spoiled.sum() * torch.inf).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 500

    compare(loop, device, make_pair(device, torch.optim.SGD, fused=fused))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_model(backend, device):
    def loop(model, optimizer, batches):
        is_ours = isinstance(model.emb, sl.Embedding)
        one_pass(torch.compile(model, backend=backend) if is_ours else model, optimizer, batches)

    compare(loop, device)


def test_two_modules_in_two_threads(device):
    all_pairs = [make_pair(device) for _ in range(2)]
    batches = [{key: random_bags(20, device=device) for key in "ab"} for _ in range(30)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: one_pass(*pair, batches), [*all_pairs[0], *all_pairs[1]]))
    for (ours, _), (theirs, _) in all_pairs:
        assert_equals(ours.emb.table("b"), theirs.emb["b"].weight.detach())


def test_one_norm_over_dense_gradients_and_merged_rows(device):
    emb, dense = one_table([[0]], sl.optim.SGD(1), device), nn.Linear(1, 1, False, device)
    upstream = torch.tensor([[1], [2]], device=device)
    ((emb({"x": torch.tensor([0, 0])})["x"] * upstream).sum() + 4 * dense.weight).backward()
    assert_equals(sl.clip_grad_norm_([emb, dense], 9, norm_type=torch.inf), 4)
    assert_equals(sl.clip_grad_norm_(nn.ModuleList([emb, dense]), 1), 5)
    emb.apply_gradients()
    assert_equals(emb.table("t"), [[-0.6]], atol=1e-6, rtol=0)
    assert_equals(dense.weight.grad, [[0.8]])


def test_a_penalty_on_all_parameters_is_harmless(device):
    emb = one_table([[0]], sl.optim.SGD(1), device)
    for _ in range(2):
        (emb({"x": torch.tensor(0)})["x"] + sum(p.exp() for p in emb.parameters())).backward()
        emb.apply_gradients()
        emb.variable.register_hook(lambda gradient: None)
    assert_equals(emb.table("t"), [[-2]])


@pytest.mark.parametrize("max_norm", [2, 0.25])
def test_an_optimizer_that_overwrites_gradients_is_harmless(max_norm, device):
    emb = one_table([[0]], sl.optim.SGD(1), device)
    optimizer = torch.optim.SGD(emb.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)
    emb({"x": torch.tensor(0)})["x"].backward()
    sl.clip_grad_norm_(emb, max_norm)
    optimizer.step()
    emb.apply_gradients()
    assert_equals(emb.table("t"), [[-min(max_norm, 1)]], atol=1e-6, rtol=0)


def test_from_modules_keeps_a_narrow_dtype(device):
    weights = torch.ones(3, 2, dtype=torch.bfloat16, device=device)
    module = nn.Embedding.from_pretrained(weights)
    ids = torch.tensor([1, 2], device=device)
    torch.testing.assert_close(
        sl.Embedding.from_modules({"x": module})({"x": ids})["x"], module(ids)
    )


def test_from_modules_refuses_a_padding_row_that_is_not_zero():
    module = nn.Embedding.from_pretrained(torch.ones(3, 2), padding_idx=0)
    with pytest.raises(ValueError, match='padding row of "x" is not zero'):
        sl.Embedding.from_modules({"x": module})


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_from_modules_pools_the_rows_of_a_matrix_of_ids(mode, device):
    bag = nn.EmbeddingBag(9, 3, mode=mode, padding_idx=2, device=device)
    ids = torch.randint(9, (20, 4), device=device)
    assert_equals(sl.Embedding.from_modules({"x": bag})({"x": ids})["x"], bag(ids))


def test_from_modules(device):
    words = nn.Embedding(9, 3, padding_idx=2, device=device)
    bag = nn.EmbeddingBag(9, 3, mode="sum", padding_idx=2, include_last_offset=True)
    bag.weight = words.weight
    fixed = nn.Embedding.from_pretrained(torch.randn(9, 3, device=device))
    emb = sl.Embedding.from_modules({"x": words, "bag": bag, "fixed": fixed})
    assert list(emb.tables) == ["x", "fixed"]
    bags = random_bags(9, device=device)
    rows = emb({"x": bags.ids, "bag": bags, "fixed": bags.ids})
    assert_equals(rows["x"], words(bags.ids))
    assert_equals(rows["bag"], bag(bags.ids, bags.offsets))
    assert not rows["fixed"].requires_grad
    train_step(emb, [0])
    assert not torch.equal(emb.table("x"), words.weight)
    with pytest.raises(ValueError, match='"x" uses mode="max"'):
        sl.Embedding.from_modules({"x": nn.EmbeddingBag(2, 2, mode="max")})
