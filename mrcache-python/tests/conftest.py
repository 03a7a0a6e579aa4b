import os

import pytest
from rig import Ledger, wait_until_cached

import mrcache


@pytest.fixture(autouse=True)
def _libraries_are_searched():
    wait_until_cached()


@pytest.fixture
def ledger():
    return Ledger()


@pytest.fixture
def cache(ledger):
    with mrcache.Cache(ledger.register, ledger.deregister) as cache:
        yield cache
    assert not ledger.live


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report
