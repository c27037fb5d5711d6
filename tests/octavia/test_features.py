"""What a tenant can build, with real traffic to a member on another subnet and another host."""

import json
import subprocess
import sys
from subprocess import PIPE

import pytest
from cloud import CLIENT_ADDRESS, HERE, RUN, Refused, https, log_of, run, wait_for
from openstackclient import shell


def cli(cloud, lb, *commands):
    """The `openstack` program's own main function, which saves importing it again for each command."""
    for command in commands:
        assert shell.main(["--os-cloud", "demo", "loadbalancer", *command.split()]) == 0, command
        cloud.settle(lb)


def ask_udp(machine, address):
    return machine.run("bash", "-c", f"exec 3<>/dev/udp/{address}/53; echo hello >&3; timeout 1 head -c 4 <&3 || true")


def notifications(lb):
    lines = [line for line in log_of("driver-agent").splitlines() if f'"loadbalancer_id": "{lb["id"]}"' in line]
    return [line.split("notification.octavia.loadbalancer.")[1].split()[0] for line in lines]


def assert_nothing_is_left(cloud, lb, ports):
    assert cloud.ports(lb) == []
    for kind in ("listeners", "pools"):
        assert cloud.demo.get(f"lbaas/{kind}?loadbalancer_id={lb['id']}") == []
    for host in (cloud.a, cloud.b):
        assert lb["id"] not in host.run("ls", host.records)
        assert lb["id"] not in host.balancers()
        for port in ports:
            assert not host.has_plugged(port["id"])
            assert port["id"][:11] not in host.run("ip", "link")
    assert lb["id"] not in run("ps", "-eww", "-o", "args")


@pytest.mark.once("ovn")
def test_the_cli_builds_http_tls_layer7_and_udp_that_survive_a_failover_and_a_cascade_delete_leaves_nothing(cloud):
    reference = cloud.store_certificate("www.example")
    member = f"--address {cloud.member_address} --subnet-id {cloud.back['id']} --protocol-port"
    openstack = ["openstack", "--os-cloud", "demo", "loadbalancer"]
    create = f"create --provider haproxy_ns --name shop --vip-subnet-id {cloud.inner['id']} -f json"
    lb = json.loads(run(*openstack, *create.split()))
    cloud.settle(lb)
    cli(
        cloud,
        lb,
        "listener create shop --name http --protocol HTTP --protocol-port 80",
        "pool create --name web --listener http --protocol HTTP --lb-algorithm ROUND_ROBIN",
        f"member create web {member} 8001",
        "listener create shop --protocol TERMINATED_HTTPS --protocol-port 443 --default-pool web"
        f" --default-tls-container-ref {reference}",
        "pool create --name api --loadbalancer shop --protocol HTTP --lb-algorithm ROUND_ROBIN",
        f"member create api {member} 8002",
        "l7policy create http --name to-api --action REDIRECT_TO_POOL --redirect-pool api",
        "l7rule create to-api --type PATH --compare-type STARTS_WITH --value /api",
        "listener create shop --name udp --protocol UDP --protocol-port 53",
        "pool create --name dns --listener udp --protocol UDP --lb-algorithm ROUND_ROBIN",
        f"member create dns {member} 8003",
    )
    lb = cloud.show(lb)
    cloud.add_floating_ip(lb)

    def check_traffic():
        cloud.wait_until_serving(lb)
        cloud.wait_for_answer(lb, "8002", "/api/orders")
        cloud.wait_for_https(lb, "www.example")
        for way in cloud.ways_to(lb):
            wait_for("an answer over UDP", lambda way=way: ask_udp(*way) == "8003")

    check_traffic()
    assert (lb["provisioning_status"], lb["operating_status"]) == ("ACTIVE", "ONLINE")
    vip_port = cloud.admin.get(f"ports/{lb['vip_port_id']}")
    assert (vip_port["binding:vif_type"], vip_port["admin_state_up"]) == ("unbound", False)
    ports = cloud.ports(lb)
    assert {port["network_id"] for port in ports} == {cloud.inner["network_id"], cloud.back["network_id"]}

    for _ in range(10):
        cloud.wait_until_serving(lb)
    counted = wait_for("statistics", lambda: (count := cloud.connections(lb)) >= 28 and count)
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    ports += cloud.ports(lb)
    check_traffic()
    wait_for("the totals to go on from where they were", lambda: cloud.connections(lb) >= counted + 8)
    cloud.rename(lb, "shop")

    key = (RUN / "tmp" / "www.example.key").read_text().splitlines()[2]
    for name in ("driver-agent", cloud.a.agent, cloud.b.agent):
        assert key not in log_of(name) and "PRIVATE KEY" not in log_of(name)

    run(*openstack, "delete", "shop", "--cascade")
    cloud.wait_until_deleted(lb)
    assert_nothing_is_left(cloud, lb, ports)
    wait_for("the notifications", lambda: notifications(lb) == ["create.end", "update.end", "delete.end"])


