import json
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from scipy.stats import mannwhitneyu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sparseloom as sl
from trainer_support import layer, read_csv, write_csv


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_binary_metrics_follow_from_the_predictions(project):
    metrics = project.train(epochs=8)
    assert metrics == json.loads((project.folder / "run/metrics.json").read_text())
    assert json.loads(project.run("eval", "run", "--data", "test.csv")) == metrics["test"]

    said, truth = np.array(project.predict(), float), column(project.test_rows, "clicked")
    pairs = mannwhitneyu(said[truth == 1], said[truth == 0]).statistic
    assert metrics["test"] == pytest.approx(
        {
            "auc": pairs / truth.sum() / (1 - truth).sum(),
            "log_loss": -np.log(np.where(truth == 1, said, 1 - said)).mean(),
            "accuracy": ((said > 0.5) == truth).mean(),
            "calibration": said.mean() / truth.mean(),
        },
        abs=1e-3,
    )
    assert metrics["test"]["auc"] > 0.95


def test_tied_scores_count_half_in_the_auc(project):
    # Not a linear layer, since BLAS may round equal rows differently.
    project.config["model"] = [layer("score", "dot", "item", "item")]
    auc = project.train()["test"]["auc"]
    said, truth = np.array(project.predict(), float), column(project.test_rows, "clicked")
    pairs = mannwhitneyu(said[truth == 1], said[truth == 0]).statistic
    assert auc == pytest.approx(pairs / truth.sum() / (1 - truth).sum())


def test_regression_in_large_units(project):
    project.config["loss"], project.config["data"]["label"] = "mean_squared_error", "spent"
    metrics = project.train(epochs=10)["test"]
    spent = column(project.test_rows, "spent")
    errors = np.array(project.predict(), float) - spent
    expected = {"rmse": np.sqrt((errors**2).mean()), "mae": np.abs(errors).mean()}
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert metrics["rmse"] < spent.std() / 2


def test_classes_are_predicted_by_their_labels(project):
    project.config["loss"], project.config["data"]["label"] = "cross_entropy", "shelf"
    assert "[rows, 3]" in project.refusal()
    project.config["model"][1]["units"] = [16, "classes"]
    assert project.train()["test"]["accuracy"] == 1
    shelves = [row["shelf"] for row in project.test_rows]
    assert project.predict() == shelves
    assert sl.load("run").predict("test.csv") == shelves

    write_csv("new.csv", [project.test_rows[0], {**project.test_rows[1], "shelf": "z"}])
    project.run("eval", "run", "--data", "new.csv", status=2)
    assert "line 3" in project.stderr


def test_auc_of_one_class_is_null(project):
    write_csv("valid.csv", [row for row in project.test_rows if row["clicked"]])
    project.config["data"]["valid"] = "valid.csv"
    stdout, stderr = project.spawn("train", "config.json", "--set=train.monitor=auc").communicate()
    assert json.loads(stdout)["valid"]["auc"] is None
    assert "one class" in stderr
    assert (project.folder / "runs/config/model.safetensors").exists()


def test_predict_without_labels_in_parts_and_on_unseen_ids(project):
    project.train()
    expected = np.array(project.predict(), float)
    unlabeled = [{k: v for k, v in row.items() if k != "clicked"} for row in project.test_rows]
    os.mkdir("parts")
    write_csv("parts/a.csv", unlabeled[:70])
    write_csv("parts/b.csv", [*unlabeled[70:], {**unlabeled[0], "user": "stranger"}])
    predictions = np.array(project.predict("parts"), float)
    np.testing.assert_allclose(predictions[:-1], expected, rtol=1e-5)
    assert 0 < predictions[-1] < 1


def test_copied_text_stays_text(project):
    project.train()
    remarks = ["=1+1", 'a, "b"\nc', "-3.5", "@x", "007"]
    write_csv("new.csv", [{**project.test_rows[0], "remark": remark} for remark in remarks])
    for name in ["out.csv", "out.parquet"]:
        project.run("predict", "run", "--data", "new.csv", "--output", name, "--copy=remark,user")
    rows = read_csv("out.csv")
    assert list(rows[0]) == ["remark", "user", "prediction"]
    assert [row["remark"] for row in rows] == ["'=1+1", 'a, "b"\nc', "-3.5", "'@x", "007"]
    assert pq.read_table("out.parquet")["remark"].to_pylist() == remarks


def test_predict_overwrites_neither_its_input_nor_a_good_output(project):
    project.train()
    before = project.files(), (project.folder / "test.csv").read_bytes()
    os.symlink("test.csv", "link.csv")
    for output in ["./test.csv", "link.csv", "run/model.safetensors"]:
        project.run("predict", "run", "--data", "test.csv", "--output", output, status=2)
    write_csv("bad.csv", [*project.test_rows, {**project.test_rows[0], "price": "cheap"}])
    project.run("predict", "run", "--data", "bad.csv", "--output", "test.csv", status=2)
    assert (project.files(), (project.folder / "test.csv").read_bytes()) == before
    assert not list(project.folder.glob(".draft*"))


def test_export(project):
    project.train()
    weights = project.weights()["tables.items.weight"]
    project.run("export", "run", "--table", "items", "--output", "items.parquet")
    table = pq.read_table("items.parquet").to_pydict()
    assert sorted(table["id"]) == ["<unseen>", *(f"i{i}" for i in range(9))]
    assert table["vector"] == weights.tolist()

    project.run("export", "run", "--table", "items", "--output", "items.tsv")
    frame = pd.read_csv("items.tsv", sep="\t", index_col="id")
    assert list(frame.index) == table["id"]
    assert torch.equal(torch.tensor(frame.to_numpy(), dtype=torch.float32), weights)

    project.run("export", "run", "--table", "items", "--output", "small.parquet", "--int8")
    small = pq.read_table("small.parquet").to_pydict()
    scale, offset = (torch.tensor(small[name])[:, None] for name in ["scale", "offset"])
    restored = offset + scale * torch.tensor(small["codes"])
    assert ((restored - weights).abs() <= scale / 2 + 1e-6).all()

    project.run("export", "run", "--table", "itms", "--output", "x.tsv", status=2)
    assert 'did you mean "items"' in project.stderr


