"""A run that is served, and trained, from data in memory."""

import _thread
import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import torch

import sparseloom as sl
from log_support import ring_log
from support import ROOT
from trainer_support import clicks

COLUMNS = ["user", "item", "seen", "price", "clicked"]


@pytest.fixture
def frame():
    return pd.DataFrame(clicks(500, seed=0))[COLUMNS]


def test_rows_in_memory_need_no_file_and_say_nothing(project, capfd, monkeypatch):
    project.train()
    run = sl.load("run")
    rows = pd.concat([pd.DataFrame(project.test_rows)] * 50).assign(user="unheard of")
    rows.to_csv("rows.csv", index=False)
    expected = run.predict("rows.csv"), run.evaluate("rows.csv")
    assert "unseen in training" in capfd.readouterr().err

    monkeypatch.setenv("TMPDIR", "/no/such/folder")
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=project.folder))
    untouched = Path(tempfile.tempdir).stat().st_mtime_ns
    table = pa.Table.from_pandas(
        rows.assign(seen=rows["seen"].str.split("|")), preserve_index=False
    )
    for data in [rows, pa.concat_tables([table[:7], table[7:]])]:
        torch.testing.assert_close(run.predict(data), expected[0])
        assert run.evaluate(data) == pytest.approx(expected[1])
    torch.testing.assert_close(run.predict(table[9000:9003]), expected[0][9000:9003])
    assert run.predict(table[:0]).shape == (0,)
    with pytest.raises(ValueError, match='data, row 2, column "price"'):
        run.predict({"user": [1, 2], "item": [1, 2], "seen": ["", ""], "price": ["1", "dear"]})
    assert capfd.readouterr() == ("", "")
    assert Path(tempfile.tempdir).stat().st_mtime_ns == untouched


def test_one_row_in_any_form(project):
    project.train()
    run, row = sl.load("run"), {"user": "u1", "item": "i2", "seen": ["i3", "i4"], "price": 0.5}
    columns = {name: [value] for name, value in row.items()}
    expected = run.predict(pa.table(columns))
    for data in [row, [row], columns, pd.DataFrame(columns), row | {"unused": object()}]:
        assert torch.equal(run.predict(data), expected)
    for data in [[1, 2], 7, None, pd.Series(row)]:
        with pytest.raises(ValueError, match=r"rows|--data|no column"):
            run.predict(data)


def test_eight_threads_give_what_one_does(project):
    project.train()
    run = sl.load("run")
    rows = [[row] for row in project.test_rows]
    with ThreadPoolExecutor(8) as threads:
        assert torch.equal(
            torch.cat(list(threads.map(run.predict, rows))), torch.cat(list(map(run.predict, rows)))
        )


def test_threads_share_the_lists_of_a_log(work, monkeypatch):
    log = ring_log(50)
    config = sl.init(log, user="user", item="item", time="at")
    sl.train(config, log, set={"train.epochs": 1, "train.device": str(work.device)})
    monkeypatch.setenv("TMPDIR", "/no/such/folder")

    def ask(run, item):
        fresh = {"user": ["new"], "item": [item]}
        return run.recommend({"user": ["new", "u1"]}, history=fresh), run.similar({"item": [item]})

    shared, alone = sl.load("runs/model"), sl.load("runs/model")
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, [shared] * 40, range(40))) == [
            ask(alone, i) for i in range(40)
        ]


def test_python_trains_as_the_commands_do(work, frame, capfd):
    frame.to_parquet("data.parquet")
    from_file = json.loads(work.run("init", "data.parquet", "--label=clicked", "--ignore=seen"))
    work.train(from_file, run="commands")
    config = sl.init(frame, label="clicked", ignore=["seen"])
    del from_file["data"]["train"]
    assert config == from_file

    state = torch.get_rng_state()
    run = sl.train(config, train=pa.table(frame), test=frame[:100], out="python")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(run.predict(frame), sl.load("commands").predict(frame))
    assert json.loads(Path("python/metrics.json").read_text())["test"] == run.evaluate(frame[:100])
    assert (
        run.evaluate(frame, split="valid")
        == json.loads(Path("python/metrics.json").read_text())["valid"]
    )
    again = sl.train(config, frame, valid=0.3, from_run=run, set={"train.epochs": 1})
    assert again.evaluate(frame)["auc"] > 0.9
    with pytest.raises(ValueError, match=r'^train, row 3, column "clicked"'):
        sl.train(config, frame.assign(clicked=frame["clicked"].mask(frame.index == 2)), out="bad")


def test_progress_goes_to_pythons_stderr_and_ctrl_c_saves(work, frame, monkeypatch):
    lines = []

    class Notebook:
        def write(self, text):
            assert threading.current_thread() is threading.main_thread()
            lines.append(text)
            if len(lines) == 1:
                _thread.interrupt_main()

        def flush(self):
            pass

    config = sl.init(frame, label="clicked")
    config["train"].update(epochs=10**5, patience=10**5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "stderr", Notebook())
        sl.train(config, frame)
    assert "450 training" in lines[0]
    assert Path("runs/model/checkpoint.safetensors").exists()
    sl.train(config, frame, resume=True, set={"train.epochs": 3})
    assert Path("runs/model/metrics.json").exists()


def test_the_outside_project_predicts_as_python_does(project):
    prefix = ROOT / "build" / "installed"
    if not prefix.exists():
        pytest.skip("needs the installation that `make test` makes")
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run(
        [cmake, "-S", ROOT / "examples/serving", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}"],
        check=True,
    )
    subprocess.run([cmake, "--build", "built"], check=True)
    project.train()
    row = {name: str(project.test_rows[0][name]) for name in COLUMNS}
    cells = [f"{name}={value}" for name, value in row.items()]
    said = subprocess.run(
        ["built/serving", "run", *cells], capture_output=True, text=True, check=True
    )
    assert (float(said.stdout), said.stderr) == (
        pytest.approx(sl.load("run").predict([row]).item(), rel=1e-4),
        "",
    )
    refused = subprocess.run(["built/serving", "run", "user=u1"], capture_output=True, text=True)
    assert (refused.returncode, 'has no column "item"' in refused.stderr) == (1, True)
