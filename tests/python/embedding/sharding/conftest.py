"""A test that takes `group` runs on every rank of one, in processes that all tests share."""

import inspect

import pytest

from rank_pool import RankPool


@pytest.fixture(scope="package")
def pool():
    ranks = RankPool(3)
    yield ranks
    ranks.stop()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def group(request, pool):
    """Here, the number of ranks. In their processes, the group."""
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "group" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    size = arguments.pop("group")
    device = pyfuncitem.funcargs.get("device")  # The ranks share it, which Gloo allows.
    pyfuncitem.funcargs["pool"].run(pyfuncitem.function, size, device, **arguments)
    return True
