import pytest
from cloud import RUN, Cloud, log_of


@pytest.fixture(scope="session")
def cloud():
    assert (RUN / "octavia-lab").exists(), "these tests run inside the lab: use tests/octavia/run"
    return Cloud()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for name in ("driver-agent", "standby", "lbaas-agent-a", "lbaas-agent-b"):
            report.sections.append((name, "\n".join(log_of(name).splitlines()[-40:])))
    return report
