"""DLRM on generated click logs: the executable against pandas and plain PyTorch."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch

import dlrm_peer
import sparseloom
from click_log import BATCH, COUNTS, DIM, IDS, SMALL, USUAL, Widths, dlrm_config, write_rows
from harness import FORMS, as_ratio, best_times, print_header, print_row

EXECUTABLE = [str(Path(sparseloom.__file__).parent / "bin" / "sparseloom")]
COLUMNS = ("work", "ours", "against", "its figure", "ratio")
STEPS_ON_RANKS = 60
ROUNDS = 2


class Outcome(NamedTuple):
    epoch: dict[str, Any]  # its line of metrics.jsonl
    seconds: float  # from the start of the process until the epoch is validated and saved
    bytes_beside_tables: int  # of peak resident memory


class Times(NamedTuple):
    epoch: float
    whole: float  # from the CSV until the epoch is validated
    loss: float


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Waits for the process. Its rusage would start from this process's own peak."""
    peak = 0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = 1024 * int(found[1])
        time.sleep(0.05)
    return peak


class Benchmark:
    def __init__(self, folder: Path, rows: int, steps: int) -> None:
        self.folder, self.rows, self.steps = folder, rows, steps
        self.files = folder / "train.csv", folder / "valid.csv"
        write_rows(self.files[0], rows, seed=1)
        write_rows(self.files[1], rows // 20, seed=2)

    def train(
        self,
        widths: Widths,
        *settings: str,
        launcher: Sequence[str] = EXECUTABLE,
        name: str = "run",
    ) -> Outcome:
        config, run, log = (self.folder / (name + ending) for ending in (".json", "", ".log"))
        config.write_text(json.dumps(dlrm_config(widths, *self.files)))
        settings = (f"data.cache={self.folder / 'cache'}", *settings)
        flags = [f"--out={run}", "--overwrite", *(f"--set={setting}" for setting in settings)]
        start = time.time()
        with log.open("w") as output:
            command = [*launcher, "train", str(config), *flags]
            process = subprocess.Popen(command, stdout=output, stderr=output)
            peak = peak_memory(process)
        if process.returncode != 0:
            sys.exit(log.read_text())
        epoch = json.loads((run / "metrics.jsonl").read_text())
        tables = (run / "checkpoint.safetensors").stat().st_size
        return Outcome(epoch, epoch["time"] - start, peak - tables)

    def usual(self) -> None:
        counts, labels = torch.randn(BATCH, len(COUNTS)), torch.rand(BATCH).round()
        vectors = 0.1 * torch.randn(BATCH, len(IDS), DIM)

        def step(layers: dlrm_peer.DenseLayers) -> None:
            layers.step(layers(counts, vectors.detach().requires_grad_()), labels)

        forms = {
            form: partial(step, dlrm_peer.DenseLayers(USUAL, compiled))
            for form, compiled in FORMS.items()
        }
        dense: list[tuple[str, float]] = []
        epochs = []
        for _ in range(ROUNDS):
            dense += best_times(forms, rounds=2, calls=15).items()
            epochs.append(self.train(USUAL, f"train.max_steps={self.steps}").epoch)
        ours, steps = min(epoch["seconds"] for epoch in epochs), epochs[0]["step"]
        form, seconds = min(dense, key=itemgetter(1))
        work = f"usual MLPs, {steps} steps"
        report(work, ours, f"the dense layers alone, {form}", seconds * steps)

    def small(self) -> None:
        self.peer_from_text(compiled=True)  # So that no turn has to compile.
        turns = [
            (self.train_from_text(), *map(self.peer_from_text, FORMS.values()))
            for _ in range(ROUNDS)
        ]
        ours, *peers = (
            Times(*map(min, zip(*side, strict=True))) for side in zip(*turns, strict=True)
        )
        assert all(abs(ours.loss - it.loss) < 0.01 * it.loss for it in peers), "the models differ"
        theirs, form = min(zip(peers, FORMS, strict=True))
        peer = f"PyTorch, {form}"
        report("small MLPs, an epoch", ours.epoch, peer, theirs.epoch)
        print_row("its validation loss", f"{ours.loss:.4f}", peer, f"{theirs.loss:.4f}", "")
        report("the same from the CSV", ours.whole, f"pandas and {peer}", theirs.whole)

    def train_from_text(self) -> Times:
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        outcome = self.train(SMALL)
        return Times(outcome.epoch["seconds"], outcome.seconds, outcome.epoch["valid"]["log_loss"])

    def peer_from_text(self, compiled: bool) -> Times:
        start = time.perf_counter()
        train, valid, table_rows = dlrm_peer.read(*self.files)
        peer = dlrm_peer.Dlrm(
            dlrm_peer.DenseLayers(SMALL, compiled), table_rows, train.labels.mean()
        )
        ready = time.perf_counter()
        peer.train_epoch(train)
        epoch = time.perf_counter() - ready
        loss = peer.log_loss(valid)
        return Times(epoch, time.perf_counter() - start, loss)

    def memory(self) -> None:
        """With a lighter model, whose size would only add time and a constant."""
        concat = {"name": "x", "type": "concat", "inputs": ["bottom", *IDS]}
        settings = [f"model.x={json.dumps(concat)}", "model.score.units=1", "model.bottom.units=1"]
        settings += [f"tables.{name}.dim=1" for name in IDS]
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        few = self.train(SMALL, *settings).bytes_beside_tables
        for file in self.files:
            parts = file.with_suffix("")
            parts.mkdir()
            for part in range(10):
                os.link(file, parts / f"part-{part}.csv")
            settings.append(f"data.{file.stem}={parts}")
        many = self.train(SMALL, *settings).bytes_beside_tables
        work = f"peak memory beside the tables, {10 * self.rows:,} rows"
        print_row(work, f"{many / 1e6:.0f} MB", f"{self.rows:,} rows", f"{few / 1e6:.0f} MB", "")

    def ranks(self) -> None:
        settings = "train.threads=1", f"train.max_steps={STEPS_ON_RANKS}"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher = [*torchrun, "--standalone", "--local-addr=127.0.0.1", "-m", "sparseloom"]

        def whole(launcher: Sequence[str]) -> float:
            return float(self.train(USUAL, *settings, launcher=launcher).epoch["seconds"])

        def half(name: str) -> float:
            outcome = self.train(USUAL, *settings, f"train.batch_size={BATCH // 2}", name=name)
            return float(outcome.epoch["seconds"])

        with ThreadPoolExecutor() as threads:
            turns = [
                (whole(EXECUTABLE), whole(launcher), max(threads.map(half, ["left", "right"])))
                for _ in range(ROUNDS)
            ]
        one, two, apart = map(min, zip(*turns, strict=True))
        work = f"usual MLPs, {STEPS_ON_RANKS} steps on two ranks of one thread"
        report(work, two, "one rank", one)
        limit = "its limit: two processes with half a batch each, which exchange nothing"
        report(limit, apart, "one rank", one)


def report(work: str, ours: float, peer: str, theirs: float) -> None:
    print_row(work, f"{ours:.1f} s", peer, f"{theirs:.1f} s", as_ratio(theirs / ours))


def main() -> None:
    parts = ["small", "usual", "ranks", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--steps", type=int, default=100, help="of the usual model, up to an epoch")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), options.rows, options.steps)
        print_header(f"DLRM, {options.rows:,} rows", COLUMNS)
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
