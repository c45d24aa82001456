"""Launches, waits and streams, as the stand-in for cuda:0 counts them."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import sparseloom as sl
import stand_in
import trainer_support
from rank_pool import RankPool
from sparseloom._versions import BUILT_FOR
from stand_in import capturing, counting
from support import ROOT
from test_cuda import OPS, Operands

PACKAGE = ROOT / "build" / "stand-in"
SAMPLE = [
    "test_stand_in.py",
    "test_cuda.py::test_trainer_learns",
    "test_cuda.py::TestOnGpu::test_float32_matches_the_cpu",
    "test_cuda.py::TestOnGpu::test_embedding_step_matches_the_cpu",
    "embedding/lookup/test_queue.py",
]


@pytest.mark.skipif(stand_in.IS_LOADED or not PACKAGE.is_dir(), reason="needs a build with CUDA")
def test_a_sample_passes_on_the_stand_in():
    if (PACKAGE / "sparseloom/lib" / BUILT_FOR.name).read_text() != BUILT_FOR.read_text():
        pytest.skip("the stand-in is of another build")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", *SAMPLE]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE)}
    result = subprocess.run(
        command, env=environment, cwd=ROOT / "tests/python", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout


def tables(count, group=None, **table):
    names = [f"f{i}" for i in range(count)]
    features = {name: sl.FeatureConfig(sl.TableConfig(50, 8, name=name, **table)) for name in names}
    with torch.device("cuda"):
        return sl.Embedding(features, sl.optim.Adagrad(0.1), process_group=group, print_plan=False)


def batch_for(module, device, form="ids"):
    ids = torch.randint(50, (64,), device=device)
    if form == "bags":
        ids = sl.Bags(ids, torch.arange(65, device=device), torch.rand(64, device=device))
    return dict.fromkeys(module.features, ids)


def counted_step(module, batch, update=None, enqueues=False):
    """The counts of the embeddings alone, after a step to warm up."""
    upstream = [torch.ones(64, 8, device="cuda")] * len(batch)
    for _ in range(2):
        with counting() as counts:
            if enqueues:
                module.enqueue(batch)
            activations = module.dequeue() if enqueues else module(batch)
            torch.autograd.backward(list(activations.values()), upstream)
            (update or module.apply_gradients)()
    return counts


def sharded_waits(group, placement):
    found = []
    for count in (2, 26):
        module = tables(count, group, placement=placement)
        counts = counted_step(module, batch_for(module, "cuda"), enqueues=True)
        found.append((counts.waits, counts.device_waits))
    return found


@pytest.mark.gpu
@pytest.mark.skipif(not stand_in.IS_LOADED, reason="runs on the stand-in")
class TestOnStandIn:
    def test_the_host_cannot_read_its_memory(self):
        program = (
            "import ctypes, torch; x = torch.ones(4, device='cuda')\n"
            "print(x.sum().item(), flush=True); ctypes.string_at(x.data_ptr(), 4)"
        )
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert (result.stdout, result.returncode) == ("4.0\n", -signal.SIGSEGV)

    def test_it_counts_what_torch_does(self):
        with counting() as counts:
            (torch.ones(3).cuda() + 1).nonzero().sum().item()
        assert (counts.launches, counts.waits) == (5, 3)

    @pytest.mark.parametrize("count", [16, 26])
    @pytest.mark.parametrize("form", ["ids", "bags"])
    @pytest.mark.parametrize(("ids_on", "launches"), [("cuda", 14), ("cpu", 15)])
    def test_a_step_never_waits(self, count, form, ids_on, launches):
        module = tables(count)
        counts = counted_step(module, batch_for(module, ids_on, form))
        assert (counts.launches, counts.waits) == (launches, 0)

    def test_the_trainer_waits_no_more_for_more_steps(self, tmp_path, capfd, monkeypatch):
        monkeypatch.chdir(tmp_path)
        project = trainer_support.Project(tmp_path, capfd, torch.device("cuda"))
        for i in range(26):
            project.config["tables"][f"t{i}"] = {"dim": 2}
            project.config["features"][f"f{i}"] = {"column": "user", "table": f"t{i}"}
        project.config["model"][0]["inputs"] = list(project.config["features"])
        waits = []
        for steps in (1, 2, 6):  # The first run also sets the device up.
            with counting() as counts:
                project.train(
                    out=f"run{steps}", max_steps=steps, batch_size=8, clip_norm=1, schedule="cosine"
                )
            waits.append(counts.waits)
        assert waits[1] == waits[2]

    def test_many_tables_take_few_more_launches(self):
        module = tables(130)
        counts = counted_step(module, batch_for(module, "cuda"))
        assert (counts.launches, counts.waits) == (19, 0)

    @pytest.mark.parametrize("rate_on", [None, "cuda"])
    def test_a_schedule_never_waits_and_reaches_the_tables(self, rate_on):
        module = tables(26)
        rate = torch.tensor(1.0, device=rate_on) if rate_on else 1.0
        optimizer = torch.optim.SGD(module.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        module.attach(optimizer)
        batch = dict.fromkeys(module.features, torch.arange(64, device="cuda") % 32)
        optimizer.step()
        scheduler.step()
        before = module.table("f3").clone()
        counts = counted_step(module, batch, optimizer.step)
        assert counts.waits == 0
        assert counts.launches <= 25
        moved = 0.5 * 0.1 * (2 / 4.1**0.5 + 2 / 8.1**0.5)
        torch.testing.assert_close(module.table("f3")[:32], before[:32] - moved)

    def test_a_capture_refuses_what_it_would_freeze(self):
        module = tables(1)
        batch = batch_for(module, "cuda")
        with capturing(), pytest.raises(RuntimeError, match="replay these ids"):
            module(batch_for(module, "cpu"))
        optimizer = torch.optim.SGD(module.parameters(), 1.0)
        module.attach(optimizer)
        with capturing():
            counted_step(module, batch)
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with capturing(), pytest.raises(RuntimeError, match="replay this learning rate"):
            counted_step(module, batch)

    @pytest.mark.parametrize(("placement", "waits"), [("rows", 7), ("replicated", 3)])
    def test_sharded_waits_do_not_grow_with_the_tables(self, placement, waits):
        pool = RankPool(2)
        try:
            assert pool.run(sharded_waits, 2, placement=placement) == [[(waits, 0)] * 2] * 2
        finally:
            pool.stop()

    @pytest.mark.parametrize("op", ["softmax", "add", "sum", "matmul"])
    def test_a_known_pattern_never_waits_and_outlasts_another_stream(self, op):
        operands = Operands("cuda", torch.float32, dim=4, heads=1)
        operands.forward_and_backward(OPS[op])
        with counting() as counts, torch.Stream("cuda"):
            operands.forward_and_backward(OPS[op])
        assert counts.waits == 0
        with counting() as counts:
            del operands.a, operands.b
        assert counts.unsafe_frees == 0

    def test_it_sees_a_tensor_that_does_not_outlast_another_stream(self):
        matrix, x = sl.CSR.eye(3, device="cuda"), torch.ones(3, 2, device="cuda")
        with torch.Stream("cuda"):
            matrix @ x
        with counting() as counts:
            del x
        assert counts.unsafe_frees == 1

    def test_enqueued_ids_outlast_another_stream(self):
        module = tables(2)
        batch = batch_for(module, "cpu", "bags")
        with counting() as counts:
            with torch.Stream("cuda"):
                module.enqueue(batch)
            sum(module.dequeue().values()).sum().backward()
            module.apply_gradients()
        assert counts.unsafe_frees == 0
