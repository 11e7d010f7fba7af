import os
import re

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or writes the cache of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_something_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_something_is_missing((yield))


def failed_if_something_is_missing(report):
    """CI installs every optional package and program, so there a skip for one is a failure."""
    if os.environ.get("CI") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if re.search("could not import|is not installed", reason):
            report.outcome, report.longrepr = "failed", f"This test must run in CI. {reason}"
    return report
