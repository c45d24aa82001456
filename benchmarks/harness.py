"""Times contenders side by side and prints their ratios."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch


def best_times(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    calls: int = 1,
    pause: float = 0,
) -> dict[str, float]:
    """Each contender's best seconds per call. They take turns, so that noise hits all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    gc.collect()
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            _wait_for_device()
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            _wait_for_device()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def peak_bytes(step: Callable[[], object]) -> int:
    """The most tensor memory that one call holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.nbytes()]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def print_header(title: str, columns: Sequence[str]) -> None:
    """Starts a Markdown table."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds * 1e3:.0f} ms"


COMPARISON_COLUMNS = ("work", "ours", "peer", "peer's time", "ratio", "target")


def print_comparison(work: str, times: Mapping[str, float], target: float | None = None) -> None:
    """One row of COMPARISON_COLUMNS: ``times["ours"]`` against the fastest of the others."""
    peer = min((name for name in times if name != "ours"), key=lambda name: times[name])
    ratio = times[peer] / times["ours"]
    verdict = "" if target is None else f"{target:g}x" + ("" if ratio >= target else ", missed")
    ours, theirs = milliseconds(times["ours"]), milliseconds(times[peer])
    print_row(work, ours, peer, theirs, f"{ratio:.{1 + (ratio < 2)}f}x", verdict)


LIMIT_COLUMNS = ("kernel", "bytes moved", "ours", "a copy that moves as many", "ours / copy")


def print_limit(kernel: str, call: Callable[[], object], moved: int, rounds: int = 7) -> None:
    """One row of LIMIT_COLUMNS. ``moved`` counts what must be read and written, each once."""
    source, target = torch.ones(2, moved // 2, dtype=torch.uint8)
    ours, copy = best_times({"ours": call, "copy": lambda: target.copy_(source)}, rounds).values()
    cells = milliseconds(ours), milliseconds(copy), f"{ours / copy:.1f}x"
    print_row(kernel, f"{moved / 1e6:.0f} MB", *cells)
