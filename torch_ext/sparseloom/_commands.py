"""The commands ``init`` and ``train``, for data in memory."""

import ctypes
import json
import os
import queue
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sparseloom._frames import Path, is_path, on_disk
from sparseloom._run import Run
from sparseloom._training import SAY, WANTS_STOP, checked, library

# Where a config names each kind of rows.
_KEYS = {
    "train": "data.train",
    "valid": "data.valid",
    "test": "data.test",
    "users": "data.log.users",
    "items": "data.log.items",
    "edges": "data.graph.edges",
}


def init(
    data: Any,
    *,
    label: str = "",
    user: str = "",
    item: str = "",
    time: str = "",
    users: Any = None,
    items: Any = None,
    edges: Any = None,
    node: str = "",
    test: Any = None,
    ignore: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    columns: Sequence[str] = (),
    encoding: str = "",
    quick: bool = False,
    set: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A config for the data, as ``sparseloom init`` writes it with the flags of these names.

    Rows are a file, or in memory as for :class:`Run`. The config names no rows that were in memory,
    so give those to :func:`train` again.
    """
    given = {"train": data, "test": test, "users": users, "items": items, "edges": edges}
    names = {"label": label, "user": user, "item": item, "time": time, "node": node}
    lists = {"ignore": ignore, "keep": keep, "columns": columns}
    flags = names | {"encoding": encoding}
    flags |= {k: v if isinstance(v, str) else ",".join(v) for k, v in lists.items()}
    with on_disk(given) as (folder, files):
        source = files.pop("train")
        words = [f"--{name}={value}" for name, value in (flags | files).items() if value]
        words += ["--quick"] * quick + _settings(set)
        config: dict[str, Any] = json.loads(_call(folder, "init", *words, "--", source))
    for name, rows in given.items():
        if rows is not None and not is_path(rows):
            *parents, key = _KEYS[name].split(".")
            section = config
            for parent in parents:
                section = section[parent]
            del section[key]
    return config


def train(
    config: Mapping[str, Any] | Path,
    train: Any = None,
    *,
    valid: Any = None,
    test: Any = None,
    users: Any = None,
    items: Any = None,
    edges: Any = None,
    out: Path | None = None,
    from_run: Path | Run | None = None,
    refit: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    encoding: str = "",
    set: Mapping[str, Any] | None = None,
) -> Run:
    """Trains as ``sparseloom train`` does, into ``runs/model`` by default, and opens the run.

    Rows that are given take the place of the config's. Ctrl-C saves a checkpoint for ``resume``.
    """
    if train is not None and (valid is train or test is train):
        raise ValueError(
            "the training rows cannot be held out too; pass a share, such as valid=0.1"
        )
    given = {"train": train, "valid": valid, "test": test}
    given |= {"users": users, "items": items, "edges": edges}
    shares = {
        _KEYS[k]: given.pop(k) for k in ("valid", "test") if isinstance(given[k], int | float)
    }
    with on_disk(given) as (folder, files):
        if isinstance(config, Mapping):
            # As settings, its paths start from the current folder.
            file, words = os.path.join(folder, "model.json"), _settings(config)
            with open(file, "w") as empty:
                empty.write("{}")
        else:
            file, words = os.fsdecode(config), []
        out = out or os.path.join("runs", os.path.splitext(os.path.basename(file))[0])
        words += _settings({_KEYS[name]: path for name, path in files.items()} | shares)
        former = from_run.folder if isinstance(from_run, Run) else from_run
        flags = {"out": out, "from": former, "encoding": encoding}
        words += [f"--{name}={os.fsdecode(value)}" for name, value in flags.items() if value]
        words += ["--refit"] * refit + ["--resume"] * resume + ["--overwrite"] * overwrite
        _call(folder, "train", *words, *_settings(set), "--", file)
    return Run(out)


def _settings(values: Mapping[str, Any] | None) -> list[str]:
    return [f"--set={k}={json.dumps(v, default=os.fsdecode)}" for k, v in (values or {}).items()]


def _call(folder: str, *arguments: str) -> str:
    """Runs a command on another thread, while this one shows its progress and hears Ctrl-C."""
    words = [b"sparseloom", *map(os.fsencode, arguments)]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words)
    messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    stop = threading.Event()

    def run() -> str:
        try:
            callbacks = SAY(messages.put), WANTS_STOP(stop.is_set)
            return checked(library().sparseloom_call(len(words), argv, *callbacks))
        except ValueError as error:
            raise ValueError(str(error).replace(folder + os.sep, "")) from None
        finally:
            messages.put(None)

    def show() -> None:
        for message in iter(messages.get, None):
            text = message.decode(errors="replace").replace(folder + os.sep, "")
            print(text, end="", file=sys.stderr, flush=True)

    # Training seeds torch's generators, which the caller must get back as they were.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus), ThreadPoolExecutor(1) as thread:
        result = thread.submit(run)
        try:
            show()
        finally:
            stop.set()
    return result.result()
