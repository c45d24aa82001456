"""A table in a file has one writer, and is never resumed from half a step."""

import multiprocessing
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparseloom as sl
from embedding_support import assert_equals, assert_same_bits, module_of, snapshot, train_step
from sparseloom import _writer_lock

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def mapped(path, rows=4, **options):
    """Each step takes 1 from the rows that it touches."""
    start = sl.Initializer("constant")
    table = sl.TableConfig(rows, 16, name="t", path=path, initializer=start, **options)
    return module_of(table, sl.optim.SGD(1))


def write(path, rows, pipe):
    torch.set_num_threads(1)
    emb = mapped(path, rows)
    while steps := pipe.recv():
        for _ in range(steps):
            train_step(emb, torch.arange(rows))
        pipe.send("done")


class Writer:
    """Another process, which trains the table on request."""

    def __init__(self, path, rows=4):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["sparseloom", "torch._dynamo"])
        self.pipe, theirs = context.Pipe()
        script = f"import runpy; runpy.run_path({__file__!r})['write'](*arguments)"
        arguments = script, {"arguments": (path, rows, theirs)}
        self.process = context.Process(target=exec, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.send(1)
        self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def second_writer(path):
    return pytest.raises(RuntimeError, match=f"{re.escape(str(path))} is being written by another")


def test_a_file_is_resumed_and_never_overwritten(device, path):
    def make(dim=3):
        table = sl.TableConfig(9, dim, name="t", path=path, dtype=torch.bfloat16)
        return module_of(table, sl.optim.RowwiseAdagrad(0.1), device)

    emb = make()
    train_step(emb, [1, 2])
    with pytest.raises(ValueError, match="left as it is"):
        make(dim=4)
    assert_same_bits(make(), emb.state_dict())
    assert list(path.parent.iterdir()) == [path]
    stored = pytest.importorskip("safetensors.torch").load_file(path)
    assert torch.equal(stored["weight"], emb.table("t"))


def test_a_second_process_may_read_but_not_write(path):
    early = mapped(path)
    writer = Writer(path)
    reader = mapped(path, frozen=True)
    with second_writer(path):
        mapped(path)
    with second_writer(path):
        train_step(early, [0])
    reader.load_state_dict(snapshot(reader))
    with pytest.raises(RuntimeError, match="is frozen, and loading other rows would overwrite"):
        reader.load_state_dict(snapshot(reader) | {"t.weight": torch.ones(4, 16)})
    assert (reader.table("t") == -1).all()

    writer.kill()
    train_step(mapped(path), [0])
    assert_equals(reader.table("t")[:, 0], [-2, -1, -1, -1])


def test_a_second_module_writes_once_the_first_is_gone(path):
    first = mapped(path)
    train_step(first, [0])
    second, rows = mapped(path), first.table("t")
    with second_writer(path):
        train_step(second, [0])
    first.cycle = [first]
    del first
    second.apply_gradients()
    assert rows[0, 0] == -2


@pytest.mark.parametrize("forks_first", [False, True])
def test_a_forked_child_is_a_second_writer(path, forks_first):
    emb, context = mapped(path), multiprocessing.get_context("fork")
    state, trained = snapshot(emb), context.Event()

    def in_child():
        trained.wait()
        with second_writer(path):
            emb.load_state_dict(state)

    child = context.Process(target=in_child, daemon=True)
    steps = [child.start, lambda: train_step(emb, [0])]
    for step in steps if forks_first else reversed(steps):
        step()
    trained.set()
    child.join(60)
    assert child.exitcode == 0
    train_step(emb, [0])
    assert emb.table("t")[0, 0] == -2


def test_modules_that_make_one_file_at_once_share_it(path):
    def make(seed):
        def slowly(rows):
            time.sleep(0.2)
            rows.fill_(seed)

        return module_of(sl.TableConfig(4, 2, name="t", path=path, initializer=slowly, frozen=True))

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(make, range(3))
    assert all(torch.equal(each.table("t"), first.table("t")) for each in others)
    assert list(path.parent.iterdir()) == [path]


def test_an_initialisation_of_the_whole_model_reaches_only_a_new_file(path):
    def initialise(module):
        if hasattr(module, "weight"):
            torch.nn.init.constant_(module.weight, 3)

    train_step(mapped(path).apply(initialise), [0])
    with pytest.raises(RuntimeError, match="would overwrite the rows that were trained"):
        mapped(path).apply(initialise)
    emb = mapped(path)
    emb.t.weight.data = emb.t.weight.clone()
    assert_equals(emb.t.weight[:, 0], [2, 3, 3, 3])
    emb.t.weight.copy_(torch.ones(16))
    assert (emb.table("t") == 1).all()


def test_a_kill_in_the_middle_of_a_step(path):
    rows = 400_000
    writer = Writer(path, rows)
    column = mapped(path, rows, frozen=True).table("t")[:, 0]
    writer.pipe.send(10**9)
    while True:
        time.sleep(0.003)
        os.kill(writer.process.pid, signal.SIGSTOP)
        time.sleep(0.002)
        if column.min() != column.max():
            break
        os.kill(writer.process.pid, signal.SIGCONT)
    writer.kill()

    message = f"{re.escape(str(path))} may hold part of a step.*accept_interrupted=True"
    for frozen in (False, True):
        with pytest.raises(RuntimeError, match=message):
            mapped(path, rows, frozen=frozen)
    before = column.clone()
    mapped(path, rows, accept_interrupted=True)
    assert torch.equal(mapped(path, rows).table("t")[:, 0], before)


@pytest.mark.parametrize("closes", [False, True])
def test_a_writer_that_went_down_with_its_machine(path, closes, monkeypatch):
    if closes:
        train_step(mapped(path), torch.arange(4))
    else:
        Writer(path).kill()
    another_boot = b"\t" * (_writer_lock.NOTE_BYTES - 1) + b"\n"
    monkeypatch.setattr(_writer_lock, "_note_of_this_boot", lambda: another_boot)
    if closes:
        assert (mapped(path).table("t") == -1).all()
    else:
        with pytest.raises(RuntimeError, match="may hold part of a step"):
            mapped(path)


def test_a_refused_step_leaves_the_file_whole(path):
    emb = mapped(path)
    with pytest.raises(RuntimeError, match="not finite"):
        train_step(emb, [0], torch.nan)
    del emb
    assert not mapped(path).table("t").any()


def test_a_file_that_fails_to_start_leaves_nothing(path):
    with pytest.raises(ZeroDivisionError):
        module_of(sl.TableConfig(4, 2, path=path, initializer=lambda rows: 1 / 0))
    tables = {name: sl.FeatureConfig(sl.TableConfig(4, 2, path=path)) for name in "ab"}
    with pytest.raises(ValueError, match="the same path"):
        sl.Embedding(tables)
    assert not list(path.parent.iterdir())


def test_only_a_load_overwrites_what_was_trained(path):
    emb = mapped(path)
    train_step(emb, [0])
    with pytest.raises(RuntimeError, match="would erase"):
        emb.reset_parameters()
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        torch.func.functional_call(emb, {"t.weight": torch.ones(4, 16)}, ({"x": torch.tensor(0)},))
    del emb
    with torch.device("meta"):
        table = sl.TableConfig(4, 16, name="t", path=path)
        emb = sl.Embedding({"x": sl.FeatureConfig(table)})
    emb.to_empty(device="cpu").reset_parameters()
    assert_equals(emb.table("t")[:, 0], [-1, 0, 0, 0])
