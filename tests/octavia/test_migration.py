"""`migrate`, on load balancers that Octavia's own amphora provider has made with its no-op compute driver.

Their ports, groups and rows are real. A namespace on each one's port stands in for the server.
"""

import os
import signal
import subprocess

import pytest
from cloud import HERE, LAB, RUN, Machine, frozen, kill, log_of, run, service, sql, wait_for
from command import COMMAND, fleet, results

AMPHORA = """
defaults
    mode http
    timeout client 5s
    timeout connect 5s
    timeout server 5s
frontend vip
    bind {vip}:80
    http-request return status 200 content-type text/plain string "amphora 8001"
"""


@pytest.fixture(scope="module")
def worker():
    files = ("-keyout", f"{RUN}/tmp/amphorae.key", "-out", f"{RUN}/tmp/amphorae.crt")
    run(*"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=amphorae".split(), *files)
    command = ["python", HERE / "lab" / "amphora_worker.py", "--config-file", RUN / "octavia.conf"]
    with (RUN / "log" / "worker.log").open("a") as log:
        with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process:
            wait_for("the worker", lambda: "Starting V2 consumer" in log_of("worker"))
            yield
            os.killpg(process.pid, signal.SIGKILL)


def amphorae(cloud, lb):
    return [it for it in cloud.admin.get(f"octavia/amphorae?loadbalancer_id={lb['id']}") if it["status"] != "DELETED"]


def on_amphorae(cloud, **fields):
    usual = {"provider": "amphora", "vip_subnet_id": cloud.inner["id"], "listeners": [cloud.http_listener()]}
    lb = cloud.demo.create("lbaas/loadbalancers", "loadbalancer", **usual | fields)
    cloud.settle(lb)
    cloud.add_floating_ip(lb)
    port, name = amphorae(cloud, lb)[0]["vrrp_port_id"], f"amphora-{lb['id'][:8]}"
    cloud.admin.call("PUT", f"ports/{port}", {"port": {"binding:host_id": "c"}})
    run(LAB, "plug", "c", port, name)
    server, device = Machine(name, cloud.c), f"ns-{port[:11]}"
    server.run("ip", "address", "add", f"{lb['vip_address']}/32", "dev", device)
    server.run("ip", "route", "add", "default", "via", cloud.inner["gateway_ip"])
    (RUN / "tmp" / name).write_text(AMPHORA.format(vip=lb["vip_address"]))
    server.run("haproxy", "-D", "-f", str(RUN / "tmp" / name))
    # As its keepalived would.
    announce = f"while arping -q -U -c 1 -I {device} {lb['vip_address']}; do sleep 2; done"
    subprocess.Popen([*server.enter, "sh", "-c", announce])
    cloud.wait_for_answer(lb, "amphora 8001")
    return lb


def everything(cloud):
    objects = cloud.admin.get("ports") + cloud.admin.get("security-groups")
    return {each["id"] for each in objects if each["name"].startswith(("lb-", "octavia-lb-"))}


def identity(cloud, lb):
    shown = cloud.show(lb)
    (floating,) = cloud.demo.get(f"floatingips?port_id={lb['vip_port_id']}")
    kept = ("id", "vip_address", "vip_port_id", "listeners", "pools", "flavor_id")
    return [shown[key] for key in kept], floating["floating_ip_address"]


def check_that_it_is_ours(cloud, lb):
    shown = cloud.show(lb)
    assert (shown["provider"], shown["provisioning_status"]) == ("haproxy_ns", "ACTIVE")
    assert amphorae(cloud, lb) == [] and cloud.admin.get(f"security-groups?name=lb-{lb['id']}") == []
    assert cloud.admin.get("ports?device_owner=compute:nova") == []
    cloud.wait_until_serving(lb)
    cloud.wait_for_status(lb, "ONLINE")


@pytest.mark.once("openvswitch")
def test_a_load_balancer_of_the_amphora_keeps_its_id_addresses_floating_ip_and_totals(cloud, worker):
    before = everything(cloud)
    lb = on_amphorae(cloud)
    known, listener = identity(cloud, lb), lb["listeners"][0]["id"]
    sql(f"INSERT INTO listener_statistics VALUES ('{listener}', 0, 0, 0, 1000000, '{amphorae(cloud, lb)[0]['id']}', 0)")
    assert cloud.connections(lb) == 1_000_000

    with cloud.gaps(lb) as gaps:
        (row,) = fleet("migrate", lb["id"])
    print(f"gaps on the subnet and through the floating IP: {gaps}")
    assert (row["result"], row["to"]) == ("done", cloud.hosts_of(lb))
    check_that_it_is_ours(cloud, lb)
    assert identity(cloud, lb) == known
    wait_for("the new counts", lambda: cloud.connections(lb) > 1_000_000)
    assert cloud.connections(lb) < 1_100_000

    # The amphora's group would have kept clients from a new listener.
    new = {"loadbalancer_id": lb["id"], "protocol": "HTTP", "protocol_port": 81}
    cloud.change(lb, "POST", "listeners", {"listener": new})
    wait_for("the new listener", lambda: "503" in (cloud.guest.curl(f"http://{lb['vip_address']}:81/") or ""))
    cloud.delete(lb)
    assert everything(cloud) - before == set()


