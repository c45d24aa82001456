"""Jobs of `python -m sparseloom`, whose ranks die, stall, fail, or live on different hosts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from trainer_support import assert_same_run, write_csv

pytestmark = pytest.mark.usefixtures("a_device_for_each_rank")

TRAIN = ["-m", "sparseloom", "train", "config.json", "--resume"]
OUT = "--out=run"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


class Process(subprocess.Popen):
    """Its output goes to files, and it leaves nothing running."""

    def __init__(self, name, command, **variables):
        self.logs = Path(f"{name}.out"), Path(f"{name}.err")
        variables = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", **variables}
        environment = os.environ | {key: str(value) for key, value in variables.items()}
        with self.logs[0].open("w") as stdout, self.logs[1].open("w") as stderr:
            super().__init__(command, stdout=stdout, stderr=stderr, env=environment)

    def __exit__(self, *_):
        if self.poll() is None:
            for pid in [*children_of(self.pid), self.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.wait()

    def said(self):
        return self.logs[1].read_text()

    def ends_with(self, status):
        assert self.wait(PATIENCE) == status, self.said()
        return self.said()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.poll() is None, self.said()
            assert time.monotonic() < deadline, self.said()
            time.sleep(0.001)
        return result


@contextmanager
def ranks_without_a_launcher(size, flags=lambda rank: [OUT]):
    """Nothing but the trainer stops these when one of them fails."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Process(f"rank{rank}", [sys.executable, *TRAIN, *flags(rank)], RANK=rank, **job)
            )
            for rank in range(size)
        ]


def torchrun(*options):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return Process("torchrun", [*TORCHRUN, "--nproc-per-node=2", *address, *options, *TRAIN, OUT])


@pytest.fixture
def endless(project):
    project.config["train"].update(epochs=1_000_000, timeout_seconds=3)
    project.save_config()
    return project


def test_torchrun_carries_on_after_kills_in_a_step_and_in_a_save(project):
    project.config["tables"]["items"]["hash_buckets"] = 100_000
    project.config["train"].update(epochs=3, batch_size=16, checkpoint_steps=20)
    project.train(out="alone")
    shards = project.folder / "run/shards"

    def kill(job, pid, in_a_save):
        """Looks only while the rank is stopped, so that it dies where it was seen."""
        os.kill(pid, signal.SIGSTOP)
        job.until(lambda: Path(f"/proc/{pid}/stat").read_text().split(") ")[1][0] == "T")
        is_there = any(shards.glob(f".draft-{pid}-*")) == in_a_save
        os.kill(pid, signal.SIGKILL if is_there else signal.SIGCONT)
        return is_there

    with torchrun("--max-restarts=2") as job:
        job.until((project.folder / "run/checkpoint.safetensors").exists)
        first = max(children_of(job.pid))
        job.until(lambda: kill(job, first, in_a_save=False))
        job.until(lambda: "resuming after step" in job.said())
        second = max(children_of(job.pid))
        job.until(lambda: any(shards.glob(f".draft-{second}-*")) and kill(job, second, True))
        said = job.ends_with(0)
    assert said.count(f"because rank 1 on {socket.gethostname()} died") == 2
    assert said.count("resuming after step") == 2
    assert said.count("saved in run") == 1
    assert "split by rows" in said
    assert job.logs[0].read_text() == (project.folder / "run/metrics.json").read_text()
    assert not list(shards.glob(".draft-*"))
    assert_same_run(project, "run", "alone", tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", [0, 1])
def test_the_others_name_a_rank_that_dies_or_freezes(endless, victim, blow):
    with ranks_without_a_launcher(3) as ranks:
        ranks[0].until((endless.folder / "run/model.safetensors").exists)
        assert ranks[1].said() == ranks[2].said() == ""
        ranks.pop(victim).send_signal(blow)
        for survivor in ranks:
            assert f"rank {victim} on {socket.gethostname()}" in survivor.ends_with(1)


@pytest.mark.slow
def test_the_others_name_a_rank_that_is_alive_but_stuck(endless):
    endless.train(epochs=1)
    os.remove("run/metrics.jsonl")
    os.mkfifo("run/metrics.jsonl")  # Opening it blocks, as a lost network file system would.
    with ranks_without_a_launcher(3) as ranks:
        for rank in ranks:
            assert f"because rank 0 on {socket.gethostname()} stalled for" in rank.ends_with(1)


@pytest.mark.slow
def test_ranks_wait_for_the_data_for_as_long_as_the_leader_lives(endless):
    os.makedirs("run/cache")
    os.mkfifo("run/cache/rows.cache")
    with ranks_without_a_launcher(2) as (leader, other):
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(15)
        leader.send_signal(signal.SIGSTOP)
        assert f"rank 0 on {socket.gethostname()}" in other.ends_with(1)


@pytest.mark.slow
def test_bad_data_stops_every_rank_with_its_place(endless):
    endless.train_rows[5]["price"] = "cheap"
    write_csv("train.csv", endless.train_rows)
    with ranks_without_a_launcher(2) as ranks:
        for rank in ranks:
            said = rank.ends_with(2)
            assert "because rank 0 on" in said
            assert 'line 7, column "price"' in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([OUT, "--set=train.seed=1"], "train.seed differs from rank 0's"),
        (["--out=other"], "the same folder"),
    ],
)
def test_ranks_must_be_given_the_same(endless, flags, message):
    with ranks_without_a_launcher(2, lambda rank: flags if rank else [OUT]) as ranks:
        said = ranks[0].ends_with(2)
    assert "because rank 1 on" in said
    assert message in said


