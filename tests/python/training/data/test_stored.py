"""What a run remembers of its data: the encoder and the cache."""

import pandas as pd
import pytest

FEATURES = {
    "item": {"table": "items"},
    "past": {"type": "history", "column": "item", "user": "user", "table": "items"},
    "price": {"type": "number"},
    "band": {"type": "buckets", "column": "price", "table": "bands"},
}
FRAME = pd.DataFrame(
    {
        "user": [i % 3 for i in range(40)],
        "item": [f"{i % 7:03}" for i in range(40)],
        "price": [i * 1.5 for i in range(40)],
        "t": range(40),
        "y": [i % 2 for i in range(40)],
    }
)


def predict(work, name):
    work.run("predict", "run", "--data", name, "--output", f"predictions-{name}.csv")
    return pd.read_csv(work.folder / f"predictions-{name}.csv").prediction


@pytest.fixture
def trained(work):
    work.write("data.csv", FRAME.to_csv(index=False, header=False))
    work.run("train", work.configure(FEATURES, time="t", columns=list(FRAME)), "--out", "run")
    expected = predict(work, "data.csv")
    assert expected.nunique() == len(FRAME)
    (work.folder / "data.csv").unlink()
    return work, expected


def test_prediction_reads_any_form_with_no_label_and_in_order(trained):
    work, expected = trained
    unlabeled = FRAME.drop(columns="y")
    work.write("parts/1.csv", unlabeled.to_csv(index=False, header=False))
    work.write("parts/2.csv", unlabeled.iloc[:, ::-1].to_csv(index=False, sep=";", decimal=","))
    unlabeled.to_parquet(work.folder / "parts" / "3.parquet")
    work.write("parts/4.jsonl", unlabeled.to_json(orient="records", lines=True))
    assert predict(work, "parts").tolist() == pytest.approx(expected.tolist() * 4, abs=1e-6)
    assert "unseen" not in work.stderr


def test_unseen_ids_are_counted(trained):
    work, _ = trained
    work.write("new.csv", FRAME.assign(item=["7"] * 3 + ["000"] * 37).to_csv(index=False))
    assert predict(work, "new.csv").notna().sum() == 40
    assert "3 ids were unseen" in work.stderr


def test_the_cache_is_reused_until_it_is_stale_or_damaged(work):
    cache = work.folder / "cache" / "rows.cache"

    def ids(**settings):
        return work.values({"table": "t"}, cache="cache", **settings)

    work.write("data.csv", "x,y\na,0\nb,1\n")
    assert ids() == ["a", "b"]
    made = cache.stat().st_mtime_ns
    assert ids(tables={"t": {"dim": 5}}) == ["a", "b"]
    assert cache.stat().st_mtime_ns == made

    work.write("data.csv", "x,y\nc,0\nb,1\n")
    assert ids() == ["c", "b"]
    assert "changed" in work.stderr
    assert ids(missing="c") == ["", "b"]

    cache.write_bytes(b"\xff" + cache.read_bytes()[1:])
    assert ids(missing="c") == ["", "b"]
    assert "damaged" in work.stderr
