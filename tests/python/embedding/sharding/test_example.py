"""The example, under torchrun."""

import os
import subprocess
import sys

import pytest

from support import ROOT


def final_loss(ranks, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    result = subprocess.run(
        [*launcher, *flags, ROOT / "examples" / "sharded_embedding.py", folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Embedding tables on") == 1
    return float(result.stdout.split()[-1])


@pytest.mark.slow
def test_changing_the_number_of_ranks_changes_nothing(tmp_path):
    changing = [final_loss(ranks, tmp_path / "changing") for ranks in (3, 2)]
    alone = [final_loss(1, tmp_path / "alone") for _ in range(2)]
    assert changing == pytest.approx(alone, abs=1e-4)
    assert alone[1] < alone[0] < 0.56  # which is what the best constant prediction gets