@pytest.mark.slow
def test_a_mistake_that_all_ranks_find_is_printed_once(project):
    project.config["train"]["epoch"] = 1
    project.save_config()
    with torchrun() as job:
        assert job.ends_with(1).count('did you mean "epochs"') == 1


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_on_all(endless):
    with ranks_without_a_launcher(2) as ranks:
        ranks[0].until((endless.folder / "run/model.safetensors").exists)
        ranks[1].terminate()
        assert ranks[1].ends_with(1) == ""
        step = ranks[0].ends_with(1).split("the checkpoint after step ")[1].split()[0]
    endless.train("--resume", max_steps=int(step) + 1)
    assert f"resuming after step {step}\n" in endless.stderr


@pytest.fixture
def hosts(project):
    """The commands that enter two new network namespaces, which only a veth pair joins."""
    probe = "unshare --net nsenter --net=/proc/self/ns/net ip link add type veth"
    if subprocess.run(probe, shell=True, capture_output=True).returncode != 0:
        pytest.skip("making network namespaces needs unshare, nsenter, ip and CAP_SYS_ADMIN")
    hold = ["unshare", "--net", "sh", "-c", "echo made >&2; exec sleep infinity"]
    with Process("host0", hold) as first, Process("host1", hold) as second:
        for holder in (first, second):
            holder.until(holder.said)
        enter = [["nsenter", f"--target={holder.pid}", "--net"] for holder in (first, second)]
        steps = [(0, f"link add wire0 type veth peer name wire1 netns {second.pid}")]
        for i in range(2):
            steps += [(i, f"address add 192.0.2.{i + 1}/24 dev wire{i}")]
            steps += [(i, f"link set {device} up") for device in (f"wire{i}", "lo")]
        for i, step in steps:
            subprocess.run([*enter[i], "ip", *step.split()], check=True)
        yield enter


@pytest.mark.slow
def test_two_hosts(project, hosts):
    project.config["tables"]["items"]["placement"] = "rows"
    project.train(out="alone")
    job = [*TORCHRUN, "--nnodes=2", "--master-addr=192.0.2.1"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                Process(
                    f"node{i}",
                    [*enter, *job, f"--node-rank={i}", *TRAIN, OUT],
                    GLOO_SOCKET_IFNAME=f"wire{i}",
                )
            )
            for i, enter in enumerate(hosts)
        ]
        for node in nodes:
            node.ends_with(0)
    assert_same_run(project, "run", "alone")
    links = subprocess.check_output([*hosts[1], "ip", "-json", "-stats", "link", "show", "wire1"])
    assert json.loads(links)[0]["stats64"]["tx"]["bytes"] > 10_000
