"""What a load balancer's amphorae have in Neutron."""

import ipaddress
from dataclasses import dataclass, field

from . import Json, conversion, neutron
from .amphorae import Amphora
from .needs import Needs


@dataclass
class Legacy:
    amphorae: list[Amphora] = field(default_factory=list)
    ports: list[Json] = field(default_factory=list)
    # Those of the ports that may answer for the VIPs.
    holders: list[Json] = field(default_factory=list)
    # The security group that the amphora provider made.
    groups: set[str] = field(default_factory=set)


def find(client: neutron.Client, amphorae: list[Amphora], needs: Needs) -> Legacy:
    def ports(key: str, values: list[str | None], **more: str) -> list[Json]:
        # An empty filter would match every port.
        return client.find("port", **{key: known}, **more) if (known := [*filter(None, values)]) else []

    def holds_a_vip(port: Json) -> bool:
        pairs = [ipaddress.ip_network(pair["ip_address"], strict=False) for pair in port["allowed_address_pairs"]]
        return any(ipaddress.ip_address(vip) in pair for _, vip in needs.vips for pair in pairs)

    # A port that was never attached is known only by its name.
    names: list[str | None] = [f"octavia-lb-{kind}-{each.id}" for each in amphorae for kind in ("vrrp", "member")]
    found = ports("id", [each.port_id for each in amphorae])
    found += ports("device_id", [each.server_id for each in amphorae], project_id=client.project_id)
    found += ports("name", names, project_id=client.project_id)
    distinct = sorted({port["id"]: port for port in found}.values(), key=lambda port: port["id"])
    groups = client.find("security_group", name=f"lb-{needs.id}", project_id=client.project_id, fields=["id"])
    return Legacy(amphorae, distinct, [*filter(holds_a_vip, distinct)], {group["id"] for group in groups})


def remove_groups(client: neutron.Client, legacy: Legacy, needs: Needs) -> None:
    """The amphora provider also put `vip_sg_ids` on the VIP port, where they would outlast a change of that list."""
    for port in client.find("port", id=needs.vip_port_id):
        if legacy.groups & set(port["security_groups"]):
            kept = conversion.tenants_groups(port, legacy.groups, needs)
            client.update("port", port["id"], {"security_groups": sorted(kept)})
    for group in legacy.groups:
        client.delete("security_group", group)
