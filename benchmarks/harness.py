"""Times contenders side by side and prints their ratios."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from remote import RemoteStep

# The forms of a peer that trains a whole model, and whether its layers are compiled in them.
FORMS = {"eager": False, "compiled": True}


def best_times(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    calls: int = 1,
) -> dict[str, float]:
    """Each contender's best seconds per call. They take turns, so that noise hits all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    gc.collect()
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            best[name] = min(best[name], _seconds(contender, calls) / calls)
    return best


def _seconds(contender: Callable[[], object], calls: int) -> float:
    if isinstance(contender, RemoteStep):
        return contender.seconds(calls)
    _wait_for_device()
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    _wait_for_device()
    return time.perf_counter() - start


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


def as_ratio(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 2)}f}x"


COMPARISON_COLUMNS = ("work", "ours", "fastest peer", "its time", "ratio", "ratios to the others")


def print_comparison(work: str, times: Mapping[str, float]) -> None:
    """One row of COMPARISON_COLUMNS. Names that differ only after a comma are one peer."""
    ratios: dict[str, tuple[str, str]] = {}
    for name in sorted(times.keys() - {"ours"}, key=times.__getitem__):
        ratios.setdefault(name.partition(",")[0], (name, as_ratio(times[name] / times["ours"])))
    (peer, ratio), *others = ratios.values()
    rest = "; ".join(" ".join(other) for other in others)
    print_row(work, milliseconds(times["ours"]), peer, milliseconds(times[peer]), ratio, rest)


LIMIT_COLUMNS = ("kernel", "bytes moved", "ours", "a copy that moves as many", "ours / copy")


def print_limit(kernel: str, call: Callable[[], object], moved: int, rounds: int = 7) -> None:
    """One row of LIMIT_COLUMNS. ``moved`` counts what must be read and written, each once."""
    source, target = torch.ones(2, moved // 2, dtype=torch.uint8)
    ours, copy = best_times({"ours": call, "copy": lambda: target.copy_(source)}, rounds).values()
    cells = milliseconds(ours), milliseconds(copy), f"{ours / copy:.1f}x"
    print_row(kernel, f"{moved / 1e6:.0f} MB", *cells)
