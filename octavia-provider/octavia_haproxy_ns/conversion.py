"""Migrates format 1, in which the VIP port was bound and carried the traffic, under a security group of its own.

The port's binding stands for an instance that lacks its base port, which is made as any missing port is.
"""

from . import Json, marks, neutron
from .marks import HOST, LENT_OWNER
from .needs import Needs


def old_group_name(id: str) -> str:
    return f"haproxy-ns-{id}"


def old_groups(client: neutron.Client, id: str, vip_port: Json | None = None) -> set[str]:
    if vip_port and "format" in marks.note(vip_port):
        return set()
    found = client.find("security_group", name=old_group_name(id), project_id=client.project_id, fields=["id"])
    return {group["id"] for group in found}


def old_host(vip_port: Json) -> str | None:
    is_ours = vip_port["device_id"].startswith(marks.DEVICE)
    return vip_port[HOST] if is_ours and marks.is_bound(vip_port) else None


def before_loan(vip_port: Json) -> Json | None:
    """What a port that was lent in format 1 was like. The first release kept no note of that."""
    unknown = {"admin_state_up": True, "device_owner": "", HOST: ""} if vip_port["device_owner"] == LENT_OWNER else None
    before: Json | None = marks.note(vip_port).get("before", unknown)
    return before


def tenants_groups(vip_port: Json, groups: set[str], needs: Needs) -> frozenset[str]:
    """Format 1, like the amphora provider, put its own `groups` on the port, or the load balancer's."""
    return frozenset(vip_port["security_groups"]) - (groups | needs.own_groups if groups else set())


def finish(client: neutron.Client, port: Json, groups: set[str], needs: Needs) -> None:
    """For when an instance has the VIPs on its base port. The groups go last, because that ends the conversion."""
    parked = {HOST: "", "admin_state_up": False, "security_groups": sorted(tenants_groups(port, groups, needs))}
    client.update("port", port["id"], parked | ({"qos_policy_id": None} if port.get("qos_policy_id") else {}))
    for group in groups:
        client.delete("security_group", group)
