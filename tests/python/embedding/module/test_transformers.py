"""The Trainer of Transformers ends with the table that it ends with for nn.Embedding."""

import pytest
import torch

import recommender
from recommender import Recommender, assert_same_model

transformers = pytest.importorskip("transformers")


class Config(transformers.PretrainedConfig):
    model_type = "recommender"


class Pretrained(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.inner = Recommender(config.is_ours, config.seed, **config.table)
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, item, seen, labels):
        return {"loss": self.inner(item, seen, labels)}


def build(is_ours, seed=0, **table):
    return Pretrained(Config(is_ours=is_ours, seed=seed, table=table))


def trainer_of(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=recommender.MAX_NORM,
        warmup_steps=4,
        lr_scheduler_type="cosine",
        save_strategy="epoch",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    return transformers.Trainer(
        model,
        arguments,
        recommender.collate,
        recommender.examples(),
        optimizer_cls_and_kwargs=(torch.optim.Adagrad, dict(recommender.ADAGRAD)),
    )


def train(model, folder, checkpoint=None):
    trainer_of(model, folder).train(checkpoint)
    return model.inner


def test_training_resuming_and_loading(tmp_path):
    expected = train(build(False), tmp_path / "torch")
    assert_same_model(train(build(True), tmp_path), expected)
    resumed = train(build(True, seed=1), tmp_path / "resumed", tmp_path / "checkpoint-6")
    assert_same_model(resumed, expected)
    assert_same_model(Pretrained.from_pretrained(tmp_path / "checkpoint-18").inner, expected)


@pytest.mark.parametrize("kind", ["plain", "dynamic", "mapped"])
def test_a_pretrained_model_trains_on_to_the_same_bits(kind, tmp_path):
    tables = {"dynamic": {"dynamic": True}, "mapped": {"path": str(tmp_path / "first")}}
    model = build(True, initializer=None, **tables.get(kind, {}))
    train(model, tmp_path)
    model.save_pretrained(tmp_path / "saved")
    elsewhere = {"table": {"path": str(tmp_path / "second")}} if kind == "mapped" else {}
    loaded = Pretrained.from_pretrained(tmp_path / "saved", **elsewhere)
    for each in (model, loaded):
        train(each, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_table_that_the_checkpoint_lacks_gets_its_initial_values(tmp_path):
    build(False).save_pretrained(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path, is_ours=True, seed=1)
    state, expected = loaded.inner.emb.state_dict(), Recommender(True, seed=1).emb.state_dict()
    del state["items.seed"], expected["items.seed"]
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_bags_and_matrices_move_with_their_batch(tmp_path, monkeypatch):
    trainer = trainer_of(build(True), tmp_path)
    trainer.data_collator = lambda rows: recommender.sparse_batch()
    monkeypatch.setattr(type(trainer.accelerator), "device", torch.device("meta"))
    recommender.assert_on_meta(next(iter(trainer.get_train_dataloader())))