def test_load_gives_the_executables_results(project):
    metrics = project.train()
    expected = torch.tensor([float(text) for text in project.predict()])
    generator = torch.get_rng_state()
    run = sl.load("run")
    assert torch.equal(torch.get_rng_state(), generator)
    frame = pd.DataFrame(project.test_rows)
    for data in ["test.csv", frame, frame.to_dict("list"), frame.to_dict("records")]:
        assert torch.equal(run.predict(data), expected)
    assert run.evaluate("test.csv") == metrics["test"]
    ids, vectors = run.table("users")
    assert len(ids) == 13
    assert torch.equal(vectors, project.weights()["tables.users.weight"])
    with pytest.raises(ValueError, match="price"):
        run.predict(frame.drop(columns="price"))
    with pytest.raises(ValueError, match="not a run folder"):
        sl.load(project.folder)


def test_tensorboard_and_the_report(project):
    project.config["model"][1]["name"] = "<script>"
    metrics = project.train()
    events = EventAccumulator("run").Reload().Scalars("valid/auc")
    assert [event.step for event in events] == [record["step"] for record in project.history()]
    assert [event.value for event in events] == pytest.approx(
        [record["valid"]["auc"] for record in project.history()]
    )
    page = (project.folder / "run/report.html").read_text()
    assert all(part in page for part in ["ROC", "Calibration", f"{metrics['test']['auc']:.4f}"])
    assert "<script" not in page
    assert "http" not in page


def test_check_counts_what_training_saves(project):
    description = project.run("check", "config.json")
    assert not (project.folder / "runs").exists()
    project.train()
    count = sum(t.numel() for name, t in project.weights().items() if name.endswith(".weight"))
    assert f"parameters: {count} " in description
    assert "[rows, 13]" in description
    assert "memory: about" in description


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "command is missing"),
        (["trian"], 'did you mean "train"'),
        (["train"], "CONFIG is missing"),
        (["train", "config.json", "--resme"], 'did you mean "--resume"'),
        (["train", "config.json", "--out"], "--out needs a value"),
        (["train", "config.json", "--resume=1"], "takes no value"),
        (["train", "config.json", "--out=a", "--out=b"], "given twice"),
        (["train", "config.json", "--out=test.csv"], "not a folder"),
        (["train", "config.json", "other.json"], "unexpected argument"),
        (["eval", "run"], "--data FILE is missing"),
        (["eval", "run", "--data", "test.csv"], "not a run folder"),
    ],
)
def test_mistakes_in_flags(project, arguments, message):
    assert project.run(*arguments, status=2) == ""
    assert message in project.stderr


def test_help_and_info(project):
    assert "recommend" in project.run("--help")
    assert "--resume" in project.run("train", "--help")
    assert f"torch: {torch.__version__.split('+')[0]}" in project.run("info")


def test_a_terminal_gets_a_bar(project):
    reader, terminal = pty.openpty()
    settings = ["--set=train.batch_size=1", "--set=train.epochs=100000"]
    with project.spawn("train", "config.json", *settings, stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b" left" not in shown:
                shown += os.read(reader, 4096)
        finally:
            process.kill()
            os.close(reader)
    assert b"\r\x1b[Kepoch " in shown


def test_python_loads_the_trainer_only_to_run_it():
    script = (
        "import runpy, sparseloom\n"
        "assert 'sparseloom_training' not in open('/proc/self/maps').read()\n"
        "runpy.run_module('sparseloom', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", script, "trian"], capture_output=True, text=True)
    assert result.returncode == 2, result.stderr


@pytest.mark.parametrize("flags, status", [([], 0), (["--set=data.label=absent"], 2)])
def test_training_leaves_the_callers_threads_as_they_were(project, threads, flags, status):
    threads(3)
    project.train(*flags, status=status, threads=1)
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, 2000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_threads_spin_briefly_unless_the_user_has_chosen(project, given, spins):
    plain = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    process = project.spawn("--help", env=plain | given | {"OMP_DISPLAY_ENV": "verbose"})
    assert f"GOMP_SPINCOUNT = '{spins}'" in process.communicate()[1]


def test_outputs_spare_the_training_data_and_what_else_goes_to_standard_output(project):
    project.train()
    before = (project.folder / "train.csv").read_bytes()
    project.run("export", "run", "--table=users", "--output=train.csv", status=2)
    assert (project.folder / "train.csv").read_bytes() == before

    with open("log", "wb", buffering=0) as log:
        project.spawn("predict", "run", "--data=test.csv", "--output=-", stdout=log).communicate()
        log.write(b"end\n")
    lines = (project.folder / "log").read_text().splitlines()
    assert lines == ["prediction", *project.predict(), "end"]

    os.remove("train.csv")
    for _ in range(2):
        project.run("export", "run", "--table=users", "--output=users.PARQUET")
    assert "u3" in pq.read_table("users.PARQUET")["id"].to_pylist()


def test_rows_in_memory_may_have_long_ids_and_other_keys(project):
    project.train()
    row = {"item": "i1", "seen": "i2"}
    said = sl.load("run").predict([{**row, "user": 2**64 - 1}, {**row, "user": 7, "price": 2.0}])
    assert said[0] != said[1]
