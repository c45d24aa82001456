"""Threads look ids up while another trains."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparseloom as sl
from embedding_support import module_of, train_step

STEPS, IDS_PER_STEP = 40, 2000


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("read", ["lookup", "recorded lookup", "prefetch", "state_dict"])
def test_readers_see_whole_steps(dynamic, read, device):
    rows = 0 if dynamic else STEPS * IDS_PER_STEP
    start = sl.Initializer("constant")
    table = sl.TableConfig(rows, 32, name="t", dynamic=dynamic, initializer=start)
    emb = module_of(table, sl.optim.SGD(1), device)
    batch, done = {"x": torch.arange(IDS_PER_STEP)}, threading.Event()

    def reader():
        while not done.is_set():
            if read == "state_dict":
                state = emb.state_dict()
                assert len(state["t.weight"]) == len(state.get("t.ids", range(rows)))
                continue
            with torch.set_grad_enabled(read == "recorded lookup"):
                found = (next(emb.prefetch([batch]))[1] if read == "prefetch" else emb(batch))["x"]
            assert found.min() == found.max()

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(reader) for _ in range(2)]
        try:
            for step in range(1, STEPS + 1):
                train_step(emb, torch.arange(step * IDS_PER_STEP))
        finally:
            done.set()
        for each in readers:
            each.result()
    assert (emb(batch)["x"] == -STEPS).all()
