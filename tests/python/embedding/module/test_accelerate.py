"""Accelerate ends with the table that it ends with for nn.Embedding."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import recommender
from recommender import Recommender, assert_same_model

accelerate = pytest.importorskip("accelerate")

EPOCHS, ACCUMULATION = 3, 2


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(model, folder, first_epoch=0, attaches=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader, optimizer = recommender.loader(), recommender.optimizer_for(model)
    schedule = recommender.one_cycle(optimizer, EPOCHS * len(loader) // ACCUMULATION)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if attaches:
        model.emb.attach(optimizer)
    average = AveragedModel(model, use_buffers=True)
    accelerator.register_for_checkpointing(average)
    if first_epoch > 0:
        accelerator.load_state(folder / str(first_epoch))
    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), recommender.MAX_NORM)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        average.update_parameters(model)
        accelerator.save_state(folder / str(epoch + 1))
    return model, average.module


@pytest.mark.parametrize("attaches", [False, True])
def test_training_and_resuming(attaches, tmp_path):
    expected = train(Recommender(False), tmp_path / "torch")
    for seed, first_epoch in (0, 0), (1, 1):
        found = train(Recommender(True, seed), tmp_path, first_epoch, attaches)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_model(ours, theirs)


@pytest.mark.parametrize(
    ("include_buffers", "device_map"), [(False, None), (False, {"": "cpu"}), (True, {"": "cpu"})]
)
def test_loading_into_empty_weights(include_buffers, device_map, tmp_path):
    trained, _ = train(Recommender(True), tmp_path)
    accelerate.Accelerator(cpu=True).save_model(trained, tmp_path / "model", max_shard_size=600)
    with accelerate.init_empty_weights(include_buffers):
        empty = Recommender(True, seed=1)
    loaded = accelerate.load_checkpoint_and_dispatch(empty, str(tmp_path / "model"), device_map)
    for model in (trained, loaded):
        optimizer = torch.optim.SGD(model.parameters())
        model(**next(iter(recommender.loader()))).backward()
        optimizer.step()
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_bags_and_matrices_move_with_their_batch():
    moved = accelerate.utils.send_to_device(recommender.sparse_batch(), "meta", non_blocking=True)
    recommender.assert_on_meta(moved)
