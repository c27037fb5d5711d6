"""What a tenant can build, with real traffic to a member on another subnet and, for host a, another host."""

import base64
import json
import sys

import pytest
from cloud import CLIENT_ADDRESS, HERE, RUN, Refused, log_of, run, wait_for
from openstackclient import shell


def cli(cloud, lb, *commands):
    """The `openstack` program's own main function, which saves importing it again for each command."""
    for command in commands:
        assert shell.main(["--os-cloud", "demo", "loadbalancer", *command.split()]) == 0, command
        cloud.settle(lb)


def store_certificate(cloud, name):
    """Gives the reference of a new self-signed certificate in Barbican. Its files are named after it."""
    key, certificate, bundle = (str(RUN / "tmp" / f"{name}.{suffix}") for suffix in ("key", "crt", "p12"))
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
    run(*new, "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-keyout", key, "-out", certificate)
    run("openssl", "pkcs12", "-export", "-passout", "pass:", "-inkey", key, "-in", certificate, "-out", bundle)
    with open(bundle, "rb") as file:
        return store_secret(cloud, file.read())


def store_secret(cloud, payload):
    encoding = {"payload_content_type": "application/octet-stream", "payload_content_encoding": "base64"}
    return cloud.demo.call("POST", "secrets", {"payload": base64.b64encode(payload).decode(), **encoding})


def https(lb, name):
    resolve = f"{name}:443:{lb['vip_address']}"
    return "--cacert", str(RUN / "tmp" / f"{name}.crt"), "--resolve", resolve, f"https://{name}/"


def ask_udp(lb):
    ask = f"exec 3<>/dev/udp/{lb['vip_address']}/53; echo hello >&3; timeout 2 head -c 4 <&3 || true"
    return run("ip", "netns", "exec", "client", "bash", "-c", ask)


def openings(cloud, lb):
    (group,) = cloud.admin.get(f"ports/{lb['vip_port_id']}")["security_groups"]
    rules = cloud.admin.get(f"security-group-rules?security_group_id={group}&direction=ingress")
    return {(rule["protocol"], rule["port_range_min"], rule["remote_ip_prefix"]) for rule in rules}


def assert_nothing_is_left(cloud, lb, ports):
    assert cloud.ports(lb) == []
    assert cloud.admin.get(f"security-groups?name=haproxy-ns-{lb['id']}") == []
    for kind in ("listeners", "pools"):
        assert cloud.demo.get(f"lbaas/{kind}?loadbalancer_id={lb['id']}") == []
    for host in (cloud.a, cloud.b):
        assert lb["id"] not in host.run("ls", host.records)
        assert lb["id"] not in host.balancers()
        for port in ports:
            assert not host.has_plugged(port["id"])
            assert port["id"][:11] not in host.run("ip", "link")
    assert lb["id"] not in run("ps", "-eww", "-o", "args")


def test_the_cli_builds_http_tls_layer7_and_udp_that_survive_a_failover_and_a_cascade_delete_leaves_nothing(cloud):
    reference = store_certificate(cloud, "www.example")
    member = f"--address {cloud.member_address} --subnet-id {cloud.back['id']} --protocol-port"
    openstack = ["openstack", "--os-cloud", "demo", "loadbalancer"]
    create = f"create --provider haproxy_ns --name shop --vip-subnet-id {cloud.front['id']} -f json"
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

    def check_traffic():
        cloud.wait_until_serving(lb)
        cloud.wait_for_answer("8002", f"http://{lb['vip_address']}/api/orders")
        cloud.wait_for_answer("8001", *https(lb, "www.example"))
        wait_for("an answer over UDP", lambda: ask_udp(lb) == "8003")

    check_traffic()
    assert (lb["provisioning_status"], lb["operating_status"]) == ("ACTIVE", "ONLINE")
    assert openings(cloud, lb) == {("tcp", 80, "0.0.0.0/0"), ("tcp", 443, "0.0.0.0/0"), ("udp", 53, "0.0.0.0/0")}
    ports = cloud.ports(lb)
    assert {port["network_id"] for port in ports} == {cloud.front["network_id"], cloud.back["network_id"]}

    def connections():
        return cloud.demo.get(f"lbaas/loadbalancers/{lb['id']}/stats")["total_connections"]

    for _ in range(20):
        cloud.wait_until_serving(lb)
    counted = wait_for("statistics", lambda: (count := connections()) >= 24 and count)
    cloud.move_to(cloud.b if cloud.host_of(lb) == "a" else cloud.a, lb)
    check_traffic()
    wait_for("the totals to go on from where they were", lambda: connections() >= counted + 4)

    key = (RUN / "tmp" / "www.example.key").read_text().splitlines()[2]
    for name in ("driver-agent", cloud.a.agent, cloud.b.agent):
        assert key not in log_of(name) and "PRIVATE KEY" not in log_of(name)

    run(*openstack, "delete", "shop", "--cascade")
    cloud.wait_until_deleted(lb)
    assert_nothing_is_left(cloud, lb, ports)


