"""What a load balancer needs from Neutron."""

from dataclasses import dataclass

from .tree import Node


@dataclass(frozen=True)
class Needs:
    id: str
    project_id: str
    network_id: str
    vip_port_id: str
    # Subnet and address, the primary VIP first.
    vips: tuple[tuple[str, str], ...]
    qos_policy_id: str | None
    own_groups: frozenset[str]
    member_subnets: frozenset[str]

    @property
    def subnets(self) -> frozenset[str]:
        return self.member_subnets | {subnet for subnet, _ in self.vips}


def needs_of(tree: Node) -> Needs:
    vips = tuple((vip["subnet_id"], vip["ip_address"]) for vip in tree.fields["vips"])
    subnets = {member.fields["subnet_id"] for pool in tree.kept("pools") for member in pool.kept("members")}
    return Needs(
        id=tree.id,
        project_id=tree.fields["project_id"],
        network_id=tree.fields["vip_network_id"],
        vip_port_id=tree.fields["vip_port_id"],
        vips=vips,
        qos_policy_id=tree.fields["vip_qos_policy_id"],
        own_groups=frozenset(tree.fields["vip_sg_ids"]),
        member_subnets=frozenset(subnets - {None, *(subnet for subnet, _ in vips)}),
    )
