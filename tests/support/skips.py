"""A pytest plugin: under CI=true, a skip fails unless it is about what the test command cannot install."""

import os

import pytest

_ALLOWED = ("real GPU", "only Windows", "shared/layouts", "needs micromamba", "WEIGHTLIFT_TEST_GGUF_PACK")


def _strict(report):
    if report.skipped and os.environ.get("CI") == "true" and not any(why in report.longrepr[2] for why in _ALLOWED):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}; under CI=true, that is a failure"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _strict((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _strict((yield))
