import re
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import sparseloom as sl
import stand_in

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)][: 1 + torch.cuda.is_available()]


def pytest_collection_modifyitems(items):
    if stand_in.IS_LOADED:
        stand_in.skip_what_it_cannot_do(items)


@pytest.fixture(params=DEVICES)
def device(request):
    yield torch.device(request.param)
    sl.check()  # Or a deferred error would fail the next test.


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell's background job starts with SIGINT ignored, and tests of it would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def traced_product_of_matrices(request):
    names = r"compiled-product|(compile|strict export)-A @ B|dynamic_sizes.*matmul by a sparse"
    if torch.__version__ < "2.14" and re.search(names, request.node.name):
        pytest.skip("before 2.14, torch cannot trace the operator @ between two objects of ours")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets the number of threads for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
