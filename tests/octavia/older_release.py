"""Octavia's own rolling upgrade. It needs a lab with OCTAVIA_LAB_RELEASE, so `run` names this file."""

import sys
from pathlib import Path

import pytest
from cloud import RUN, Cloud, Host, pid_of, run, service

pytestmark = pytest.mark.last(9)


def runs_in(environment: Path, name: str) -> bool:
    return f"{environment}/lib/" in Path(f"/proc/{pid_of(name)}/maps").read_text()


def test_octavia_is_upgraded_one_service_at_a_time_and_no_instance_is_touched(cloud: Cloud) -> None:
    def instance() -> tuple[list[str], str]:
        processes = Host(cloud.hosts_of(lb)).run("ip", "netns", "pids", f"qlbaas-{lb['id']}")
        return [port["id"] for port in cloud.base_ports(lb)], processes

    link = RUN / "octavia-venv"
    older, newest = link.resolve(), Path(sys.prefix).resolve()
    assert older != newest
    lb = cloud.serving()
    before = instance()
    service("start", "standby")
    link.unlink()
    link.symlink_to(newest)
    run("octavia-db-manage", "--config-file", str(RUN / "octavia.conf"), "upgrade", "head")
    for name in ("standby", "driver-agent", "octavia-api"):
        assert runs_in(older, name)
        service("stop", name)
        cloud.wait_until_serving(lb)
        service("start", name)
        assert runs_in(newest, name)
        cloud.rename(lb, f"after {name}")
    assert instance() == before
    service("stop", "standby")
