"""A command replaces only what it made or was told to, and never mixes two runs."""

import json
import shutil
from pathlib import Path

import pytest

SERVED = ["run.json", "encoder.bin", "model.safetensors"]


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_run_that_was_copied_for_serving_is_a_run(project, flags):
    project.train()
    Path("served").mkdir()
    for name in SERVED:
        shutil.copy(f"run/{name}", "served")
    before = project.files("served")
    assert "--overwrite" in project.train(*flags, out="served", status=2)
    assert project.files("served") == before
    assert project.predict(run="served") == project.predict()
    project.train("--overwrite", out="served")


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_files_that_only_resemble_a_runs_stay(project, flags):
    names = [".draft-letter.csv", ".draft-2-letter.csv", "shards/my-step-1-rank-a.safetensors"]
    Path("run/shards").mkdir(parents=True)
    for name in [*names, ".draft-2-model.safetensors"]:
        Path("run", name).write_text("mine")
    project.train(*flags)
    assert all(Path("run", name).read_text() == "mine" for name in names)
    assert not Path("run/.draft-2-model.safetensors").exists()


def test_a_config_called_run_json_stays(project):
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps(project.config))
    assert "would replace" in project.train(status=2)
    assert json.loads(Path("run/run.json").read_text()) == project.config


def test_overwriting_a_run_spares_its_data(project):
    Path("run").mkdir()
    shutil.copy("train.csv", "run/metrics.jsonl")
    project.config["data"]["train"] = "run/metrics.jsonl"
    assert "which is in data.train" in project.train("--overwrite", status=2)


def test_a_spreadsheet_is_not_replaced_by_a_csv(project):
    project.train()
    project.run("predict", "run", "--data=test.csv", "--output=book.XLSX", status=2)
    assert "would be plain CSV" in project.stderr


def test_export_spares_the_runs_pretrained_file(project):
    project.train(out="first")
    export = "--table=items", "--output=items.csv"
    project.run("export", "first", *export)
    project.train("--set=tables.items.pretrained=items.csv")
    project.run("export", "run", *export, status=2)
    assert "pretrained" in project.stderr


@pytest.mark.parametrize(
    "name", ["said.csv", "said.parquet", "run/model.safetensors", "run/encoder.bin"]
)
@pytest.mark.parametrize("mode", [0o600, 0o464])
def test_an_output_keeps_the_permissions_of_the_file_that_it_replaces(project, name, mode):
    project.train()
    Path(name).touch()
    Path(name).chmod(mode)
    if name.startswith("run"):
        project.train("--overwrite")
    else:
        project.run("predict", "run", "--data=test.csv", "--output", name)
    assert Path(name).stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.safetensors", "train.seed=1"),
        ("model.safetensors", "train.epochs=1"),
        ("encoder.bin", "data.seed=1"),
        ("run.json", "model.score.activation=tanh"),
    ],
)
def test_a_file_of_another_run_is_refused(project, name, change):
    project.train()
    project.train(f"--set={change}", out="other")
    shutil.copy(f"other/{name}", "run")
    project.run("predict", "run", "--data=test.csv", "--output=said.csv", status=2)
    assert name in project.stderr
    assert "from another run" in project.stderr


def test_a_checkpoint_of_another_run_is_refused_and_kept(project):
    project.train()
    project.train(out="other", seed=1)
    shutil.copy("other/checkpoint.safetensors", "run")
    before = project.files()
    assert "checkpoint.safetensors is from another" in project.train("--resume", epochs=5, status=2)
    assert project.files() == before


@pytest.mark.parametrize("name", ["model.safetensors", "encoder.bin"])
def test_a_finished_run_with_a_damaged_file_prints_no_metrics(project, name):
    project.train()
    file = Path("run", name)
    file.write_bytes(file.read_bytes()[:-40])
    assert project.run("train", "config.json", "--out=run", "--resume", status=(1, 2)) == ""
    assert f"{name} is damaged" in project.stderr


@pytest.mark.parametrize("lost", [["cache"], ["encoder.bin"], ["cache", "encoder.bin"]])
def test_a_run_resumes_to_the_same_bits_without_what_the_data_gives_again(project, lost):
    project.train(out="whole", epochs=5)
    project.train()
    for name in lost:
        shutil.move(f"run/{name}", name)
    project.train("--resume", epochs=5)
    assert project.outcome() == project.outcome("whole")
    assert project.predict() == project.predict(run="whole")
