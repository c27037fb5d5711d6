"""A load balancer's ports and security group. Every method can be repeated after dying half way."""

import ipaddress
from typing import Any, NamedTuple

from . import Json, neutron
from .needs import Needs, Opening, Port, Wiring, everyone_in

# Neutron allows a second binding, and so cuts off the old host, only for an owner that starts with "compute:".
VIP_OWNER = "compute:haproxy_ns"
# A VIP port that the user made. It is given back, not deleted.
LENT_OWNER = "compute:haproxy_ns_lent"
MEMBER_OWNER = "compute:haproxy_ns_member"
# Not a bare UUID, or Neutron would tell Nova about the port.
DEVICE = "lb-"
GROUP = "haproxy-ns-"
# A failover request changes nothing in Octavia's database, so it is noted in the group's description, which lasts
# and which the tenant cannot write.
LEAVE = "Asked to move away from "
HOST = "binding:host_id"


class BindingFailed(Exception):
    """The host has no working L2 agent, or does not reach the network."""


class VipPort(NamedTuple):
    # The tenant can rewrite this, so only the database may say whose port it is.
    claimed_for: str
    # Empty if it is not bound.
    host: str


class Network:
    def __init__(self, client: neutron.Client) -> None:
        self._client = client

    def port(self, id: str) -> Json:
        return self._client.show("port", id)

    def create_vip_port(self, id: str, project_id: str, network_id: str, vips: list[Json]) -> Json:
        fields = {
            "name": f"octavia-lb-{id}",
            "project_id": project_id,
            "network_id": network_id,
            "fixed_ips": [{key: vip[key] for key in ("subnet_id", "ip_address") if vip.get(key)} for vip in vips],
            "device_owner": VIP_OWNER,
            "device_id": DEVICE + id,
            "security_groups": [],
        }
        return self._client.create("port", fields)

    def prepare(self, needs: Needs) -> Wiring:
        """Makes everything but the bindings and the group's rules match the needs. It deletes nothing."""
        vip = self.port(needs.vip_port_id)
        if vip["device_id"] not in ("", DEVICE + needs.id):
            raise neutron.Error(403, "", f"the VIP port is in use by device {vip['device_id']}")
        group = next(iter(self._groups(needs.id)), None)
        if group is None:
            group = self._client.create("security_group", {"name": GROUP + needs.id})

        wanted: Json = {
            "admin_state_up": True,
            "device_id": DEVICE + needs.id,
            "device_owner": VIP_OWNER if vip["device_owner"] == VIP_OWNER else LENT_OWNER,
            "qos_policy_id": needs.qos_policy_id,
        }
        if vip.get("port_security_enabled", True):
            wanted["security_groups"] = sorted(needs.own_groups or [group["id"]])
        vip["security_groups"].sort()
        if changes := {key: value for key, value in wanted.items() if vip.get(key) != value}:
            vip = self._client.update("port", vip["id"], changes)

        for subnet, address in needs.vips:
            if not any(
                fixed["subnet_id"] == subnet and neutron.is_address(fixed, address) for fixed in vip["fixed_ips"]
            ):
                raise neutron.Error(404, "", f"the VIP port no longer has the address {address}")
        wiring = Wiring(needs, [self._describe(vip, needs.vips)], group["id"])
        if group["description"].startswith(LEAVE):
            wiring.asked_to_leave = group["description"].removeprefix(LEAVE)
        self._prepare_member_ports(wiring)
        return wiring

    def _prepare_member_ports(self, wiring: Wiring) -> None:
        needs = wiring.needs
        present: dict[str, Json] = {}
        ours = {"device_id": DEVICE + needs.id, "device_owner": MEMBER_OWNER, "project_id": self._client.project_id}
        for port in self._client.find("port", **ours):
            subnet = next((fixed["subnet_id"] for fixed in port["fixed_ips"]), None)
            if subnet in needs.member_subnets and subnet not in present:
                present[subnet] = port
            else:
                wiring.spare_ports.add(port["id"])
        for subnet in sorted(needs.member_subnets):
            try:
                port = present.get(subnet) or self._create_member_port(ours, subnet, wiring.group_id)
            except neutron.Error as error:
                if not error.is_final:
                    raise
                wiring.unreachable[subnet] = f"no port on subnet {subnet}: {error}"
                continue
            address = next(fixed["ip_address"] for fixed in port["fixed_ips"] if fixed["subnet_id"] == subnet)
            wiring.ports.append(self._describe(port, ((subnet, address),)))

    def delete_spare_ports(self, wiring: Wiring, in_use: list[str]) -> None:
        for id in wiring.spare_ports.difference(in_use):
            self._client.delete("port", id)
            wiring.spare_ports.remove(id)

    def _create_member_port(self, ours: Json, subnet_id: str, group_id: str) -> Json:
        network = self._client.show("network", self._client.show("subnet", subnet_id)["network_id"])
        fields = {
            "name": f"octavia-{ours['device_id']}-members",
            "network_id": network["id"],
            "fixed_ips": [{"subnet_id": subnet_id}],
            "security_groups": [group_id] if network.get("port_security_enabled", True) else [],
        }
        return self._client.create("port", ours | fields)

    def _describe(self, port: Json, addresses: tuple[tuple[str, str], ...]) -> Port:
        def describe(subnet_id: str, address: str) -> Json:
            subnet = self._client.show("subnet", subnet_id)
            return {
                "cidr": f"{address}/{ipaddress.ip_network(subnet['cidr']).prefixlen}",
                "gateway": subnet["gateway_ip"],
                "host_routes": subnet["host_routes"],
            }

        details = {
            "id": port["id"],
            "mac": port["mac_address"],
            "mtu": self._client.show("network", port["network_id"]).get("mtu"),
            "addresses": [describe(*address) for address in addresses],
        }
        host = port[HOST] if _is_bound(port) else None
        if host and port["status"] == "ACTIVE":
            self._drop_other_bindings(port["id"], host, self._bindings(port["id"]))
            return Port(port["id"], details, host, is_wired=True)
        return Port(port["id"], details, host, is_wired=False, may_be_half_moved=host is not None)

    def open(self, wiring: Wiring, openings: frozenset[Opening]) -> None:
        """Makes these the group's only ingress rules."""
        if wiring.openings == openings:
            return
        ours = {"security_group_id": wiring.group_id, "direction": "ingress"}
        missing = set(openings)
        for rule in self._client.find("security_group_rule", **ours):
            source = rule["remote_ip_prefix"] or everyone_in(int(rule["ethertype"][-1]))
            opening = Opening(rule["protocol"], rule["port_range_min"], source)
            if opening in missing and rule["port_range_max"] == opening.port:
                missing.remove(opening)
            else:
                self._client.delete("security_group_rule", rule["id"])
        rules = [
            ours
            | {
                "ethertype": f"IPv{ipaddress.ip_network(source).version}",
                "protocol": protocol,
                "port_range_min": port,
                "port_range_max": port,
                "remote_ip_prefix": source,
            }
            for protocol, port, source in sorted(missing)
        ]
        if rules:
            self._client.request("POST", "security-group-rules", {"security_group_rules": rules})
        wiring.openings = openings

    def bind(self, port: Port, host: str) -> None:
        if port.host == host and not port.may_be_half_moved:
            return
        if port.host is not None:
            self._move(port, host)
        elif not _is_bound(self._client.update("port", port.id, {HOST: host})):
            raise BindingFailed(f"Neutron cannot bind port {port.id} to {host}")
        port.host, port.is_wired, port.may_be_half_moved = host, False, False

    def _move(self, port: Port, host: str) -> None:
        """Unlike a change of binding:host_id, this makes the old host's L2 agent take the port off its bridge."""
        path = f"ports/{port.id}/bindings"
        # Neutron's time is most of a failover's, so it is not asked what is known.
        bindings = self._bindings(port.id) if port.may_be_half_moved else {str(port.host): "ACTIVE"}
        if host not in bindings:
            try:
                self._client.request("POST", path, {"binding": {"host": host}})
            except neutron.Error as error:
                if error.kind != "PortBindingError":
                    raise
                raise BindingFailed(f"Neutron cannot bind port {port.id} to {host}") from error
        if bindings.get(host) != "ACTIVE":
            self._client.request("PUT", f"{path}/{host}/activate")
        self._drop_other_bindings(port.id, host, bindings, always_touch=True)

    def _bindings(self, port_id: str) -> dict[str, str]:
        found = self._client.request("GET", f"ports/{port_id}/bindings")["bindings"]
        return {binding["host"]: binding["status"] for binding in found}

    def _drop_other_bindings(self, id: str, host: str, bindings: dict[str, str], always_touch: bool = False) -> None:
        others = bindings.keys() - {host}
        for other in others:
            self._client.request("DELETE", f"ports/{id}/bindings/{other}")
        if others or always_touch:
            # Until the port is updated, L2 agents remember the other binding and skip the port as migrating.
            self._client.update("port", id, {"admin_state_up": True})

    def refresh_wired(self, wiring: Wiring) -> None:
        fields = ["id", "status", HOST, "binding:vif_type"]
        found = self._client.find("port", id=[port.id for port in wiring.ports], fields=fields)
        for port in wiring.ports:
            now = next((each for each in found if each["id"] == port.id), None)
            # As when the last request of a leader that has died takes effect after ours.
            if now is None or not _is_bound(now) or now[HOST] != port.host:
                raise BindingFailed(f"port {port.id} is no longer bound to {port.host}")
            port.is_wired = now["status"] == "ACTIVE"

    def ask_to_move(self, id: str, vip_port_id: str) -> None:
        if host := self.port(vip_port_id)[HOST]:
            for group in self._groups(id):
                self._client.update("security_group", group["id"], {"description": LEAVE + host})

    def forget_move(self, wiring: Wiring) -> None:
        self._client.update("security_group", wiring.group_id, {"description": ""})
        wiring.asked_to_leave = None

    def release(self, id: str, vip_port_id: str | None = None) -> None:
        groups = {group["id"] for group in self._groups(id)}
        ports = self._client.find("port", device_id=DEVICE + id)
        if vip_port_id and all(port["id"] != vip_port_id for port in ports):
            # The tenant has changed its device_id, and it may still hold our group.
            ports += self._client.find("port", id=vip_port_id)
        for port in ports:
            if port["device_owner"] in (VIP_OWNER, MEMBER_OWNER):
                self._client.delete("port", port["id"])
                continue
            changes: Json = {}
            if groups & set(port["security_groups"]):
                changes["security_groups"] = sorted(set(port["security_groups"]) - groups)
            if port["device_owner"] == LENT_OWNER:
                changes |= {"device_owner": "", "device_id": "", HOST: ""}
            if changes:
                self._client.update("port", port["id"], changes)
        for group in groups:
            self._client.delete("security_group", group)

    def vip_ports(self, **filters: Any) -> dict[str, VipPort]:
        fields = ["id", "device_id", HOST]
        ports = self._client.find("port", device_owner=[VIP_OWNER, LENT_OWNER], fields=fields, **filters)
        return {port["id"]: VipPort(port["device_id"].removeprefix(DEVICE), port[HOST] or "") for port in ports}

    def vip_ports_on(self, host: str) -> set[str]:
        return set(self.vip_ports(**{HOST: host}))

    def with_groups(self) -> set[str]:
        """A group is made before any member port and deleted after them, so it stands for them too."""
        groups = self._client.find("security_group", project_id=self._client.project_id, fields=["id", "name"])
        return {group["name"].removeprefix(GROUP) for group in groups if group["name"].startswith(GROUP)}

    def _groups(self, id: str) -> list[Json]:
        groups = self._client.find("security_group", name=GROUP + id, project_id=self._client.project_id)
        return sorted(groups, key=lambda group: (group["created_at"], group["id"]))


def _is_bound(port: Json) -> bool:
    return bool(port[HOST]) and port["binding:vif_type"] not in ("unbound", "binding_failed")
