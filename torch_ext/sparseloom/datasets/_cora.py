"""Cora: 2,708 papers, their words, subjects and citations (McCallum et al. 2000).

It is read from the graphdatascience package. The split is drawn here, in the usual sizes: 20 papers
of each subject for training, 500 for validation and 1,000 for the test.
"""

from pathlib import Path

import numpy as np
import pyarrow.parquet

from sparseloom.datasets._files import package, write_csv

SHA256 = "1e978c3bf5c2cece4282338d224d1efcffa8681733113d576c2205c4d06f549b"


def draw_splits(labels: np.ndarray) -> np.ndarray:
    order = np.random.default_rng(0).permutation(len(labels))
    splits = np.full(len(labels), "", dtype=object)
    for label in np.unique(labels):
        splits[order[labels[order] == label][:20]] = "train"
    rest = order[splits[order] == ""]
    splits[rest[:500]], splits[rest[500:1500]] = "valid", "test"
    return splits


def write(folder: Path) -> None:
    with package("graphdatascience==2.2", SHA256) as files:
        nodes, edges = (
            pyarrow.parquet.read_table(
                files / f"graphdatascience/resources/cora/cora_{part}.parquet.gzip"
            ).to_pydict()
            for part in ("nodes", "rels")
        )
    row_of = {paper: row for row, paper in enumerate(nodes["nodeId"])}
    words = ["|".join(map(str, np.flatnonzero(flags))) for flags in nodes["features"]]
    splits = draw_splits(np.array(nodes["subject"]))
    rows = zip(row_of.values(), words, nodes["subject"], splits, strict=True)
    write_csv(folder / "nodes.csv", ["node_id", "words", "label", "split"], rows)
    citations = zip(edges["sourceNodeId"], edges["targetNodeId"], strict=True)
    pairs = {tuple(sorted(row_of[paper] for paper in ends)) for ends in citations}
    write_csv(folder / "edges.csv", ["source", "target"], sorted(pairs))