@pytest.mark.once("openvswitch")
def test_batch_updates_health_and_allowed_cidrs_reach_the_host_and_neutron(cloud):
    lb = cloud.serving()
    listener, pool = f"listeners/{lb['listeners'][0]['id']}", f"pools/{lb['pools'][0]['id']}"

    cloud.change(lb, "PUT", f"{pool}/members", {"members": [cloud.member(8002), cloud.member(9)]})
    monitor = {"pool_id": lb["pools"][0]["id"], "type": "HTTP", "delay": 1, "timeout": 5, "max_retries": 1}
    cloud.change(lb, "POST", "healthmonitors", {"healthmonitor": monitor})

    def health():
        members = {each["protocol_port"]: each["operating_status"] for each in cloud.demo.get(f"lbaas/{pool}/members")}
        return members, cloud.demo.get(f"lbaas/{pool}")["operating_status"], cloud.show(lb)["operating_status"]

    wait_for("health to roll up", lambda: health() == ({8002: "ONLINE", 9: "ERROR"}, "DEGRADED", "DEGRADED"))
    cloud.wait_for_answer(lb, "8002")
    # A member that is down keeps nothing from moving.
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    cloud.wait_for_answer(lb, "8002")

    # More than Neutron's default quota of rules.
    many = [f"10.0.{number}.0/24" for number in range(119)]
    rules = cloud.admin.get("security-group-rules")
    for allowed, answers in [(CLIENT_ADDRESS, [None, "8002"]), (cloud.guest_address, ["8002", None])]:
        cloud.change(lb, "PUT", listener, {"listener": {"allowed_cidrs": [*many, f"{allowed}/32"]}})
        assert [machine.curl(f"http://{address}/", timeout=30) for machine, address in cloud.ways_to(lb)] == answers
    assert cloud.admin.get("security-group-rules") == rules

    cloud.change(lb, "DELETE", pool)
    wait_for("the member's port to go", lambda: {it["network_id"] for it in cloud.ports(lb)} == {lb["vip_network_id"]})
    cloud.delete(lb)


@pytest.mark.once("openvswitch")
def test_a_change_of_allowed_cidrs_keeps_the_connections_of_clients_that_stay_allowed(cloud):
    listener = cloud.http_listener() | {"protocol": "TCP", "allowed_cidrs": ["198.51.100.0/24"]}
    lb = cloud.create(listeners=[listener])
    cloud.settle(lb)
    cloud.wait_until_serving(lb)
    script = f"exec 3<>/dev/tcp/{lb['vip_address']}/80; echo; read; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    with subprocess.Popen([*cloud.guest.enter, "bash", "-c", script], stdin=PIPE, stdout=PIPE, text=True) as client:
        client.stdout.readline()
        narrower = {"listener": {"allowed_cidrs": [f"{cloud.guest_address}/32"]}}
        cloud.change(lb, "PUT", f"listeners/{lb['listeners'][0]['id']}", narrower)
        assert client.communicate("\n")[0].endswith("8001")
    cloud.delete(lb)


