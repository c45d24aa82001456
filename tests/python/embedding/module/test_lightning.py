"""Lightning ends with the table that it ends with for nn.Embedding."""

import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import recommender
from recommender import Recommender, assert_same_model

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

EPOCHS, ACCUMULATION = 3, 2


class Task(lightning.LightningModule):
    def __init__(self, is_ours, seed=0):
        super().__init__()
        self.model = Recommender(is_ours, seed)

    def training_step(self, batch, _):
        return self.model(**batch)

    def validation_step(self, batch, _):
        self.log("loss", self.model(**batch), batch_size=4)

    def configure_optimizers(self):
        optimizer = recommender.optimizer_for(self)
        schedule = recommender.one_cycle(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(task, folder, checkpoint=None, averages=True, clip="norm", **options):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    averaging = [WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.8))] * averages
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=recommender.MAX_NORM,
        gradient_clip_algorithm=clip,
        callbacks=[saving, *averaging],
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(task, recommender.loader(), recommender.loader(), ckpt_path=checkpoint)
    return task.model


@pytest.mark.parametrize("clip", ["norm", "value"])
@pytest.mark.parametrize("averages", [False, True])
def test_training_resuming_and_loading(clip, averages, tmp_path):
    options = {"clip": clip, "averages": averages}
    expected = fit(Task(False), tmp_path / "torch", **options)
    assert_same_model(fit(Task(True), tmp_path, **options), expected)
    resumed = fit(Task(True, seed=1), tmp_path / "resumed", tmp_path / "epoch=0.ckpt", **options)
    assert_same_model(resumed, expected)
    last = tmp_path / f"epoch={EPOCHS - 1}.ckpt"
    assert_same_model(Task.load_from_checkpoint(last, is_ours=True, seed=1).model, expected)


def test_weighted_bags_in_double_precision(tmp_path):
    options = {"averages": False, "precision": "64-true"}
    ours, theirs = (fit(Task(is_ours), tmp_path, **options) for is_ours in (True, False))
    assert ours.table.dtype == torch.float64
    assert_same_model(ours, theirs, tolerance=1e-7)


def test_a_module_is_made_on_the_meta_device_and_materialised():
    with torch.device("meta"):
        model = Recommender(True, initializer=torch.nn.init.ones_)
    lightning.fabric.utilities.init._materialize_meta_tensors(model, torch.device("cpu"))
    assert (model.table == 1).all()


def test_bags_and_matrices_move_with_their_batch():
    moved = Task(True).transfer_batch_to_device(recommender.sparse_batch(), torch.device("meta"), 0)
    recommender.assert_on_meta(moved)
