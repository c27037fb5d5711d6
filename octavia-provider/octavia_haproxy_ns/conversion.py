"""Migrates format 1, in which the VIP port was bound and carried the traffic, under a security group of its own.

The port's binding stands for an instance that lacks its base port, which is made as any missing port is.
"""

from collections.abc import Callable

from . import Json, marks, neutron
from .marks import HOST, LENT_OWNER, NOTE, PROFILE
from .needs import Needs


def is_due(vip_port: Json) -> bool:
    return "format" not in marks.note(vip_port)


def old_host(vip_port: Json) -> str | None:
    return vip_port[HOST] if is_due(vip_port) and marks.is_bound(vip_port) else None


def old_groups(client: neutron.Client, id: str) -> set[str]:
    found = client.find("security_group", name=f"haproxy-ns-{id}", project_id=client.project_id, fields=["id"])
    return {group["id"] for group in found}


def tenants_groups(client: neutron.Client, vip_port: Json, needs: Needs) -> frozenset[str]:
    return frozenset(vip_port["security_groups"]) - old_groups(client, needs.id) - needs.own_groups


def finish(client: neutron.Client, deployment: Callable[[], str], port: Json, needs: Needs) -> None:
    """For when an instance has the VIPs on its base port. The note comes last, because it ends the conversion."""
    parked = {HOST: "", "admin_state_up": False, "security_groups": sorted(tenants_groups(client, port, needs))}
    client.update("port", port["id"], parked | ({"qos_policy_id": None} if port.get("qos_policy_id") else {}))
    for group in old_groups(client, needs.id):
        client.delete("security_group", group)
    loan: Json = {"before": {"admin_state_up": True}} if port["device_owner"] == LENT_OWNER else {}
    note = loan | marks.note(port) | marks.new_note(needs.id, deployment())
    client.update("port", port["id"], {PROFILE: marks.profile(port) | {NOTE: note}})
