"""Finds the members that lead back into their own pool through listeners of the same load balancer."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable

from . import Json
from .tree import Node


def canonical(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


class Paths:
    """Where TCP traffic can go. Disabled objects count too, as they do on hosts."""

    def __init__(self, vips: Iterable[str]) -> None:
        self._vips = {*map(canonical, vips)}
        self._listeners: dict[int, str] = {}
        # By the id of a listener or a policy: the listener, and the pool that it names.
        self._links: dict[str, tuple[str, str | None]] = {}
        # Each pool's members that are at a VIP, as ports.
        self._returns: dict[str, set[int]] = defaultdict(set)

    @classmethod
    def of(cls, tree: Node) -> "Paths":
        paths = cls(vip["ip_address"] for vip in tree.fields["vips"])
        for listener in tree.kept("listeners"):
            paths.set_listener(listener.id, listener.fields)
            for policy in listener.kept("l7policies"):
                paths.set_policy(policy.id, listener.id, policy.fields)
        for pool in tree.kept("pools"):
            paths.add_members(pool.id, [member.fields for member in pool.kept("members")])
        return paths

    def set_listener(self, id: str, fields: Json) -> None:
        if fields["protocol"] != "UDP":
            self._listeners[fields["protocol_port"]] = id
            self._links[id] = (id, fields.get("default_pool_id"))

    def set_policy(self, id: str, listener: str, fields: Json) -> None:
        self._links[id] = (listener, fields.get("redirect_pool_id") if fields["action"] == "REDIRECT_TO_POOL" else None)

    def add_members(self, pool: str, members: list[Json]) -> None:
        self._returns[pool] |= {each["protocol_port"] for each in members if canonical(each["address"]) in self._vips}

    def circles(self) -> set[tuple[str, int]]:
        """The pool and the port of each member that is on a circle."""
        pools: dict[str | None, set[str]] = defaultdict(set)
        for listener, pool in self._links.values():
            if pool:
                pools[listener].add(pool)
        entrances: dict[int, set[str]] = defaultdict(set)
        for pool, ports in self._returns.items():
            for port in ports:
                entrances[port].add(pool)
        return {(pool, port) for port, origins in entrances.items() for pool in origins & self._behind(port, pools)}

    def _behind(self, port: int, pools: dict[str | None, set[str]]) -> set[str]:
        """`pools` has those of each listener."""
        seen: set[str] = set()
        ahead = [port]
        while ahead:
            found = pools[self._listeners.get(ahead.pop())] - seen
            seen |= found
            ahead += [port for pool in found for port in self._returns.get(pool, ())]
        return seen
