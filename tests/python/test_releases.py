"""Programs written against a release keep working, and what it stored keeps opening."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import released
import sparseloom as sl
from support import ROOT
from trainer_support import read_csv


@pytest.fixture(params=sorted(released.RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


# What a release had, and the upgrade step that the changelog must give for it.
CHANGED = {"sl.optim.Adam takes bias_correction=False": "`bias_correction=False`"}


def test_the_interface_is_still_there(release):
    gone = set((release / "interface.txt").read_text().splitlines()) - released.interface()
    assert gone <= CHANGED.keys()
    assert all(CHANGED[fact] in (ROOT / "CHANGELOG.md").read_text() for fact in gone)


def test_ops_take_what_they_took(release):
    current = released.op_schemas()
    for line in (release / "ops.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        assert current[old.name].is_backward_compatible_with(old), line


def test_a_matrix_loads(release):
    stored = torch.load("expected.pt")
    assert torch.equal(stored["matrix"].to_dense(), stored["dense"])


def test_tables_go_on_from_a_state_dict_and_a_mapped_file(release):
    state = torch.load("state_dict.pt")
    module = released.embedding("table.safetensors")
    mapped = list(module.tables)[-1]
    assert torch.equal(module.table(mapped), state[f"{mapped}.weight"])
    module.load_state_dict(state)
    found = released.train_embedding(module, [0, 2, 5, 5, 6, 6, 7])
    torch.testing.assert_close(found, torch.load("expected.pt")["activations"])


def test_a_pickled_module_goes_on(release):
    module = torch.load("module.pt", weights_only=False)
    found = released.train_embedding(module, [0, 2, 5, 5, 6, 6, 7])
    torch.testing.assert_close(found, torch.load("expected.pt")["activations"])


@pytest.fixture(params=[".", "sharded", "untidy"])
def run(request, release, monkeypatch):
    monkeypatch.chdir(request.param)
    return release / request.param


def test_a_run_predicts_what_it_did(run):
    expected = [float(row["prediction"]) for row in read_csv("predictions.csv")]
    assert sl.load("run").predict("test.csv").tolist() == pytest.approx(expected, abs=1e-5)


def test_a_stored_history_takes_any_spelling_of_time(release):
    rows, run = read_csv("untidy/test.csv"), sl.load("untidy/run")
    in_seconds = [row | {"at": int(row["at"]) / 1000} for row in rows]
    assert torch.equal(run.predict(in_seconds), run.predict("untidy/test.csv"))


def test_a_run_resumes(run):
    arguments = "train", "config.json", "--out", "run", "--resume", "--set=train.epochs=5"
    result = released.trainer(*arguments)
    assert "resuming after step" in result.stderr
    expected = json.loads((run / "metrics_after_5_epochs.json").read_text())
    found = {name: json.loads(result.stdout)["test"][name] for name in expected["test"]}
    assert found == pytest.approx(expected["test"], abs=1e-3)


def test_a_new_run_starts_from_a_stored_one(run):
    flags = "--from=run", "--out=next", "--set=train.epochs=1"
    released.trainer("train", "config.json", *flags, "--set=train.schedule=null", *frozen_rates())
    torch.testing.assert_close(*(sl.load(name).predict("test.csv") for name in ["next", "run"]))
    released.trainer("train", "config.json", "--from=next", "--out=last")
    assert sl.load("last").predict("test.csv").isfinite().all()


def frozen_rates():
    config = json.loads(Path("config.json").read_text())
    own = [f"tables.{name}.optimizer" for name, t in config["tables"].items() if "optimizer" in t]
    return [f"--set={key}.learning_rate=0" for key in ["optimizer", *own]]
