"""Requests like those that cloud-provider-openstack makes for a Service with `externalTrafficPolicy: Local`."""

import pytest
from cloud import Cloud, Json, wait_for
from test_features import ask_udp

pytestmark = [pytest.mark.backend("ovn"), pytest.mark.lengthy]

HEALTH_PORT, CLOSED_PORT = 8002, 9


def test_a_service_with_tcp_and_udp_ports_is_made_in_one_request_and_follows_its_nodes_health(cloud: Cloud) -> None:
    def nodes(node_port: int, health_port: int) -> list[Json]:
        return [cloud.member(node_port) | {"name": "node-1", "monitor_port": health_port}]

    def listener(protocol: str, port: int) -> Json:
        monitor = {"type": "HTTP", "url_path": "/healthz", "http_method": "GET", "expected_codes": "200"}
        pool = {
            "name": protocol,
            "protocol": protocol,
            "lb_algorithm": "ROUND_ROBIN",
            "session_persistence": {"type": "SOURCE_IP"},
            "members": nodes(node_ports[protocol], HEALTH_PORT),
            "healthmonitor": monitor | {"delay": 5, "timeout": 3, "max_retries": 1, "max_retries_down": 3},
        }
        timeouts = {"timeout_client_data": 50000, "timeout_member_connect": 5000, "timeout_tcp_inspect": 0}
        common = {"connection_limit": -1, "allowed_cidrs": ["0.0.0.0/0"], "tags": [name], **timeouts}
        return {"protocol": protocol, "protocol_port": port, "default_pool": pool, **common}

    def health() -> list[str]:
        return [member["operating_status"] for path in pools.values() for member in cloud.demo.get(path)]

    name, node_ports = "kube_service_kubernetes_default_web", {"TCP": 8001, "UDP": 8003}
    lb = cloud.serving(name=name, tags=[name], listeners=[listener("TCP", 80), listener("UDP", 53)])
    pools = {pool["protocol"]: f"lbaas/pools/{pool['id']}/members" for pool in lb["pools"]}
    wait_for("an answer over UDP", lambda: ask_udp(cloud.client, lb["floating_ip"]) == "8003")
    wait_for("the node to pass", lambda: health() == ["ONLINE", "ONLINE"])

    for protocol, path in pools.items():
        cloud.demo.call("PUT", path, {"members": nodes(node_ports[protocol], CLOSED_PORT)})
        cloud.settle(lb)
    wait_for("the node to fail", lambda: health() == ["ERROR", "ERROR"])
    cloud.delete(lb)
