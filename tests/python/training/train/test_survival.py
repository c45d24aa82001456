"""Runs that are stopped, damaged or misused."""

import json
import random
import resource
import shutil
import signal
import struct
import time

import pytest
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

from trainer_support import layer, write_csv

RESUME = ["train", "config.json", "--out", "run", "--resume"]


@pytest.fixture
def noisy(project):
    """A run with every source of randomness and of state, which saves often."""
    project.config["features"]["seen"]["dropout"] = 0.2
    project.config["model"][1:] = [
        layer("even", "batch_norm", "x"),
        layer("score", "mlp", "even", units=[16, 1], dropout=0.2),
    ]
    project.config["train"].update(epochs=12, batch_size=8, checkpoint_steps=7, schedule="cosine")
    return project


def wait_until_training(process):
    for line in process.stderr:
        if line.startswith("epoch"):
            return
    pytest.fail("the trainer ended before it had trained")


@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_nothing(noisy, kills):
    noisy.config["train"]["epochs"] = 3 * kills
    noisy.train(out="whole")
    moments = random.Random(kills)
    for _ in range(kills):
        with noisy.spawn(*RESUME) as process:
            next(line for line in process.stderr if "training," in line or "finished" in line)
            time.sleep(moments.uniform(0, 0.12))
            process.kill()
    noisy.train("--resume")
    assert noisy.outcome() == noisy.outcome("whole")
    assert sorted(noisy.files()) == sorted(noisy.files("whole"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_process_is_refused(noisy, stop):
    noisy.config["train"]["checkpoint_steps"] = None
    with noisy.spawn(*RESUME) as process:
        wait_until_training(process)
        process.send_signal(signal.SIGSTOP)
        try:
            refusals = [noisy.train(flag, status=1) for flag in ["--resume", "--overwrite"]]
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert "--resume goes on" in process.stderr.read()
    assert process.returncode == 1
    assert all("in use by another process" in refusal for refusal in refusals)
    assert "an unfinished run" in noisy.train(status=2)

    noisy.train("--resume")
    assert "resuming after step" in noisy.stderr
    noisy.train(out="whole")
    assert noisy.outcome() == noisy.outcome("whole")


def test_lowering_max_steps_finishes_a_run_within_its_first_epoch(project):
    write_csv("train.csv", project.train_rows * 20)
    project.config["train"].update(batch_size=1, checkpoint_steps=3)
    with project.spawn(*RESUME) as process:
        while (
            process.poll() is None and not (project.folder / "run/checkpoint.safetensors").exists()
        ):
            time.sleep(0.001)
        process.terminate()
    assert "model.safetensors" not in project.files()
    metrics = project.train("--resume", max_steps=1)
    (record,) = project.history()
    assert metrics == project.train(out="whole", max_steps=record["step"])


def test_a_finished_run_is_replaced_only_when_asked(project):
    metrics = project.train()
    before = project.files()
    assert "a finished run" in project.train(status=2)
    assert project.train("--resume") == metrics
    assert "inputs" in project.train(
        "--overwrite", '--set=model=[{"name":"y","type":"dot"}]', status=2
    )
    assert project.files() == before
    assert project.train("--overwrite", seed=1) != metrics


def test_files_of_others_are_left_alone(project):
    (project.folder / "report.html").write_text("mine")
    assert "not a run folder" in project.train(out=".", status=2)
    assert (project.folder / "report.html").read_text() == "mine"


def test_resuming_names_what_has_changed(project):
    project.train()
    assert "tables.users.dim" in project.train("--resume", "--set=tables.users.dim=8", status=2)
    shutil.copy("train.csv", "moved.csv")
    project.train("--resume", "--set=data.train=moved.csv", epochs=4)
    write_csv("train.csv", project.train_rows[1:])
    assert "the data in data.train" in project.train("--resume", epochs=5, status=2)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project):
    project.config["train"]["checkpoint_steps"] = 5
    project.train(out="whole", epochs=5)
    project.train()
    latest = project.folder / "run/checkpoint.safetensors"
    whole = latest.read_bytes()
    latest.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    project.train("--resume", epochs=5)
    assert "checkpoint.safetensors is damaged" in project.stderr
    assert project.outcome() == project.outcome("whole")

    for file in project.folder.glob("run/checkpoint*"):
        file.write_bytes(file.read_bytes()[:100])
    before = project.files()
    assert "no whole checkpoint" in project.train("--resume", epochs=6, status=1)
    assert project.files() == before


def test_a_failed_write_leaves_the_checkpoint_whole(project):
    project.config["model"][1]["units"] = [512, 1]
    project.train(out="whole", epochs=4)
    project.train(epochs=2)
    checkpoint = project.files()["checkpoint.safetensors"]
    with project.spawn(*RESUME, "--set=train.epochs=4") as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(checkpoint) - 100,) * 2)
        assert "cannot write" in process.stderr.read()
    assert process.returncode == 1
    assert project.files()["checkpoint.safetensors"] == checkpoint
    project.train("--resume", epochs=4)
    assert project.outcome() == project.outcome("whole")


def with_checksum(header, data):
    """A file that passes the checksum, so that what lies behind that check is reached."""
    opening = b'{"__metadata__":{"crc32c":"'
    rest = header[len(opening) + 8 :]
    return struct.pack("<q", len(header)) + opening + b"%08x" % crc32c(rest + data) + rest + data


def mutated(header, choose):
    odd = [
        -1,
        0,
        2**62,
        2**64,
        1.5,
        "",
        "-1",
        "9" * 30,
        "F64",
        None,
        [],
        {},
        [[[[[0]]]]],
        [2**40] * 2,
        [1, 4],
    ]
    description = json.loads(header)
    entry = description[choose([*description, *["__metadata__"] * 10])]
    key = choose([key for key in entry if key != "crc32c"])
    if isinstance(entry[key], list) and entry[key] and choose([True, False]):
        entry, key = entry[key], choose(range(len(entry[key])))
    entry[key] = choose(odd)
    text = json.dumps(description, separators=(",", ":")).encode()
    cut = choose(range(40, len(text)))
    return choose([text, text, text, text[:cut], text[:cut] + b"[" * 9999 + text[cut:]])


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_fuzzed_checkpoints_never_crash(project, rounds):
    project.config["tables"]["users"]["dynamic"] = {}
    project.train(max_steps=3)
    files = project.files()
    good = files["checkpoint.safetensors"]
    end = 8 + struct.unpack("<q", good[:8])[0]
    assert with_checksum(good[8:end], good[end:]) == good
    choose = random.Random(0).choice

    for attempt in range(rounds):
        at = choose(range(len(good)))
        if attempt % 3 == 0:
            bad = choose(
                [good[:at], good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :], good + b"0"]
            )
        else:
            bad = with_checksum(mutated(good[8:end], choose), good[end:])
        (project.folder / "run/checkpoint.previous.safetensors").unlink(missing_ok=True)
        for name, content in {**files, "checkpoint.safetensors": bad}.items():
            (project.folder / "run" / name).write_bytes(content)
        # A header that was given a true checksum may still describe a sound checkpoint.
        project.run(
            *RESUME, "--set=train.max_steps=4", status=(1,) if attempt % 3 == 0 else (0, 1, 2)
        )
        assert any(
            end in project.stderr
            for end in ["damaged", "format version", "another run", "saved in", "NaN"]
        )
