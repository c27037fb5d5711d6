"""The tenant's VIP port, which only reserves the addresses. Every method can be repeated after dying half way."""

from collections.abc import Callable, Set
from typing import NamedTuple

from . import Json, conversion, groups, marks, neutron, notice
from .marks import DEVICE, HOST, LENT_OWNER, LOAN_OWNER, NOTE, PROFILE, VIP_OWNER
from .needs import Needs

AMPHORA_OWNER = "Octavia"
BORROWED = ("admin_state_up", "device_owner", HOST)


class Taken(Exception):
    """The addresses are no longer the load balancer's, so it must not answer for them."""


class Reservation(NamedTuple):
    port: Json
    restriction: groups.Restriction
    # The security groups of format 1, which are there until it has been converted.
    old_groups: set[str]
    # Whether OVN may have lost track of the VIPs.
    has_changed: bool


class VipPorts:
    def __init__(self, client: neutron.Client, deployment: Callable[[], str]) -> None:
        self._client, self._deployment = client, deployment

    def create(self, id: str, project_id: str, network_id: str, vips: list[Json]) -> Json:
        fields = {
            "name": _name(id),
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

    def inspect(self, needs: Needs, amphora_groups: set[str]) -> Reservation:
        """For as long as amphorae serve through the port, which a change might disturb."""
        port = self._client.show("port", needs.vip_port_id)
        _require_no_other_device(port, needs.id)
        on_port = conversion.tenants_groups(port, amphora_groups, needs)
        return Reservation(port, groups.restriction(self._client, needs.own_groups, on_port), set(), False)

    def hold(self, needs: Needs, amphora_groups: Set[str] = frozenset()) -> Reservation:
        """Borrows the port, undoes the tenant's edits but for its groups, or makes it again under a new id."""
        id, addresses = needs.id, [{"subnet_id": subnet, "ip_address": address} for subnet, address in needs.vips]
        found = self._client.find("port", id=needs.vip_port_id) or self._made_for(id)
        try:
            port = found[0] if found else self.create(id, needs.project_id, needs.network_id, addresses)
            _require_no_other_device(port, id)
            old_groups = conversion.old_groups(self._client, id, port)
            wanted = {"device_id": DEVICE + id, "device_owner": LENT_OWNER if self._borrow(port, id) else VIP_OWNER}
            changes: Json = wanted if old_groups else wanted | {"admin_state_up": False}
            if marks.is_bound(port) and not old_groups:
                changes[HOST] = ""
            if missing := [vip for vip in addresses if not neutron.fixed_ip(port, vip["subnet_id"], vip["ip_address"])]:
                changes["fixed_ips"] = port["fixed_ips"] + missing
            if changes := {key: value for key, value in changes.items() if port[key] != value}:
                port = self._client.update("port", port["id"], changes)
        except neutron.Error as error:
            # Taking the instances away needs better evidence than a port that Neutron failed to list.
            if error.status == 409 and (holder := self._other_holder(needs)):
                raise Taken(f"port {holder} has the VIP's address") from error
            raise
        on_port = conversion.tenants_groups(port, old_groups | amphora_groups, needs)
        restriction = groups.restriction(self._client, needs.own_groups, on_port)
        return Reservation(port, restriction, old_groups, bool(changes or not found))

    def post(self, port: Json, reasons: list[str]) -> bool:
        """Says whether it changed the port."""
        if notice.appended(port["description"], reasons) == port["description"]:
            return False
        now = self._client.show("port", port["id"])
        description = notice.appended(now["description"], reasons)
        port |= self._client.update("port", port["id"], {"description": description}, now["revision_number"])
        return True

    def _other_holder(self, needs: Needs) -> str | None:
        addresses = [f"ip_address={address}" for _, address in needs.vips]
        found = self._client.find("port", network_id=needs.network_id, fixed_ips=addresses, fields=["id", "device_id"])
        others = (it for it in found if it["id"] != needs.vip_port_id and it["device_id"] != DEVICE + needs.id)
        return next((str(port["id"]) for port in others), None)

    def _made_for(self, id: str) -> list[Json]:
        return self._client.find("port", device_id=DEVICE + id, device_owner=VIP_OWNER, name=_name(id))

    def _loans(self, id: str) -> list[Json]:
        return self._client.find(
            "port", device_id=DEVICE + id, device_owner=LOAN_OWNER, project_id=self._client.project_id
        )

    def _borrow(self, port: Json, id: str) -> bool:
        """Says whether the port is the user's. If so, what it is like now is on record."""
        if port["name"] == _name(id):
            return False
        if any(marks.note(loan)["port"] == port["id"] for loan in self._loans(id)):
            return True
        if _is_ours(port, id):
            return False
        note = marks.new_note(id, self._deployment()) | {"port": port["id"], "before": _before(port)}
        fields = {"name": f"{_name(id)}-loan", "network_id": port["network_id"], "fixed_ips": [], "security_groups": []}
        self._client.create(
            "port", fields | {"device_id": DEVICE + id, "device_owner": LOAN_OWNER, PROFILE: {NOTE: note}}
        )
        return True

    def release(self, id: str, port_id: str | None = None) -> None:
        loans, old_groups = self._loans(id), conversion.old_groups(self._client, id)
        earlier = {note["port"]: note["before"] for note in map(marks.note, loans)}
        known = self._client.find("port", id=sorted(ids)) if (ids := {*earlier, *filter(None, [port_id])}) else []
        for port in {port["id"]: port for port in known + self._made_for(id)}.values():
            changes: Json = {}
            if old_groups & set(port["security_groups"]):
                changes["security_groups"] = sorted(set(port["security_groups"]) - old_groups)
            if _is_anothers(port, id):
                pass
            elif port["id"] not in earlier and _is_ours(port, id):
                self._client.delete("port", port["id"])
                continue
            elif port["id"] in earlier or port["device_owner"] == LENT_OWNER:
                changes |= self._as_before(port | changes, earlier.get(port["id"]) or _before(port), old_groups)
                changes["description"] = notice.without(port["description"])
            if changes:
                self._client.update("port", port["id"], changes)
        for group in old_groups:
            self._client.delete("security_group", group)
        for loan in loans:
            self._client.delete("port", loan["id"])

    def _as_before(self, port: Json, before: Json, old_groups: set[str]) -> Json:
        """The changes that end a loan. Format 1 also took groups and a policy, which may have been deleted since."""
        before = dict(before)
        earlier = before.pop("security_groups", None)
        if earlier and not port["security_groups"] and port.get("port_security_enabled", True):
            found = self._client.find("security_group", id=earlier, fields=["id"])
            before["security_groups"] = sorted({group["id"] for group in found} - old_groups)
        policy = before.get("qos_policy_id")
        if policy and not self._client.request("GET", "qos/policies", id=policy)["policies"]:
            before["qos_policy_id"] = None
        return before | {"device_id": ""}


def _name(id: str) -> str:
    return f"octavia-lb-{id}"


def _is_ours(port: Json, id: str) -> bool:
    """Whether this provider or the amphora's made it. The tenant may have edited its name or its owner."""
    is_marked = port["device_owner"] in (VIP_OWNER, AMPHORA_OWNER) and port["device_id"] == DEVICE + id
    return bool(port["name"] == _name(id) or is_marked)


def _is_anothers(port: Json, id: str) -> bool:
    """Two load balancers can be given one port, and only the first gets it. A device that is mere text is an edit."""
    device, owner = port["device_id"], port["device_owner"]
    has_real_owner = owner.startswith(("compute:", "network:")) or marks.is_bound(port)
    is_real = device.startswith(DEVICE) or (has_real_owner and owner not in (VIP_OWNER, LENT_OWNER))
    return bool(is_real and device not in ("", DEVICE + id))


def _require_no_other_device(port: Json, id: str) -> None:
    if _is_anothers(port, id):
        raise Taken(f"the VIP port is in use by device {port['device_id']}")


def _before(port: Json) -> Json:
    profile = {PROFILE: {key: value for key, value in marks.profile(port).items() if key != NOTE}}
    return profile | (conversion.before_loan(port) or {key: port[key] for key in BORROWED})
