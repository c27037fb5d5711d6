"""Trees as `database.read` gives them."""

import json
from pathlib import Path

from octavia_haproxy_ns import limits, totals
from octavia_haproxy_ns.tree import Node

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures" / "octavia"
NO_TRAFFIC = dict.fromkeys(totals.COUNTERS, 0)


def fixture(name):
    return json.loads((FIXTURES / name).read_text())


def node(kind, id, *children, status="ACTIVE", **fields):
    unset = {word.partition("=")[0]: None for word in limits.FIELDS[kind].split()}
    return Node(kind, id, status, "OFFLINE", unset | {"admin_state_up": True} | fields, list(children))


def balancer(*children, **fields):
    usual = {
        "provider": "haproxy_ns",
        "project_id": "shop",
        "topology": "SINGLE",
        "vip_network_id": "front",
        "vip_port_id": "vip-port",
        "vip_qos_policy_id": None,
        "vip_sg_ids": [],
        "vips": [{"subnet_id": "front", "ip_address": "192.0.2.10"}],
        "flavor": {},
        "availability_zone": {},
    }
    return node("loadbalancers", "lb", *children, **usual | fields)


def listener(id, *children, **fields):
    usual = {"protocol": "HTTP", "protocol_port": 80, "sni_container_refs": [], "allowed_cidrs": []}
    return node("listeners", id, *children, **usual | {"totals": NO_TRAFFIC} | fields)


def pool(id, *children, **fields):
    usual = {"protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "tls_enabled": False, "session_persistence": None}
    return node("pools", id, *children, **usual | fields)


def member(id, **fields):
    usual = {"address": "203.0.113.5", "protocol_port": 8080, "weight": 1, "backup": False}
    return node("members", id, **usual | fields)


def shop():
    """Has a value in every field that a host reads."""
    tls = {"tls_ciphers": "ECDHE-ECDSA-AES128-GCM-SHA256", "tls_versions": ["TLSv1.2"], "alpn_protocols": ["h2"]}
    rule = {"type": "HEADER", "compare_type": "CONTAINS", "key": "X-Team", "value": "a 'b' #c", "invert": True}
    path = {"type": "PATH", "compare_type": "EQUAL_TO", "key": "unused", "value": "/", "invert": False}
    return balancer(
        listener(
            "secure",
            node(
                "l7policies",
                "moved",
                node("l7rules", "team", **rule),
                node("l7rules", "root", **path),
                action="REDIRECT_PREFIX",
                redirect_prefix="https://new.example",
                redirect_http_code=308,
            ),
            name="Secure",
            protocol="TERMINATED_HTTPS",
            protocol_port=443,
            connection_limit=500,
            default_pool_id="web",
            allowed_cidrs=["198.51.100.0/24"],
            insert_headers={"X-Forwarded-For": "True", "X-Forwarded-Port": "false"},
            timeout_client_data=1000,
            timeout_member_connect=2000,
            timeout_member_data=3000,
            timeout_tcp_inspect=4000,
            default_tls_container_ref="site",
            sni_container_refs=["site"],
            client_authentication="OPTIONAL",
            client_ca_tls_container_ref="authority",
            hsts_max_age=60,
            hsts_include_subdomains=True,
            hsts_preload=False,
            totals=NO_TRAFFIC | {"total_connections": 7, "bytes_in": 700},
            **tls,
        ),
        listener("plain", connection_limit=-1, default_pool_id="old"),
        pool(
            "web",
            member("one", subnet_id="back", weight=5, backup=True, monitor_address="203.0.113.6", monitor_port=81),
            member("stray", subnet_id="full", address="198.51.100.2"),
            member("gone", protocol_port=1, status="PENDING_DELETE"),
            node(
                "healthmonitors",
                "check",
                type="HTTPS",
                delay=5,
                timeout=4,
                max_retries=2,
                max_retries_down=3,
                http_method="HEAD",
                http_version=1.1,
                url_path="/health",
                domain_name="www.example",
                expected_codes="200-204",
            ),
            lb_algorithm="LEAST_CONNECTIONS",
            session_persistence={"type": "APP_COOKIE", "cookie_name": "SID"},
            tls_enabled=True,
            tls_container_ref="site",
            ca_tls_container_ref="authority",
            **tls,
        ),
        pool(
            "dns",
            protocol="UDP",
            session_persistence={"type": "SOURCE_IP", "persistence_timeout": 9, "persistence_granularity": "255.0.0.0"},
        ),
        pool("old", status="PENDING_DELETE"),
        name="shop",
        flavor={
            "loadbalancer_topology": "SINGLE",
            "threads": 2,
            "max_connections": 1000,
            "memory_mib": 64,
            "access_log": True,
        },
    )