@pytest.mark.once("openvswitch")
def test_an_on_link_route_a_null_header_and_a_member_network_with_slaac_are_served(cloud):
    routed = cloud.subnet("10.1.0.0/24", host_routes=[{"destination": "10.2.0.0/24", "nexthop": "0.0.0.0"}])
    modes = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
    slaac = cloud.demo.create(
        "subnets", "subnet", network_id=routed["network_id"], ip_version=6, cidr="2001:db8:1::/64", **modes
    )
    listener = cloud.http_listener() | {"insert_headers": {"X-Forwarded-For": None, "X-Forwarded-Port": "true"}}
    idle = [("10.1.0.9", routed), ("2001:db8:1::9", slaac)]
    listener["default_pool"]["members"] += [
        {"address": address, "protocol_port": 80, "weight": 0, "subnet_id": subnet["id"]} for address, subnet in idle
    ]
    lb = cloud.serving(listeners=[listener])
    path = f"listeners/{lb['listeners'][0]['id']}"
    cloud.change(lb, "PUT", path, {"listener": {"insert_headers": {"X-Forwarded-Proto": None}}})
    ports = {port["id"] for port in cloud.ports(lb)}
    cloud.rename(lb, "again")
    assert cloud.demo.get(f"lbaas/{path}")["provisioning_status"] == "ACTIVE"
    host = cloud.a if cloud.a.is_active(lb) else cloud.b
    assert host.status(lb)["refusals"] == [] and {port["id"] for port in cloud.ports(lb)} == ports
    assert "10.2.0.0/24 dev" in host.run("ip", "-n", f"qlbaas-{lb['id']}", "route")
    cloud.delete(lb)


@pytest.mark.once("openvswitch")
def test_zone_flavor_qos_own_groups_and_a_users_port_with_two_vips(cloud):
    flavor = cloud.offer("flavor", "busy", threads=2, max_connections=123, memory_mib=256)
    zone = cloud.offer("availability_zone", "east", compute_zone="zone-b")
    qos = cloud.admin.create("qos/policies", "policy", name="gold", shared=True)
    group = cloud.demo.create("security-groups", "security_group", name="mine")
    for family in ("IPv4", "IPv6"):
        rule = {"security_group_id": group["id"], "direction": "ingress", "ethertype": family}
        cloud.demo.create("security-group-rules", "security_group_rule", **rule)
    second = cloud.demo.create(
        "subnets", "subnet", network_id=cloud.front["network_id"], ip_version=6, cidr="2001:db8::/64", enable_dhcp=False
    )
    run(*"ip -n client address add 2001:db8::250/64 dev eth0 nodad".split())
    fixed_ips = [{"subnet_id": cloud.front["id"]}, {"subnet_id": second["id"], "ip_address": "2001:db8::10"}]
    port = cloud.demo.create("ports", "port", network_id=cloud.front["network_id"], fixed_ips=fixed_ips)

    lb = cloud.create(
        vip_port_id=port["id"],
        vip_subnet_id=cloud.front["id"],
        additional_vips=[{"subnet_id": second["id"]}],
        vip_sg_ids=[group["id"]],
        vip_qos_policy_id=qos["id"],
        flavor_id=flavor["id"],
        availability_zone=zone["name"],
        listeners=[cloud.http_listener()],
    )
    cloud.settle(lb)
    cloud.wait_until_serving(lb)
    cloud.client.wait_for_answer("8001", "http://[2001:db8::10]/")
    (base,) = cloud.base_ports(lb)
    assert (base["binding:host_id"], base["qos_policy_id"]) == ("b", qos["id"])
    assert group["id"] in base["security_groups"]
    configuration = cloud.b.run("cat", f"{cloud.b.records}/{lb['id']}/haproxy.conf")
    assert "nbthread 2" in configuration and "maxconn 123" in configuration

    # Its zone has no other host.
    cloud.fail_over(lb)
    assert cloud.hosts_of(lb) == "b" and "no other host in zone zone-b can take it" in log_of("driver-agent")

    cloud.change(
        lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"vip_qos_policy_id": None, "vip_sg_ids": []}}
    )
    (base,) = cloud.base_ports(lb)
    assert base["qos_policy_id"] is None and group["id"] not in base["security_groups"]

    ports = cloud.ports(lb)
    cloud.delete(lb)
    assert_nothing_is_left(cloud, lb, ports)
    returned = cloud.admin.get(f"ports/{port['id']}")
    assert (returned["device_owner"], returned["binding:host_id"]) == ("", "")
    assert returned["security_groups"] == port["security_groups"] != []