@pytest.mark.lengthy
def test_a_pair_is_taken_over_although_the_command_and_the_leader_die(cloud, worker):
    def interrupted_when(what, happened):
        with subprocess.Popen([*COMMAND, "migrate", lb["id"]]) as command:
            wait_for(what, happened, 0.05)
            kill("driver-agent")
            command.kill()

    before = everything(cloud)
    flavor = cloud.offer("flavor", "two amphorae", provider="amphora", loadbalancer_topology="ACTIVE_STANDBY")
    lb = on_amphorae(cloud, flavor_id=flavor["id"])
    known = identity(cloud, lb)
    assert results(fleet("migrate", "--dry-run", lb["id"]))[0][3] == "planned" and cloud.base_ports(lb) == []

    # Without the L2 agents, the instances cannot pass their trial before the interruption.
    with frozen("l2-agent-a", "l2-agent-b"), subprocess.Popen([*COMMAND, "migrate", lb["id"]]) as command:
        wait_for("the first port", lambda: cloud.base_ports(lb))
        command.terminate()
    wait_for("the instances to go", lambda: not cloud.base_ports(lb))
    assert cloud.show(lb)["provider"] == "amphora"

    with frozen("l2-agent-a", "l2-agent-b"):
        interrupted_when("the instances", lambda: lb["id"] in cloud.a.balancers() | cloud.b.balancers())
    service("start", "driver-agent")
    wait_for(
        "them to go", lambda: not cloud.base_ports(lb) and lb["id"] not in cloud.a.balancers() | cloud.b.balancers()
    )
    assert cloud.show(lb)["provider"] == "amphora" and len(amphorae(cloud, lb)) == 2
    cloud.wait_for_answer(lb, "amphora 8001")

    with cloud.gaps(lb) as gaps:
        provider = f"SELECT provider FROM load_balancer WHERE id = '{lb['id']}'"
        interrupted_when("the point of no return", lambda: sql(provider) == "haproxy_ns")
        service("start", "driver-agent")
        assert [row["result"] for row in fleet("migrate", lb["id"])] == ["done"] and cloud.hosts_of(lb) == "ab"
    print(f"gaps on the subnet and through the floating IP: {gaps}")
    check_that_it_is_ours(cloud, lb)
    assert identity(cloud, lb) == known
    cloud.delete(lb)
    assert everything(cloud) - before == set()


@pytest.mark.lengthy
@pytest.mark.backend("ovn")
def test_what_would_be_lost_stops_it_and_the_amphora_serves_on(cloud, worker):
    def refusals():
        reasons = [row["reason"] for row in fleet("migrate", lb["id"], status=1)]
        wait_for("the trial to be cleared away", lambda: not cloud.base_ports(lb))
        assert (cloud.show(lb)["provider"], cloud.lasting_fields(lb["vip_port_id"])) == ("amphora", port)
        cloud.wait_for_answer(lb, "amphora 8001")
        return reasons

    listener = cloud.http_listener()
    listener["default_pool"]["healthmonitor"] = {"type": "TCP", "delay": 1, "timeout": 1, "max_retries": 1}
    listener["default_pool"]["members"].append(cloud.member(8009))
    lb = on_amphorae(cloud, listeners=[listener])
    port = cloud.lasting_fields(lb["vip_port_id"])
    assert "`migrate` takes it over" in fleet("show", lb["id"], status=1, form=None)

    sctp = {"loadbalancer_id": lb["id"], "protocol": "SCTP", "protocol_port": 99}
    sctp = cloud.change(lb, "POST", "listeners", {"listener": sctp})
    (theirs,) = cloud.admin.get(f"security-groups?name=lb-{lb['id']}")
    group = cloud.admin.create("security-groups", "security_group", name="members")
    fields = {"security_group_id": group["id"], "direction": "ingress", "remote_group_id": theirs["id"]}
    rule = cloud.admin.create("security-group-rules", "security_group_rule", **fields)
    unsupported, admitted = refusals()
    assert unsupported.startswith(f"listener {sctp['id']}: SCTP is not supported") and rule["id"] in admitted
    cloud.admin.call("DELETE", f"security-groups/{group['id']}")
    cloud.change(lb, "DELETE", f"listeners/{sctp['id']}")

    # What the health manager would write if only the amphorae could reach the second member.
    sql(f"UPDATE member SET operating_status = 'ONLINE' WHERE pool_id = '{lb['pools'][0]['id']}'")
    (unreached,) = refusals()
    assert "passes the amphorae's checks, but not those from" in unreached

    sql("UPDATE member SET operating_status = 'ERROR' WHERE protocol_port = 8009")
    fleet("migrate", lb["id"])
    cloud.wait_until_serving(lb)
    cloud.delete(lb)
