"""`octavia-haproxy-ns`, capacities, and the provider's metrics and alerts."""

import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

import pytest
from cloud import HERE, RUN, User, log_of, service, wait_for
from command import fleet, results


def by_name(rows):
    return {row["name"]: row for row in rows}


@contextlib.contextmanager
def capacity(host, most):
    usual = host.settings.read_text()
    host.restart_with(f"{usual}capacity = {most}\n")
    yield
    host.restart_with(usual)


@pytest.fixture
def alerts():
    """Gives the names of the alerts whose conditions hold, as a real Prometheus sees them."""

    def query(expression):
        with contextlib.suppress(OSError):
            place = f"http://127.0.0.1:9090/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            with urllib.request.urlopen(place) as answer:
                return json.load(answer)["data"]["result"]
        return []

    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(HERE.parents[1] / "monitoring" / "provider-alerts.yml")],
        "scrape_configs": [{"job_name": "octavia-haproxy-ns", "static_configs": [{"targets": ["127.0.0.1:9877"]}]}],
    }
    (RUN / "prometheus.yml").write_text(json.dumps(settings))
    flags = [f"--config.file={RUN}/prometheus.yml", f"--storage.tsdb.path={RUN}/tmp/prometheus", "--log.level=error"]
    with subprocess.Popen(["prometheus", *flags, "--web.listen-address=127.0.0.1:9090"]) as server:
        try:
            wait_for("a scrape", lambda: query("haproxy_ns_leader == 1"))
            yield lambda: {each["metric"]["alertname"].removeprefix("HaproxyNs") for each in query("ALERTS")}
        finally:
            server.kill()


@pytest.mark.once("openvswitch")
def test_an_operator_looks_moves_drains_and_rebalances(cloud, lb):
    checks = fleet("doctor")
    assert {row["check"] for row in checks if row["result"] == "ok"} >= {"octavia", "roles", "coordination", "hosts"}
    # The lab keeps Neutron's default.
    assert any(row["result"] == "warning" and "quota set --ports -1" in row["detail"] for row in checks)

    flavor = cloud.offer("flavor", "large", size=3, access_log=True)
    large = cloud.serving(name="large\x1b[2J", flavor_id=flavor["id"])
    wait_for("the access log", lambda: "GET / HTTP/1.1" in log_of(cloud.b.agent))
    assert "GET / HTTP" not in log_of(cloud.a.agent)
    assert results(fleet("move", large["id"], "a")) == [(large["id"], "b", "a", "done")]
    assert cloud.hosts_of(large) == "a" and cloud.a.is_active(large)
    rows = by_name(fleet("hosts"))
    assert [rows["a"][key] for key in ("zone", "state", "instances", "load")] == ["zone-a", "up", 2, 4]
    assert [row["role"] for row in rows.values()].count("leader") == 1 and rows["b"]["version"]
    table = fleet("show", large["id"], form="table")
    assert "host=a, role=active" in table and r"large\x1b[2J" in table

    planned = fleet("rebalance", "--dry-run")
    assert results(planned) == [(large["id"], "a", "b", "planned")] and cloud.hosts_of(large) == "a"
    assert results(fleet("rebalance")) == [(large["id"], "a", "b", "done")]
    cloud.wait_until_serving(large)
    cloud.delete(large)

    assert results(fleet("drain", "a")) == [(lb["id"], "a", "b", "done")]
    assert cloud.a.balancers() == set()
    cloud.wait_until_serving(lb)
    (refused,) = fleet("move", lb["id"], "a", status=1)
    assert refused["reason"] == "a is draining"
    assert fleet("drain", "--cancel", "a") == []