@pytest.mark.once("ovn")
def test_a_users_port_comes_back_as_it_was_after_a_move(cloud):
    groups = [cloud.demo.create("security-groups", "security_group", name=name)["id"] for name in "xy"]
    silver = cloud.admin.create("qos/policies", "policy", name="silver", shared=True)
    fields = {"security_groups": groups, "qos_policy_id": silver["id"], "device_owner": "mine"}
    id = cloud.demo.create("ports", "port", network_id=cloud.inner["network_id"], **fields)["id"]
    before = cloud.lasting_fields(id)

    lb = cloud.create(vip_port_id=id)
    cloud.settle(lb)
    cloud.change(lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"vip_qos_policy_id": None}})
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    lent = cloud.demo.get(f"ports/{id}")
    assert (lent["admin_state_up"], sorted(lent["security_groups"])) == (False, sorted(groups))
    cloud.delete(lb)
    assert cloud.lasting_fields(id) == before


@pytest.mark.once("openvswitch")
def test_vip_network_and_address_with_refusals_in_the_call_and_an_error_that_locks_nothing(cloud):
    where = {"vip_network_id": cloud.front["network_id"], "vip_address": "192.0.2.240"}
    with pytest.raises(Refused, match="501.*SCTP is not supported"):
        cloud.create(**where, listeners=[{"protocol": "SCTP", "protocol_port": 80}])
    # The refused request has given the address back.
    lb = cloud.create(**where, listeners=[cloud.http_listener()])
    with pytest.raises(Refused, match="409"):
        cloud.create(**where)
    cloud.settle(lb)
    cloud.client.wait_for_answer("8001", "http://192.0.2.240/")

    udp = {"loadbalancer_id": lb["id"], "protocol": "UDP", "lb_algorithm": "LEAST_CONNECTIONS"}
    with pytest.raises(Refused, match="501.*LEAST_CONNECTIONS cannot balance UDP"):
        cloud.demo.create("lbaas/pools", "pool", **udp)

    full = cloud.subnet("10.3.0.0/30")
    cloud.demo.create("ports", "port", network_id=full["network_id"])
    members = f"pools/{lb['pools'][0]['id']}/members"
    stray = {"address": "10.3.0.2", "protocol_port": 80, "subnet_id": full["id"]}
    member = cloud.change(lb, "POST", members, {"member": stray})
    assert cloud.demo.get(f"lbaas/{members}/{member['id']}")["provisioning_status"] == "ERROR"
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    cloud.wait_until_serving(lb)
    cloud.change(lb, "DELETE", f"{members}/{member['id']}")
    assert len(cloud.demo.get(f"lbaas/{members}")) == 1
    cloud.delete(lb)


@pytest.mark.backend("ovn")
def test_sni_and_client_certificates_come_from_barbican(cloud):
    default, other, _ = (cloud.store_certificate(name) for name in ("one.example", "two.example", "visitor"))
    visitor = RUN / "tmp" / "visitor"
    listener = cloud.http_listener() | {
        "protocol": "TERMINATED_HTTPS",
        "protocol_port": 443,
        "default_tls_container_ref": default,
        "sni_container_refs": [other],
        "client_authentication": "MANDATORY",
        "client_ca_tls_container_ref": cloud.store_secret(visitor.with_suffix(".crt").read_bytes()),
    }
    lb = cloud.create(listeners=[listener])
    cloud.settle(lb)
    for name in ("one.example", "two.example"):
        cloud.wait_for_https(lb, name, "--cert", f"{visitor}.crt", "--key", f"{visitor}.key")
    assert cloud.guest.curl(*https(lb["vip_address"], "one.example")) is None
    cloud.delete(lb)


@pytest.mark.backend("ovn")
def test_a_sample_of_tempest(cloud, tmp_path):
    sample = "test_load_balancer_(ipv4_create|failover)|test_l7rule_(create|update)"
    assert run(sys.executable, str(HERE / "tempest_suite.py"), str(tmp_path / "results"), sample).endswith("\n4 passed")
