"""The contest among a few models."""

import numpy as np
import pandas as pd
import pytest

import sparseloom as sl


def table(kind, rows=3000):
    """The label follows a code that looks like a quantity, or the sum of many rare ids' weights."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=rows), "n": random.integers(150, size=rows) * 3})
    score = frame["x"] + frame["n"] / 100 + random.normal(size=450)[frame["n"]]
    for name in "abc":
        ids = random.integers(200, size=rows)
        frame[name], score = [f"{name}{i}" for i in ids], score + random.normal(size=200)[ids] / 2
    score = score + random.normal(size=rows)
    labels = {
        "binary": (score > 2).astype(int),
        "number": score,
        "classes": pd.cut(score, [-99, 1, 3, 99], labels=list("pqr")),
    }
    return frame.assign(y=labels[kind])


@pytest.mark.parametrize(
    ("kind", "metric"), [("binary", "log_loss"), ("number", "rmse"), ("classes", "log_loss")]
)
def test_the_winner_does_as_the_contest_said(work, kind, metric):
    frame = table(kind)
    config = work.init(frame)
    lines = [
        line.split(maxsplit=2)
        for line in work.stderr.splitlines()
        if line.startswith(f"  {metric} ")
    ]
    (best,) = (score for _, score, name in lines if f"chose {name}: its {metric}" in work.stderr)
    assert len(lines) >= 5
    assert float(best) == pytest.approx(min(float(line[1]) for line in lines), rel=0.002)
    assert float(best) < float(lines[0][1]) - 0.01

    flags = "--set=train.epochs=30", "--set=train.threads=1", "--set=train.device=cpu"
    assert work.train(config, *flags)["valid"][metric] == pytest.approx(float(best), abs=1e-4)
    quick = work.init(frame, "--quick")
    assert "trying" not in work.stderr
    assert work.train(quick, *flags, run="quick")["valid"][metric] == pytest.approx(
        float(lines[0][1]), abs=1e-4
    )


def test_the_contest_is_deterministic_and_blind_to_test_rows(work):
    frame = table("binary", 2500)
    frame["part"] = np.where(frame.index % 5 == 0, "test", "train")
    flipped = frame.assign(y=np.where(frame["part"] == "test", 1 - frame["y"], frame["y"]))
    assert sl.init(frame, label="y") == sl.init(flipped, label="y")


def test_a_sample_is_of_the_first_rows(work):
    work.write("data.csv", "x,y\n" + "".join(f"{i},{i % 2}\n" for i in range(3000)))
    values = work.values({"type": "number", "transform": "none"}, sample=0.25, max_rows=2000)
    assert (len(values), max(values)[0]) == (
        pytest.approx(500, abs=60),
        pytest.approx(1980, abs=19),
    )
