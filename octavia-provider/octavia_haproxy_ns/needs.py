"""What a load balancer needs from Neutron, and what it got."""

import ipaddress
from dataclasses import dataclass, field
from typing import NamedTuple

from . import Json
from .tree import Node


class Opening(NamedTuple):
    """One ingress rule of a security group."""

    protocol: str
    port: int
    source: str


@dataclass(frozen=True)
class Needs:
    id: str
    vip_port_id: str
    # Subnet and address, the primary VIP first.
    vips: tuple[tuple[str, str], ...]
    qos_policy_id: str | None
    own_groups: frozenset[str]
    member_subnets: frozenset[str]


@dataclass
class Port:
    id: str
    # What a host needs to plug it.
    details: Json
    # Where it is bound, if it is.
    host: str | None
    # Whether that host's L2 agent is known to have connected it.
    is_wired: bool
    # Found bound but not connected, as a controller that died while moving it would have left it.
    may_be_half_moved: bool = False
    # Each binding has its own, so a move must take it along.
    profile: Json = field(default_factory=dict)
    has_security: bool = True
    is_on_hybrid_host: bool = False


@dataclass
class Wiring:
    needs: Needs
    # The VIP port comes first. Its binding is the record of where the load balancer runs.
    ports: list[Port]
    group_id: str
    # None until they have been compared with Neutron's.
    openings: frozenset[Opening] | None = None
    # The host that `openstack loadbalancer failover` asked it to leave.
    asked_to_leave: str | None = None
    # Why Neutron gave no port on a subnet.
    unreachable: dict[str, str] = field(default_factory=dict)
    # The ids of member ports that are no longer needed, but that the host may still be using.
    spare_ports: set[str] = field(default_factory=set)

    @property
    def host(self) -> str | None:
        return self.ports[0].host

    @property
    def must_be_filtered(self) -> bool:
        return any(port.has_security for port in self.ports)


def needs_of(tree: Node) -> Needs:
    vips = tuple((vip["subnet_id"], vip["ip_address"]) for vip in tree.fields["vips"])
    subnets = {member.fields["subnet_id"] for pool in tree.kept("pools") for member in pool.kept("members")}
    return Needs(
        id=tree.id,
        vip_port_id=tree.fields["vip_port_id"],
        vips=vips,
        qos_policy_id=tree.fields["vip_qos_policy_id"],
        own_groups=frozenset(tree.fields["vip_sg_ids"]),
        member_subnets=frozenset(subnets - {None, *(subnet for subnet, _ in vips)}),
    )


def openings_of(tree: Node) -> frozenset[Opening]:
    """The listeners' ports, for their allowed CIDRs. None at all when the user manages the VIP's groups."""
    if tree.fields["vip_sg_ids"]:
        return frozenset()
    everyone = [everyone_in(ipaddress.ip_address(vip["ip_address"]).version) for vip in tree.fields["vips"]]
    return frozenset(
        Opening(
            "udp" if listener.fields["protocol"] == "UDP" else "tcp",
            listener.fields["protocol_port"],
            str(ipaddress.ip_network(source, strict=False)),
        )
        for listener in tree.kept("listeners")
        for source in listener.fields["allowed_cidrs"] or everyone
    )


def everyone_in(ip_version: int) -> str:
    return "0.0.0.0/0" if ip_version == 4 else "::/0"
