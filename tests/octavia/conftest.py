import pytest
from cloud import RUN, Cloud, backend, log_of, wait_for


@pytest.fixture(scope="session")
def cloud():
    assert (RUN / "octavia-lab").exists(), "these tests run inside the lab: use tests/octavia/run"
    return Cloud()


@pytest.fixture(scope="session")
def pair_flavor(cloud):
    return cloud.offer("flavor", "pair", loadbalancer_topology="ACTIVE_STANDBY")["id"]


@pytest.fixture(scope="session")
def balancer(cloud):
    return cloud.serving()


@pytest.fixture
def lb(cloud, balancer):
    """A load balancer that serves from host a, with a floating IP."""
    cloud.move_to(cloud.a, balancer)
    cloud.wait_until_serving(balancer)
    wait_for("b to let go", lambda: balancer["id"] not in cloud.b.balancers())
    return balancer


def pytest_collection_modifyitems(config, items):
    marks = ("backend", "once") if config.getoption("once") else ("backend",)
    others = [item for item in items if any(it.name in marks and it.args[0] != backend() for it in item.iter_markers())]
    if config.getoption("once"):
        others += [item for item in items if item.get_closest_marker("lengthy") and item not in others]
    config.hook.pytest_deselected(items=others)
    items[:] = sorted((item for item in items if item not in others), key=place)


def place(item):
    return marker.args[0] if (marker := item.get_closest_marker("last")) else 0


def pytest_addoption(parser):
    parser.addoption("--once", action="store_true", help="run marked tests under one back end only, and no lengthy one")


def pytest_configure(config):
    config.addinivalue_line("markers", "once(backend): with --once, runs under that back end alone")
    config.addinivalue_line("markers", "lengthy: with --once, does not run")
    config.addinivalue_line("markers", "backend(name): would show nothing new under the other back end")
    config.addinivalue_line("markers", "last(place): leaves the lab changed, so runs after the unmarked ones")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for name in ("driver-agent", "standby", "lbaas-agent-a", "lbaas-agent-b", "lbaas-agent-c"):
            lines = [line[:300] for line in log_of(name).splitlines() if "Quorum queues" not in line]
            report.sections.append((name, "\n".join(lines[-30:])))
    return report
