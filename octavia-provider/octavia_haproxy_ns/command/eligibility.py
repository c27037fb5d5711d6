"""Why a load balancer of the amphora provider cannot be taken over, as far as can be told without building it."""

import ipaddress
from collections.abc import Callable, Iterator
from functools import partial

from .. import Json, amphorae, database, legacy, limits, neutron, sizes
from ..certificates import Secrets, references
from ..circles import Paths
from ..groups import PEERS_PORT, is_open_to_peers
from ..legacy import Legacy
from ..needs import Needs, needs_of
from ..tree import SINGULAR, Node
from ..vip_port import Taken, VipPorts


def obstacles(tree: Node, client: neutron.Client) -> Iterator[str]:
    needs = needs_of(tree)
    found = legacy.find(client, amphorae.read(tree.id), needs)
    yield from unsupported(tree)
    yield from _unreadable_secrets(tree)
    yield from _of_the_vip_port(tree, client, needs, found)
    yield from _rules_for_amphorae(client, found)


def unchecked_pools(tree: Node) -> list[str]:
    def is_checked(pool: Node) -> bool:
        return any(monitor.fields["admin_state_up"] for monitor in pool.kept("healthmonitors"))

    return [pool.id for pool in tree.kept("pools") if pool.kept("members") and not is_checked(pool)]


def unsupported(tree: Node) -> Iterator[str]:
    vips = [vip["ip_address"] for vip in tree.fields["vips"]]
    checks: list[tuple[Node, Callable[[], None]]] = [
        (tree, partial(sizes.check_whole, tree)),
        (tree, lambda: limits.circles(Paths.of(tree).circles())),
    ]
    for listener in tree.kept("listeners"):
        checks += [(listener, partial(check, listener.fields)) for check in (limits.listener, limits.protections)]
        for policy in listener.kept("l7policies"):
            checks.append((policy, partial(limits.policy, policy.fields, listener.fields["protocol"])))
            checks += [(rule, partial(limits.rule, rule.fields)) for rule in policy.kept("l7rules")]
    for pool in tree.kept("pools"):
        checks.append((pool, partial(limits.pool, pool.fields)))
        checks += [
            (it, partial(limits.member, it.fields, pool.fields["protocol"], vips)) for it in pool.kept("members")
        ]
        checks += [(monitor, partial(limits.monitor, monitor.fields)) for monitor in pool.kept("healthmonitors")]
    for node, check in checks:
        try:
            check()
        except limits.Unsupported as error:
            yield f"{SINGULAR[node.kind]} {node.id}: {error}"
    if tree.is_pending:
        yield f"it is {tree.provisioning}; wait for the amphora provider to finish"
    if tree.fields["flavor"].get("sriov_vip"):
        yield "its flavor has sriov_vip, and instances have no SR-IOV"


def _unreadable_secrets(tree: Node) -> Iterator[str]:
    secrets = Secrets()
    secrets.collect({reference for node in tree.children for reference in references(node.fields)}, tree)
    for reference in sorted(secrets.missing):
        yield f"{reference.ref} cannot be fetched, although the amphorae may still have a copy"


def _of_the_vip_port(tree: Node, client: neutron.Client, needs: Needs, found: Legacy) -> Iterator[str]:
    try:
        restriction = VipPorts(client, database.deployment).inspect(needs, found.groups).restriction
    except (Taken, neutron.Error) as error:
        yield f"its VIP port {needs.vip_port_id}: {error}"
        return
    if restriction.fault:
        yield restriction.fault
    for group in sorted(restriction.groups - needs.own_groups):
        yield f"the security group {group} on its VIP port does nothing under the amphora, but would restrict clients"
    for listener in tree.kept("listeners") if restriction else []:
        if is_open_to_peers(listener.fields):
            yield f"listener {listener.id}: security groups cannot restrict TCP port {PEERS_PORT}"


def _rules_for_amphorae(client: neutron.Client, found: Legacy) -> Iterator[str]:
    """Members that admit only the amphorae would shut instances out, which a pool with no monitor would not show."""
    rules: list[Json] = []
    if found.groups:
        rules += client.find("security_group_rule", remote_group_id=sorted(found.groups))
    subnets = {fixed["subnet_id"] for port in found.ports for fixed in port["fixed_ips"]}
    networks = [ipaddress.ip_network(fixed["ip_address"]) for port in found.ports for fixed in port["fixed_ips"]]
    if subnets:
        prefixes = [text for each in networks for text in (str(each), str(each.network_address))]
        for rule in client.find("security_group_rule", remote_ip_prefix=prefixes, direction="ingress"):
            # Other tenants have the same addresses.
            users = client.find("port", security_groups=rule["security_group_id"], fields=["fixed_ips"])
            if any(fixed["subnet_id"] in subnets for port in users for fixed in port["fixed_ips"]):
                rules.append(rule)
    for rule in rules:
        if rule["security_group_id"] not in found.groups:
            yield f"the security group rule {rule['id']} admits the amphorae alone; admit their subnet in its place"
