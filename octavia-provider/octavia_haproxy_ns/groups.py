"""Security groups: the two that all instances share, and the tenant's own."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from . import Json, neutron

# haproxy's peers, on an instance's own address.
PEERS_PORT = 1023
VRRP = "112"
# Direction, protocol and port. Each rule is made for both families, and the namespace narrows what they admit.
Rule = tuple[str, str | None, int | None]
RULES: dict[str, list[Rule]] = {
    "open": [("egress", None, None), ("ingress", None, None)],
    "peers": [("egress", None, None), ("ingress", VRRP, None), ("ingress", "tcp", PEERS_PORT)],
}


def shared_name(kind: str, deployment: str) -> str:
    return f"haproxy_ns {kind} {deployment}"


def is_open_to_peers(listener: Json) -> bool:
    return bool(listener["protocol_port"] == PEERS_PORT and listener["protocol"] != "UDP")


class Restriction(NamedTuple):
    """The tenant's groups, which alone say who may reach the VIPs."""

    groups: frozenset[str] = frozenset()
    # Why they cannot be put on a port.
    fault: str | None = None

    def __bool__(self) -> bool:
        return bool(self.groups or self.fault)


def restriction(client: neutron.Client, asked_for: frozenset[str], on_vip_port: frozenset[str]) -> Restriction:
    if not asked_for | on_vip_port:
        return Restriction()
    listed = client.find("security_group", id=sorted(asked_for | on_vip_port), fields=["id", "name", "stateful"])
    found = {group["id"]: group for group in listed}
    # Neutron puts that one on every new port, and it would admit no client.
    is_untouched = all(found[id]["name"] == "default" for id in on_vip_port if id in found)
    groups = asked_for if is_untouched else asked_for | on_vip_port
    for id in sorted(groups):
        if id not in found:
            return Restriction(fault=f"the security group {id} does not exist")
        if not found[id].get("stateful", True):
            return Restriction(fault=f"the security group {id} is stateless, and would keep members' answers out")
    return Restriction(groups)


class SharedGroups:
    def __init__(self, client: neutron.Client, deployment: Callable[[], str]) -> None:
        self._client, self._deployment = client, deployment
        self._lock = threading.Lock()
        self._ids: dict[str, str] = {}

    def for_member_port(self) -> list[str]:
        return [self._id("peers")]

    def for_base_port(self, restriction: Restriction) -> list[str]:
        return sorted([self._id("peers"), *restriction.groups]) if restriction else [self._id("open")]

    def forget(self) -> None:
        """For when an operator may have deleted one."""
        with self._lock:
            self._ids.clear()

    def _id(self, kind: str) -> str:
        with self._lock:
            if kind not in self._ids:
                named = {"name": shared_name(kind, self._deployment()), "project_id": self._client.project_id}
                found = self._client.find("security_group", **named) or [self._client.create("security_group", named)]
                group = min(found, key=lambda group: (group["created_at"], group["id"]))
                self._complete(group, RULES[kind])
                self._ids[kind] = group["id"]
            return self._ids[kind]

    def _complete(self, group: Json, rules: list[Rule]) -> None:
        everyone = {"security_group_id": group["id"], "remote_ip_prefix": None, "remote_group_id": None}
        for direction, protocol, port in rules:
            for family in ("IPv4", "IPv6"):
                rule = everyone | {"direction": direction, "ethertype": family, "protocol": protocol}
                rule |= {"port_range_min": port, "port_range_max": port}
                if not any(rule.items() <= present.items() for present in group["security_group_rules"]):
                    self._client.create("security_group_rule", rule)
