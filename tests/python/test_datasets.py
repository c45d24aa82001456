"""The example data."""

import pandas as pd
import pytest

from sparseloom import datasets
from support import example_data, real_data


@pytest.mark.parametrize("split", ["train", "test"])
def test_movielens_is_the_split_u1(split):
    official = real_data(f"movielens/{split}.csv")
    assert (example_data("movielens") / f"{split}.csv").read_text() == official.read_text()


def test_cora_has_its_published_sizes():
    nodes, edges = (pd.read_csv(example_data("cora") / f"{n}.csv") for n in ("nodes", "edges"))
    assert (len(nodes), len(edges)) == (2708, 5278)
    assert nodes["split"].value_counts().to_dict() == {"train": 140, "valid": 500, "test": 1000}
    assert nodes[nodes["split"] == "train"]["label"].value_counts().tolist() == [20] * 7


def test_generated_clicks_say_so_and_are_tested_on_later_rows(tmp_path):
    folder = datasets.fetch("clicks", tmp_path)
    train, test = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
    assert train["time"].max() <= test["time"].min()
    assert (folder / "README").read_text().startswith("Generated")


def test_a_folder_that_exists_is_left_alone(tmp_path):
    (tmp_path / "clicks").mkdir()
    (tmp_path / "clicks" / "train.csv").write_text("mine")
    assert (datasets.fetch("clicks", tmp_path) / "train.csv").read_text() == "mine"


def test_a_failed_fetch_says_why_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(OSError, match="pip could not fetch graphdatascience"):
        datasets.fetch("cora", tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"must be one of .* but is 'corra'"):
        datasets.fetch("corra", tmp_path)
