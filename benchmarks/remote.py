"""Peers that need another torch than ours, each in a process and an environment of its own.

``install_peer.sh`` makes the environments. The script ``NAME_peer.py`` has a function for each
work, which takes NumPy arrays and plain values, and returns a step.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / "build" / "peers"
PEERS = {"DGL": "dgl", "FBGEMM": "fbgemm", "MKL": "mkl", "pyg-lib": "pyg_lib"}


@functools.cache
def _process(peer: str) -> "subprocess.Popen[bytes] | None":
    python = ENVIRONMENTS / PEERS[peer] / "bin" / "python"
    if not python.exists():
        print(f"{peer} is not installed, and is left out.", file=sys.stderr)
        return None
    process = subprocess.Popen(
        [python, HERE / f"{PEERS[peer]}_peer.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "DGLBACKEND": "pytorch"},
    )
    atexit.register(process.communicate)
    return process


class RemoteStep:
    """One work of one peer, on one thread. The peer times itself, so that asking it is free."""

    def __init__(self, process: "subprocess.Popen[bytes]", work: str, inputs: Mapping[str, Any]):
        self._process = process
        self._ask("prepare", work, inputs)

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def __call__(self) -> Sequence[Any]:
        """The results of one step, as arrays."""
        return self._ask("results")

    def seconds(self, calls: int) -> float:
        return self._ask("time", calls)


def remote_steps(peers: Sequence[str], work: str, **inputs: Any) -> dict[str, RemoteStep]:
    """Of those peers that are installed. A peer forgets its earlier work."""
    processes = {peer: _process(peer) for peer in peers}
    return {peer: RemoteStep(it, work, inputs) for peer, it in processes.items() if it is not None}


def serve(*works: Callable[..., Callable[[], Any]], as_arrays: Callable[[Any], object]) -> None:
    """The peer's side. ``as_arrays`` converts what a step returns, and is not timed."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    by_name = {work.__name__: work for work in works}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        answer: object = None
        match pickle.load(sys.stdin.buffer):
            case "prepare", work, inputs:
                step = by_name[work](**inputs)
            case ("results",):
                answer = as_arrays(step())
            case "time", calls:
                start = time.perf_counter()
                for _ in range(calls):
                    step()
                answer = time.perf_counter() - start
        pickle.dump(answer, answers)
        answers.flush()
