"""A load balancer's ports and security group. Every method can be repeated after dying half way."""

import ipaddress
from collections.abc import Callable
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
# Tenants can neither read nor write it, and it changes in the same request as the rest of the port.
PROFILE = "binding:profile"
# Our key in a VIP port's profile. It has the `load_balancer`, the `deployment` and, if the port is lent, what it was
# `before`. Ports of the first release have none.
NOTE = "haproxy_ns"
BORROWED = ("admin_state_up", "device_owner", "qos_policy_id", "security_groups", HOST)
HYBRID = "uses the iptables_hybrid firewall, which cannot filter a load balancer's ports"


class BindingFailed(Exception):
    """The host has no working L2 agent, does not reach the network, or would not filter the port."""


class VipPort(NamedTuple):
    # The tenant can rewrite this, so only the database may say whose port it is.
    claimed_for: str
    # Empty if it is not bound.
    host: str
    # The one that made or borrowed it for `claimed_for`, if that is known.
    deployment: str | None


class Network:
    def __init__(self, client: neutron.Client, deployment: Callable[[], str]) -> None:
        self._client, self._deployment = client, deployment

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
            PROFILE: {NOTE: {"load_balancer": id, "deployment": self._deployment()}},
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
        if not vip["device_id"]:
            wanted[PROFILE] = self._note_loan(vip, needs.id)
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

    def _note_loan(self, port: Json, id: str) -> Json:
        """Gives the port's new profile."""
        note = _note(port)
        # If we have it already, and the tenant only cleared its device, it is no longer as its user had it.
        if port["device_owner"] not in (VIP_OWNER, LENT_OWNER) and note.get("load_balancer") != id:
            note["before"] = {key: port[key] for key in BORROWED if key in port}
        return _profile(port) | {NOTE: note | {"load_balancer": id, "deployment": self._deployment()}}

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
                port = present.get(subnet) or self._create_member_port(ours, subnet, wiring)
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

    def _create_member_port(self, ours: Json, subnet_id: str, wiring: Wiring) -> Json:
        network = self._client.show("network", self._client.show("subnet", subnet_id)["network_id"])
        has_security = network.get("port_security_enabled", True)
        if has_security and wiring.ports[0].is_on_hybrid_host:
            raise neutron.Error(403, "", f"{wiring.host} {HYBRID}")
        fields = {
            "name": f"octavia-{ours['device_id']}-members",
            "network_id": network["id"],
            "fixed_ips": [{"subnet_id": subnet_id}],
            "security_groups": [wiring.group_id] if has_security else [],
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
        is_wired = host is not None and port["status"] == "ACTIVE"
        if host and is_wired:
            self._drop_other_bindings(port["id"], host, self._bindings(port["id"]))
        return Port(
            port["id"],
            details,
            host,
            is_wired,
            may_be_half_moved=host is not None and not is_wired,
            profile=_profile(port),
            has_security=port.get("port_security_enabled", True),
            is_on_hybrid_host=host is not None and _is_hybrid(port["binding:vif_details"]),
        )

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

    def bind(self, port: Port, host: str, must_filter: bool = False) -> None:
        """Only a binding tells which firewall a host has, so one that `must_filter` rules out is made and undone."""
        if port.host == host and not port.may_be_half_moved:
            return
        if port.host is not None:
            port.is_on_hybrid_host = self._move(port, host, must_filter)
        else:
            bound = self._client.update("port", port.id, {HOST: host})
            if not _is_bound(bound):
                raise BindingFailed(f"Neutron cannot bind port {port.id} to {host}")
            port.is_on_hybrid_host = _is_hybrid(bound["binding:vif_details"])
            if must_filter and port.is_on_hybrid_host:
                self.unbind(port)
                raise BindingFailed(f"{host} {HYBRID}")
        port.host, port.is_wired, port.may_be_half_moved = host, False, False

    def unbind(self, port: Port) -> None:
        self._client.update("port", port.id, {HOST: ""})
        port.host, port.is_wired, port.may_be_half_moved, port.is_on_hybrid_host = None, False, False, False

    def _move(self, port: Port, host: str, must_filter: bool) -> bool:
        """Unlike a change of binding:host_id, this makes the old host's L2 agent take the port off its bridge.

        Says whether the new host has the hybrid firewall.
        """
        path, old = f"ports/{port.id}/bindings", str(port.host)
        # Neutron's time is most of a failover's, so it is not asked what is known.
        bindings: dict[str, Json] = self._bindings(port.id) if port.may_be_half_moved else {old: {}}
        if host not in bindings:
            try:
                new = {"host": host, "profile": port.profile}
                bindings[host] = self._client.request("POST", path, {"binding": new})["binding"]
            except neutron.Error as error:
                if error.kind != "PortBindingError":
                    raise
                raise BindingFailed(f"Neutron cannot bind port {port.id} to {host}") from error
        is_hybrid = _is_hybrid(bindings[host]["vif_details"])
        if bindings[host]["status"] != "ACTIVE":
            if must_filter and is_hybrid:
                self._drop_other_bindings(port.id, old, bindings)
                raise BindingFailed(f"{host} {HYBRID}")
            self._client.request("PUT", f"{path}/{host}/activate")
        self._drop_other_bindings(port.id, host, bindings, always_touch=True)
        return is_hybrid

    def _bindings(self, port_id: str) -> dict[str, Json]:
        found = self._client.request("GET", f"ports/{port_id}/bindings")["bindings"]
        return {binding["host"]: binding for binding in found}

    def _drop_other_bindings(self, id: str, host: str, bindings: dict[str, Json], always_touch: bool = False) -> None:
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
        # The VIP port goes last, because its note may be all that says whose the others are.
        for port in sorted(ports, key=lambda port: port["device_owner"] != MEMBER_OWNER):
            # Two load balancers can be given one port, and only the first gets it.
            claimed = port["device_id"].removeprefix(DEVICE) if port["device_id"].startswith(DEVICE) else id
            is_ours = _note(port).get("load_balancer", claimed) == id
            if is_ours and port["device_owner"] in (VIP_OWNER, MEMBER_OWNER):
                self._client.delete("port", port["id"])
                continue
            changes: Json = {}
            if groups & set(port["security_groups"]):
                changes["security_groups"] = sorted(set(port["security_groups"]) - groups)
            if is_ours and port["device_owner"] == LENT_OWNER:
                self._drop_other_bindings(port["id"], port[HOST], self._bindings(port["id"]))
                changes |= {"device_owner": "", "device_id": "", HOST: ""}
            is_reused = port["device_owner"] != LENT_OWNER and port["device_id"] not in ("", DEVICE + id)
            if is_ours and _note(port) and not is_reused:
                changes |= self._as_before(port, groups)
            if changes:
                self._client.update("port", port["id"], changes)
        for group in groups:
            self._client.delete("security_group", group)

    def _as_before(self, port: Json, our_groups: set[str]) -> Json:
        """The changes that end a loan. Nothing kept the user from deleting a group or a policy in the meantime."""
        before: Json = dict(_note(port).get("before", {}))
        if not port.get("port_security_enabled", True):
            before.pop("security_groups", None)
        if before.get("security_groups"):
            found = self._client.find("security_group", id=before["security_groups"], fields=["id"])
            before["security_groups"] = sorted({group["id"] for group in found} - our_groups)
        policy = before.get("qos_policy_id")
        if policy and not self._client.request("GET", "qos/policies", id=policy)["policies"]:
            before["qos_policy_id"] = None
        profile = {key: value for key, value in _profile(port).items() if key != NOTE}
        return before | {"device_id": "", PROFILE: profile}

    def vip_ports(self, **filters: Any) -> dict[str, VipPort]:
        def describe(port: Json) -> VipPort:
            id, note = port["device_id"].removeprefix(DEVICE), _note(port)
            return VipPort(id, port[HOST] or "", note.get("deployment") if note.get("load_balancer") == id else None)

        fields = ["id", "device_id", HOST, PROFILE]
        ports = self._client.find("port", device_owner=[VIP_OWNER, LENT_OWNER], fields=fields, **filters)
        return {port["id"]: describe(port) for port in ports}

    def vip_ports_on(self, host: str) -> set[str]:
        return set(self.vip_ports(**{HOST: host}))

    def with_groups(self) -> set[str]:
        """A group is made before any member port and deleted after them, so it stands for them too."""
        groups = self._client.find("security_group", project_id=self._client.project_id, fields=["id", "name"])
        return {group["name"].removeprefix(GROUP) for group in groups if group["name"].startswith(GROUP)}

    def _groups(self, id: str) -> list[Json]:
        groups = self._client.find("security_group", name=GROUP + id, project_id=self._client.project_id)
        return sorted(groups, key=lambda group: (group["created_at"], group["id"]))


def _profile(port: Json) -> Json:
    return port.get(PROFILE) or {}


def _note(port: Json) -> Json:
    return dict(_profile(port).get(NOTE, {}))


def _is_hybrid(vif_details: Json | None) -> bool:
    """That firewall works on a Linux bridge in front of the switch, which hosts do not build."""
    return bool(vif_details and vif_details.get("ovs_hybrid_plug"))


def _is_bound(port: Json) -> bool:
    return bool(port[HOST]) and port["binding:vif_type"] not in ("unbound", "binding_failed")