@pytest.mark.lengthy
@pytest.mark.backend("openvswitch")
def test_a_full_fleet_says_so_to_the_operator_prometheus_and_the_tenant(cloud, lb, alerts):
    wait_for("no alert", lambda: alerts() == set())
    with capacity(cloud.a, 2), capacity(cloud.b, 1):
        wait_for("the alert", lambda: alerts() == {"ZoneNearlyFull"})
        filler = cloud.create(availability_zone=cloud.offer("availability_zone", "on-b", compute_zone="zone-b")["name"])
        cloud.settle(filler)
        waiting = cloud.create(flavor_id=cloud.offer("flavor", "double", threads=2)["id"])
        assert fleet("show", waiting["id"])["waits_for"] == "no host has room for a size of 2"
        wait_for("the reason", lambda: "has room" in cloud.demo.get(f"ports/{waiting['vip_port_id']}")["description"])
        wait_for("the alert", lambda: "LoadBalancerDown" in alerts())

        assert results(fleet("drain", "--dry-run", "a", status=1)) == [(lb["id"], "a", None, "failed")]
        assert not by_name(fleet("hosts"))["a"]["draining"]
        (stuck,) = fleet("drain", "a", status=1)
        assert (stuck["id"], stuck["reason"]) == (lb["id"], "it stays on a: no other host has room for a size of 1")
        cloud.wait_until_serving(lb)
        wait_for("the alert", lambda: "DrainStuck" in alerts())

        # Room that comes free is used without anyone asking.
        cloud.delete(filler)
        cloud.wait_for_hosts(lb, "b")
        fleet("drain", "--cancel", "a")
        cloud.settle(waiting)
        assert cloud.hosts_of(waiting) == "a" and cloud.demo.get(f"ports/{waiting['vip_port_id']}")["description"] == ""
        cloud.delete(waiting)
    wait_for("the alerts to end", lambda: alerts() == set())


@pytest.mark.lengthy
@pytest.mark.backend("ovn")
def test_a_pair_changes_sides_and_failures_of_a_host_and_the_leader_show(cloud, pair_flavor, alerts):
    def roles():
        return {each["host"]: each["role"] for each in fleet("show", pair["id"])["instances"]}

    pair = cloud.serving(flavor_id=pair_flavor)
    active, standby = (cloud.a, cloud.b) if cloud.a.is_active(pair) else (cloud.b, cloud.a)
    assert results(fleet("move", pair["id"], standby.name)) == [(pair["id"], active.name, standby.name, "done")]
    wait_for("the roles", lambda: roles() == {standby.name: "active", active.name: "standby"})
    cloud.wait_until_serving(pair)

    service("stop", active.agent)
    wait_for("the alerts", lambda: alerts() >= {"HostDown", "PairWithoutStandby"})
    assert by_name(fleet("hosts"))[active.name]["state"] == "stopped"
    # Its instance goes once the time for a restart has passed.
    assert roles() in ({standby.name: "active", active.name: "unknown"}, {standby.name: "active"})
    assert "cannot be told now" in fleet("drain", active.name, status=1, form=None)
    active.start()

    service("stop", "driver-agent")
    wait_for("the alerts", lambda: alerts() == {"NoLeader", "ControllerUnfit"})
    failed = {row["check"]: row["detail"] for row in fleet("doctor", status=1) if row["result"] == "failed"}
    assert list(failed) == ["leader"] and "does octavia-driver-agent run" in failed["leader"]
    service("start", "driver-agent")
    cloud.delete(pair)


@pytest.mark.lengthy
@pytest.mark.backend("ovn")
def test_doctor_names_a_missing_role_a_full_quota_and_a_wrong_broker_or_lock(cloud):
    def failures(settings):
        (RUN / "tmp" / "wrong.conf").write_text(settings)
        rows = fleet("doctor", "--config-file", str(RUN / "tmp" / "wrong.conf"), status=1)
        return {row["check"]: row["detail"] for row in rows if row["result"] == "failed"}

    found = failures("""[DEFAULT]\ntransport_url = rabbit://lab:wrong@198.18.0.1:5672/
[neutron]\nusername = demo\nproject_name = demo
[haproxy_ns]\ncoordination_url = etcd3+http://127.0.0.1:9""")
    assert found.keys() >= {"broker", "roles", "coordination"} and "lacks the role service" in found["roles"]
    assert "wrong" not in found["broker"]

    quota = f"quotas/{User('service').project_id}"
    cloud.admin.call("PUT", quota, {"quota": {"port": cloud.admin.get(f"{quota}/details")["port"]["used"] + 1}})
    found = failures("")
    cloud.admin.call("DELETE", quota)
    assert list(found) == ["quotas"] and "quota set --ports -1" in found["quotas"]