def test_batch_updates_health_and_allowed_cidrs_reach_the_host_and_neutron(cloud):
    lb = cloud.create(listeners=[cloud.http_listener()])
    cloud.settle(lb)
    cloud.wait_until_serving(lb)
    listener, pool = f"listeners/{lb['listeners'][0]['id']}", f"pools/{lb['pools'][0]['id']}"

    cloud.change(lb, "PUT", f"{pool}/members", {"members": [cloud.member(8002), cloud.member(9)]})
    monitor = {"pool_id": lb["pools"][0]["id"], "type": "HTTP", "delay": 1, "timeout": 5, "max_retries": 1}
    cloud.change(lb, "POST", "healthmonitors", {"healthmonitor": monitor})

    def health():
        members = {each["protocol_port"]: each["operating_status"] for each in cloud.demo.get(f"lbaas/{pool}/members")}
        return members, cloud.demo.get(f"lbaas/{pool}")["operating_status"], cloud.show(lb)["operating_status"]

    wait_for("health to roll up", lambda: health() == ({8002: "ONLINE", 9: "ERROR"}, "DEGRADED", "DEGRADED"))
    cloud.wait_for_answer("8002", f"http://{lb['vip_address']}/")

    cloud.change(lb, "PUT", listener, {"listener": {"allowed_cidrs": [f"{CLIENT_ADDRESS}/32"]}})
    assert openings(cloud, lb) == {("tcp", 80, f"{CLIENT_ADDRESS}/32")}
    cloud.wait_for_answer("8002", f"http://{lb['vip_address']}/")

    cloud.change(lb, "DELETE", pool)
    assert [port["id"] for port in cloud.ports(lb)] == [lb["vip_port_id"]]
    cloud.change(lb, "DELETE", listener)
    assert openings(cloud, lb) == set()
    cloud.delete(lb)


def test_zone_flavor_qos_own_groups_and_a_users_port_with_two_vips(cloud):
    def offer(kind, path, **metadata):
        data = {"name": kind, "provider_name": "haproxy_ns", f"{kind}_data": json.dumps(metadata)}
        profile = cloud.admin.create(
            f"lbaas/{path}profiles", f"{kind}_profile" if "_" in kind else "flavorprofile", **data
        )
        return cloud.admin.create(f"lbaas/{path}s", kind, name=kind, **{f"{kind}_profile_id": profile["id"]})

    flavor = offer("flavor", "flavor", threads=2, max_connections=123, memory_mib=256)
    zone = offer("availability_zone", "availabilityzone", compute_zone="zone-b")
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
        additional_vips=[{"subnet_id": second["id"]}],
        vip_sg_ids=[group["id"]],
        vip_qos_policy_id=qos["id"],
        flavor_id=flavor["id"],
        availability_zone=zone["name"],
        listeners=[cloud.http_listener()],
    )
    cloud.settle(lb)
    cloud.wait_until_serving(lb)
    cloud.wait_for_answer("8001", "http://[2001:db8::10]/")
    bound = cloud.admin.get(f"ports/{port['id']}")
    assert (bound["binding:host_id"], bound["qos_policy_id"], bound["security_groups"]) == (
        "b",
        qos["id"],
        [group["id"]],
    )
    configuration = cloud.b.run("cat", f"{cloud.b.records}/{lb['id']}/haproxy.conf")
    assert "nbthread 2" in configuration and "maxconn 123" in configuration

    # Its zone has no other host.
    cloud.admin.call("PUT", f"lbaas/loadbalancers/{lb['id']}/failover")
    cloud.settle(lb)
    assert cloud.host_of(lb) == "b"

    cloud.change(
        lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"vip_qos_policy_id": None, "vip_sg_ids": []}}
    )
    assert cloud.admin.get(f"ports/{port['id']}")["qos_policy_id"] is None
    assert openings(cloud, lb) == {("tcp", 80, "0.0.0.0/0"), ("tcp", 80, "::/0")}

    ports = cloud.ports(lb)
    cloud.delete(lb)
    assert_nothing_is_left(cloud, lb, ports)
    returned = cloud.admin.get(f"ports/{port['id']}")
    assert (returned["device_owner"], returned["binding:host_id"]) == ("", "")
    assert returned["security_groups"] == port["security_groups"] != []


