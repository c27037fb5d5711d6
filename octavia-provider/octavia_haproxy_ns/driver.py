"""The part that runs in octavia-api.

Octavia calls a driver before it commits, and a message sent from here could arrive early or never. So the driver only
judges a request: the PENDING status that Octavia then commits is what sets the provider agent to work.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from octavia_lib.api.drivers import exceptions, provider_base

from . import Json, database, groups, limits, neutron, release, sizes
from .circles import Paths, canonical
from .ports import Ports
from .tree import Node
from .vip_port import VipPorts


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        release.check()
        yield
    except release.Unsupported as error:
        raise exceptions.DriverError(user_fault_string=str(error), operator_fault_string=str(error)) from error
    except limits.Unsupported as error:
        raise exceptions.UnsupportedOptionError(
            user_fault_string=str(error), operator_fault_string=str(error)
        ) from error
    except neutron.Error as error:
        kind = exceptions.Conflict if error.status == 409 else exceptions.DriverError
        raise kind(user_fault_string=str(error), operator_fault_string=str(error)) from error


def _vip_ports() -> VipPorts:
    return VipPorts(neutron.connect(), database.deployment)


def _fields(*versions: Any) -> Json:
    """An object's fields, or those that it will have after an update."""
    return {name: value for version in versions for name, value in version.to_dict(recurse=True).items()}


def _check_size(parent_id: str, kind: str, fields: Json) -> Node | None:
    """Gives the load balancer as it is before the change."""
    tree = database.read_around(parent_id)
    sizes.check_change(tree, parent_id, [sizes.node(kind, fields)])
    return tree


def _check_members(pool_id: str, members: list[Json], *, replaces_all: bool = False) -> None:
    tree = database.read_around(pool_id)
    sizes.check_change(tree, pool_id, [sizes.node("members", each) for each in members], replaces_all=replaces_all)
    protocol, vips = database.pool_protocol_and_vips(pool_id)
    for member in members:
        limits.member(member, protocol, vips)
    if {canonical(member["address"]) for member in members} & {*map(canonical, vips)}:
        _check_paths(tree, lambda paths: paths.add_members(pool_id, members))


def _check_listener(fields: Json) -> None:
    tree = _check_size(fields["loadbalancer_id"], "listeners", fields)
    limits.listener(fields)
    if fields.get("default_pool_id"):
        _check_paths(tree, lambda paths: paths.set_listener(fields["listener_id"], fields))


def _check_pool(fields: Json) -> None:
    _check_size(fields["loadbalancer_id"], "pools", fields)
    limits.pool(fields)


def _check_policy(fields: Json) -> None:
    listener = fields["listener_id"]
    tree = _check_size(listener, "l7policies", fields)
    limits.policy(fields, database.listener_protocol(listener))
    if fields.get("redirect_pool_id"):
        _check_paths(tree, lambda paths: paths.set_policy(fields["l7policy_id"], listener, fields))


def _check_paths(tree: Node | None, change: Callable[[Paths], None]) -> None:
    """Only a circle that the change closes counts, so that an older one can be mended in any order."""
    if tree:
        paths = Paths.of(tree)
        before = paths.circles()
        change(paths)
        limits.circles(paths.circles() - before)


