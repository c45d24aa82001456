"""What the library shows to its host process, and what it leaves alone."""

import os
import re
import subprocess
import sys

import pytest

from sparseloom._library import LIBRARY_DIR
from support import ROOT


def symbols(kind):
    command = ["nm", "--dynamic", "--demangle", "--just-symbols", kind, "libsparseloom.so"]
    return subprocess.check_output(command, cwd=LIBRARY_DIR, text=True).splitlines()


def test_only_what_a_public_header_names_is_exported():
    headers = " ".join(file.read_text() for file in (ROOT / "csrc/include").rglob("*.h"))
    matches = (re.match(r"sparseloom::([\w:]+)", symbol) for symbol in symbols("--defined-only"))
    exported = {name for match in matches if match for name in match[1].split("::") if name}
    assert "segment_softmax" in exported
    assert exported - set(re.findall(r"\w+", headers)) == set()


def test_the_library_calls_nothing_that_changes_the_whole_process():
    called = {symbol.partition("@")[0] for symbol in symbols("--undefined-only")}
    assert "madvise" in called
    changing = re.compile(r"mallopt|sigaction|signal|(sched|pthread)_set(affinity|sched).*")
    assert list(filter(changing.fullmatch, called)) == []


EMPTY_CACHE = """
import re, torch, sparseloom as sl

def resident_mib():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

matrix, dense = sl.CSR.eye(4096), torch.ones(4096, 4096)
freed, live = matrix @ dense, matrix @ dense
del freed
before = resident_mib()
sl.empty_cache()
assert before - resident_mib() > 60
assert torch.equal(live, dense)
"""


@pytest.mark.parametrize("malloc", [{}, {"MALLOC_MMAP_MAX_": "0"}], ids=["mapped", "on the heap"])
def test_empty_cache_returns_freed_results_and_spares_live_ones(malloc):
    subprocess.run([sys.executable, "-c", EMPTY_CACHE], env=os.environ | malloc, check=True)
