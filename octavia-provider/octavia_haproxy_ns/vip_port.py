"""The tenant's VIP port, which only reserves the addresses. Every method can be repeated after dying half way."""

from collections.abc import Callable
from typing import NamedTuple

from . import Json, conversion, groups, marks, neutron
from .marks import DEVICE, HOST, LENT_OWNER, NOTE, PROFILE, VIP_OWNER
from .needs import Needs

BORROWED = ("admin_state_up", "device_owner", HOST)


class Taken(Exception):
    """The addresses are no longer the load balancer's, so it must not answer for them."""


class Reservation(NamedTuple):
    port: Json
    restriction: groups.Restriction
    # Whether OVN may have lost track of the VIPs.
    has_changed: bool


class VipPorts:
    def __init__(self, client: neutron.Client, deployment: Callable[[], str]) -> None:
        self._client, self._deployment = client, deployment

    def create(self, id: str, project_id: str, network_id: str, vips: list[Json]) -> Json:
        fields = {
            "name": f"octavia-lb-{id}",
            "project_id": project_id,
            "network_id": network_id,
            "fixed_ips": [{key: vip[key] for key in ("subnet_id", "ip_address") if vip.get(key)} for vip in vips],
            "device_owner": VIP_OWNER,
            "device_id": DEVICE + id,
            # Under OVN, each takeover of an enabled one stalls Neutron.
            "admin_state_up": False,
            "security_groups": [],
            PROFILE: {NOTE: marks.new_note(id, self._deployment())},
        }
        return self._client.create("port", fields)

    def hold(self, needs: Needs) -> Reservation:
        """Borrows the port, undoes the tenant's edits but for its groups, or makes it again under a new id."""
        addresses = [{"subnet_id": subnet, "ip_address": address} for subnet, address in needs.vips]
        found = self._client.find("port", id=needs.vip_port_id) or self._of(needs.id)
        try:
            port = found[0] if found else self.create(needs.id, needs.project_id, needs.network_id, addresses)
            if changes := self._repairs(port, needs.id, addresses):
                port = self._client.update("port", port["id"], changes)
        except neutron.Error as error:
            if error.kind not in ("IpAddressAlreadyAllocated", "IpAddressInUse", "SubnetNotFound", "NetworkNotFound"):
                raise
            raise Taken(f"the VIP port has lost its address: {error}") from error
        on_port = frozenset(port["security_groups"])
        if conversion.is_due(port):
            on_port = conversion.tenants_groups(self._client, port, needs)
        return Reservation(
            port, groups.restriction(self._client, needs.own_groups, on_port), bool(changes or not found)
        )

    def _of(self, id: str) -> list[Json]:
        found = self._client.find("port", device_id=DEVICE + id, device_owner=[VIP_OWNER, LENT_OWNER])
        return [port for port in found if marks.note(port).get("load_balancer") == id]

    def _repairs(self, port: Json, id: str, addresses: list[Json]) -> Json:
        if _is_anothers(port, id):
            raise Taken(f"the VIP port is in use by device {port['device_id']}")
        note, wanted = marks.note(port), Json(device_id=DEVICE + id)
        if not _is_held(port, id):
            note = marks.new_note(id, self._deployment()) | {"before": {key: port[key] for key in BORROWED}}
            wanted |= {PROFILE: marks.profile(port) | {NOTE: note}, HOST: ""}
        wanted["device_owner"] = LENT_OWNER if _is_lent(port, note) else VIP_OWNER
        if "format" in note:
            wanted["admin_state_up"] = False
        if missing := [vip for vip in addresses if not neutron.fixed_ip(port, vip["subnet_id"], vip["ip_address"])]:
            wanted["fixed_ips"] = port["fixed_ips"] + missing
        return {key: value for key, value in wanted.items() if port.get(key) != value}

    def release(self, id: str, port_id: str | None = None) -> None:
        ports = {port["id"]: port for port in self._of(id) + (self._client.find("port", id=port_id) if port_id else [])}
        old_groups = conversion.old_groups(self._client, id)
        for port in ports.values():
            changes: Json = {}
            if old_groups & set(port["security_groups"]):
                changes["security_groups"] = sorted(set(port["security_groups"]) - old_groups)
            if _is_held(port, id) and not _is_anothers(port, id):
                if not _is_lent(port, marks.note(port)):
                    self._client.delete("port", port["id"])
                    continue
                changes |= self._as_before(port | changes, old_groups)
            if changes:
                self._client.update("port", port["id"], changes)
        for group in old_groups:
            self._client.delete("security_group", group)

    def _as_before(self, port: Json, old_groups: set[str]) -> Json:
        """The changes that end a loan. Nothing kept the user from deleting a group or a policy in the meantime."""
        before: Json = {"device_owner": "", HOST: ""} | marks.note(port).get("before", {})
        earlier = before.pop("security_groups", None)
        if earlier and not port["security_groups"] and port.get("port_security_enabled", True):
            found = self._client.find("security_group", id=earlier, fields=["id"])
            before["security_groups"] = sorted({group["id"] for group in found} - old_groups)
        policy = before.get("qos_policy_id")
        if policy and not self._client.request("GET", "qos/policies", id=policy)["policies"]:
            before["qos_policy_id"] = None
        profile = {key: value for key, value in marks.profile(port).items() if key != NOTE}
        return before | {"device_id": "", PROFILE: profile}


def _is_held(port: Json, id: str) -> bool:
    """Two load balancers can be given one port, and only the first gets it."""
    if note := marks.note(port):
        return bool(note["load_balancer"] == id)
    return port["device_owner"] in (VIP_OWNER, LENT_OWNER) and port["device_id"] in ("", DEVICE + id)


def _is_anothers(port: Json, id: str) -> bool:
    if not _is_held(port, id):
        return port["device_id"] not in ("", DEVICE + id)
    is_servers = port["device_owner"] not in (VIP_OWNER, LENT_OWNER) and port["device_id"] != DEVICE + id
    return is_servers and marks.is_bound(port)


def _is_lent(port: Json, note: Json) -> bool:
    return "before" in note or ("format" not in note and port["device_owner"] == LENT_OWNER)
