import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    COPILOTKIT_TELEMETRY_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    PYDANTIC_AI_NO_BANNER="1",
)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.llama", "tests.support.postgres", "tests.support.redis"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips((yield))


def _no_skips(report):
    if report.skipped and os.environ.get("ROUNDEL_FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"Skipped, which CI does not allow: {report.longrepr}"
    return report