def test_a_users_port_comes_back_as_it_was_after_a_move_but_for_what_was_deleted(cloud):
    kept, dropped = (cloud.demo.create("security-groups", "security_group", name=name)["id"] for name in "kd")
    silver = cloud.admin.create("qos/policies", "policy", name="silver", shared=True)
    fields = {"security_groups": [kept, dropped], "qos_policy_id": silver["id"], "admin_state_up": False}
    id = cloud.demo.create("ports", "port", network_id=cloud.front["network_id"], device_owner="mine", **fields)["id"]
    before = cloud.lasting_fields(id)

    lb = cloud.create(vip_port_id=id)
    cloud.settle(lb)
    cloud.change(lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"vip_qos_policy_id": None}})
    cloud.move_to(cloud.b if cloud.host_of(lb) == "a" else cloud.a, lb)
    lent = cloud.demo.get(f"ports/{id}")
    assert (lent["admin_state_up"], lent["qos_policy_id"], "binding:profile" in lent) == (True, None, False)
    cloud.demo.call("DELETE", f"security-groups/{dropped}")
    cloud.delete(lb)
    assert cloud.lasting_fields(id) == before | {"security_groups": [kept]}


def test_vip_network_and_address_with_refusals_in_the_call_and_an_error_that_locks_nothing(cloud):
    where = {"vip_network_id": cloud.front["network_id"], "vip_address": "192.0.2.240"}
    with pytest.raises(Refused, match="501.*SCTP is not supported"):
        cloud.create(**where, listeners=[{"protocol": "SCTP", "protocol_port": 80}])
    # The refused request has given the address back.
    lb = cloud.create(**where, listeners=[cloud.http_listener()])
    with pytest.raises(Refused, match="409"):
        cloud.create(**where)
    cloud.settle(lb)
    cloud.wait_for_answer("8001", "http://192.0.2.240/")

    udp = {"loadbalancer_id": lb["id"], "protocol": "UDP", "lb_algorithm": "LEAST_CONNECTIONS"}
    with pytest.raises(Refused, match="501.*LEAST_CONNECTIONS cannot balance UDP"):
        cloud.demo.create("lbaas/pools", "pool", **udp)

    full = cloud.subnet("198.51.100.0/30")
    cloud.demo.create("ports", "port", network_id=full["network_id"])
    members = f"pools/{lb['pools'][0]['id']}/members"
    stray = {"address": "198.51.100.2", "protocol_port": 80, "subnet_id": full["id"]}
    member = cloud.change(lb, "POST", members, {"member": stray})
    assert cloud.demo.get(f"lbaas/{members}/{member['id']}")["provisioning_status"] == "ERROR"
    cloud.wait_until_serving(lb)
    cloud.change(lb, "DELETE", f"{members}/{member['id']}")
    assert len(cloud.demo.get(f"lbaas/{members}")) == 1
    cloud.delete(lb)


def test_sni_and_client_certificates_come_from_barbican(cloud):
    default, other, _ = (store_certificate(cloud, name) for name in ("one.example", "two.example", "visitor"))
    visitor = RUN / "tmp" / "visitor"
    listener = cloud.http_listener() | {
        "protocol": "TERMINATED_HTTPS",
        "protocol_port": 443,
        "default_tls_container_ref": default,
        "sni_container_refs": [other],
        "client_authentication": "MANDATORY",
        "client_ca_tls_container_ref": store_secret(cloud, visitor.with_suffix(".crt").read_bytes()),
    }
    lb = cloud.create(listeners=[listener])
    cloud.settle(lb)
    for name in ("one.example", "two.example"):
        cloud.wait_for_answer("8001", "--cert", f"{visitor}.crt", "--key", f"{visitor}.key", *https(lb, name))
    assert cloud.curl(*https(lb, "one.example")) is None
    cloud.delete(lb)


def test_a_sample_of_tempest(cloud, tmp_path):
    sample = "test_load_balancer_(ipv4_create|failover)|test_l7rule_(create|update)"
    assert run(sys.executable, str(HERE / "tempest_api.py"), str(tmp_path / "results"), sample).endswith("\n4 passed")