class Driver(provider_base.ProviderDriver):
    @_as_api_errors()
    def create_vip_port(
        self, loadbalancer_id: str, project_id: str, vip_dictionary: Json, additional_vip_dicts: list[Json]
    ) -> tuple[Json, list[Json]]:
        own_groups = frozenset(vip_dictionary.get("vip_sg_ids") or ())
        if fault := groups.restriction(neutron.connect(), own_groups, frozenset()).fault:
            raise limits.Unsupported(fault)
        primary = {"subnet_id": vip_dictionary["vip_subnet_id"], "ip_address": vip_dictionary.get("vip_address")}
        wanted = [primary, *additional_vip_dicts]
        if vip_dictionary.get("vip_port_id"):
            port = neutron.connect().show("port", vip_dictionary["vip_port_id"])
        else:
            port = _vip_ports().create(loadbalancer_id, project_id, vip_dictionary["vip_network_id"], wanted)

        def fixed_ip(vip: Json) -> Json:
            if fixed := neutron.fixed_ip(port, vip["subnet_id"], vip.get("ip_address")):
                return {**fixed, "port_id": port["id"], "network_id": port["network_id"]}
            raise limits.Unsupported(f"port {port['id']} lacks the VIP's address on subnet {vip['subnet_id']}")

        first, *additional = map(fixed_ip, wanted)
        return {**vip_dictionary, "vip_address": first["ip_address"], "vip_port_id": port["id"]}, additional

    @_as_api_errors()
    def loadbalancer_create(self, loadbalancer: Any) -> None:
        try:
            fields = _fields(loadbalancer)
            sizes.check_new(fields)
            limits.load_balancer(fields)
        except limits.Unsupported:
            # Octavia rolls back and forgets the port. The survey would find it, but the user may want its address now.
            _vip_ports().release(loadbalancer.loadbalancer_id)
            raise

    @_as_api_errors()
    def loadbalancer_failover(self, loadbalancer_id: str) -> None:
        Ports(neutron.connect(), database.deployment).ask_to_move(loadbalancer_id)

    @_as_api_errors()
    def listener_create(self, listener: Any) -> None:
        _check_listener(_fields(listener))

    @_as_api_errors()
    def listener_update(self, old_listener: Any, new_listener: Any) -> None:
        fields: Json = _fields(old_listener, new_listener) | {"l7policies": []}
        limits.protections(fields)
        _check_listener(fields)

    @_as_api_errors()
    def pool_create(self, pool: Any) -> None:
        _check_pool(_fields(pool))

    @_as_api_errors()
    def pool_update(self, old_pool: Any, new_pool: Any) -> None:
        _check_pool(_fields(old_pool, new_pool))

    @_as_api_errors()
    def member_create(self, member: Any) -> None:
        _check_members(member.pool_id, [_fields(member)])

    @_as_api_errors()
    def member_update(self, old_member: Any, new_member: Any) -> None:
        _check_members(old_member.pool_id, [_fields(old_member, new_member)])

    @_as_api_errors()
    def member_batch_update(self, pool_id: str, members: list[Any]) -> None:
        _check_members(pool_id, [_fields(member) for member in members], replaces_all=True)

    @_as_api_errors()
    def health_monitor_create(self, healthmonitor: Any) -> None:
        limits.monitor(_fields(healthmonitor))

    @_as_api_errors()
    def health_monitor_update(self, old_healthmonitor: Any, new_healthmonitor: Any) -> None:
        limits.monitor(_fields(old_healthmonitor, new_healthmonitor))

    @_as_api_errors()
    def l7policy_create(self, l7policy: Any) -> None:
        _check_policy(_fields(l7policy))

    @_as_api_errors()
    def l7policy_update(self, old_l7policy: Any, new_l7policy: Any) -> None:
        _check_policy(_fields(old_l7policy, new_l7policy) | {"rules": []})

    @_as_api_errors()
    def l7rule_create(self, l7rule: Any) -> None:
        _check_size(l7rule.l7policy_id, "l7rules", _fields(l7rule))
        limits.rule(_fields(l7rule))

    @_as_api_errors()
    def l7rule_update(self, old_l7rule: Any, new_l7rule: Any) -> None:
        limits.rule(_fields(old_l7rule, new_l7rule))

    @_as_api_errors()
    def _accept(self, *objects: Any, **options: Any) -> None:
        """For requests that hosts can always serve."""

    loadbalancer_update = loadbalancer_delete = _accept
    listener_delete = pool_delete = member_delete = health_monitor_delete = l7policy_delete = l7rule_delete = _accept

    def get_supported_flavor_metadata(self) -> dict[str, str]:
        return dict(limits.FLAVOR)

    @_as_api_errors()
    def validate_flavor(self, flavor_metadata: Json) -> None:
        limits.flavor(flavor_metadata)

    def get_supported_availability_zone_metadata(self) -> dict[str, str]:
        return dict(limits.ZONE)

    @_as_api_errors()
    def validate_availability_zone(self, availability_zone_metadata: Json) -> None:
        limits.zone(availability_zone_metadata)
