"""Instances' ports, which are the service's own. Every method can be repeated after dying half way."""

import ipaddress
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from . import Json, marks, neutron
from .groups import Restriction, SharedGroups
from .marks import BASE_OWNER, DEVICE, HOST, MEMBER_OWNER, MOVE_TAG, NOTE, PROFILE
from .needs import Needs

# Neutron's time is most of a failover's, so an instance's ports are made side by side.
MOST_AT_ONCE = 4


class BindingFailed(Exception):
    """The host has no working L2 agent, or does not reach the network."""


@dataclass
class Wiring:
    """One instance's ports, as Neutron last showed them."""

    host: str
    ports: list[Json] = field(default_factory=list)
    # What they were last made to match.
    fitted_for: tuple[Needs, Restriction] | None = None
    # Why it has no port on a member's subnet, and those subnets for which another host might have one.
    unreachable: dict[str, str] = field(default_factory=dict)
    unbindable: set[str] = field(default_factory=set)

    @property
    def base(self) -> Json | None:
        return next((port for port in self.ports if port["device_owner"] == BASE_OWNER), None)

    def port_on(self, subnet: str) -> Json | None:
        """Neutron adds addresses by itself on subnets with SLAAC, so one port may be on several."""
        ports = sorted(
            self.ports, key=lambda port: (port["device_owner"] != BASE_OWNER, port["created_at"], port["id"])
        )
        return next((port for port in ports if neutron.fixed_ip(port, subnet)), None)

    def in_use(self) -> list[Json]:
        """The base port comes first."""
        subnets = sorted(self.fitted_for[0].member_subnets) if self.fitted_for else []
        return list({port["id"]: port for port in [self.base, *map(self.port_on, subnets)] if port}.values())

    @property
    def is_wired(self) -> bool:
        return self.base is not None and all(port["status"] == "ACTIVE" for port in self.in_use())

    @property
    def is_hybrid(self) -> bool:
        return self.base is not None and marks.is_hybrid(self.base)

    @property
    def is_asked_to_move(self) -> bool:
        return self.base is not None and MOVE_TAG in self.base["tags"]


class Subnets:
    """One load balancer's, with their networks' MTUs. They are kept so that a failover need not ask."""

    def __init__(self, client: neutron.Client) -> None:
        self._client = client
        self._known: dict[str, Json] = {}

    def __getitem__(self, id: str) -> Json:
        if id not in self._known:
            self.read(id, self._client)
        return self._known[id]

    def read(self, id: str, source: neutron.Client) -> None:
        subnet = source.show("subnet", id)
        kept = {key: subnet[key] for key in ("network_id", "cidr", "gateway_ip", "host_routes")}
        self._known[id] = kept | {"mtu": source.show("network", subnet["network_id"]).get("mtu")}

    def address(self, id: str, address: str) -> Json:
        cidr = f"{address}/{ipaddress.ip_network(self[id]['cidr']).prefixlen}"
        return {"cidr": cidr, "gateway": self[id]["gateway_ip"], "host_routes": self[id]["host_routes"]}

    def describe(self, wiring: Wiring, needs: Needs) -> list[Json]:
        """What a host needs to plug the ports. The first address is the one that peers use."""
        described: dict[str, Json] = {}
        for subnet in [*(subnet for subnet, _ in needs.vips), *sorted(needs.member_subnets)]:
            if (port := wiring.port_on(subnet)) and (fixed := neutron.fixed_ip(port, subnet)):
                bare = {"id": port["id"], "mac": port["mac_address"], "mtu": self[subnet]["mtu"], "addresses": []}
                described.setdefault(port["id"], bare)["addresses"].append(self.address(subnet, fixed["ip_address"]))
        return list(described.values())


class Ports:
    def __init__(self, client: neutron.Client, deployment: Callable[[], str]) -> None:
        self._client, self._deployment = client, deployment
        self._groups = SharedGroups(client, deployment)

    def find(self, **filters: object) -> list[Json]:
        ours = {"device_owner": [BASE_OWNER, MEMBER_OWNER], "project_id": self._client.project_id}
        return self._client.find("port", **ours | filters)

    def by_host(self, id: str) -> dict[str, list[Json]]:
        """Those that are bound nowhere come under the empty name."""
        found = defaultdict(list)
        for port in self.find(device_id=DEVICE + id):
            found[port[HOST] if marks.is_bound(port) else ""].append(port)
        return found

    def fit(self, wiring: Wiring, needs: Needs, restriction: Restriction, subnets: Subnets) -> None:
        """Makes what is missing and corrects what differs. It deletes nothing that works."""
        base = {
            "admin_state_up": True,
            "port_security_enabled": True,
            "security_groups": self._groups.for_base_port(restriction),
            "qos_policy_id": needs.qos_policy_id,
        }
        member = base | {"security_groups": self._groups.for_member_port(), "qos_policy_id": None}
        for port in wiring.ports:
            port["security_groups"].sort()
            wanted = base if port["device_owner"] == BASE_OWNER else member
            if changes := {key: value for key, value in wanted.items() if port.get(key) != value}:
                port |= self._client.update("port", port["id"], changes)

        def add_base() -> None:
            pairs = [{"ip_address": address} for _, address in needs.vips]
            fields = base | {"device_owner": BASE_OWNER, "allowed_address_pairs": pairs}
            self._add(wiring, needs, needs.network_id, [subnet for subnet, _ in needs.vips], fields)

        def add_member(subnet: str) -> None:
            try:
                fields = member | {"device_owner": MEMBER_OWNER}
                self._add(wiring, needs, subnets[subnet]["network_id"], [subnet], fields)
            except (BindingFailed, neutron.Error) as error:
                if isinstance(error, BindingFailed):
                    wiring.unbindable.add(subnet)
                elif not error.is_final:
                    raise
                # Tenants read it, so it names no host.
                reason = "the host does not reach that network" if subnet in wiring.unbindable else error
                wiring.unreachable[subnet] = f"no port on subnet {subnet}: {reason}"

        wiring.unreachable, wiring.unbindable = {}, set()
        missing = [subnet for subnet in sorted(needs.member_subnets) if not wiring.port_on(subnet)]
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            jobs = [] if wiring.base else [threads.submit(add_base)]
            jobs += [threads.submit(add_member, subnet) for subnet in missing]
        for job in jobs:
            job.result()
        wiring.fitted_for = needs, restriction

    def _add(self, wiring: Wiring, needs: Needs, network_id: str, subnets: list[str], fields: Json) -> None:
        fields = {key: value for key, value in fields.items() if value is not None} | {
            "name": f"octavia-lb-{needs.id}-instance",
            "network_id": network_id,
            "fixed_ips": [{"subnet_id": subnet} for subnet in subnets],
            "device_id": DEVICE + needs.id,
            HOST: wiring.host,
            PROFILE: {NOTE: marks.new_note(needs.id, self._deployment())},
        }
        unbindable = BindingFailed(f"Neutron cannot bind a port of network {network_id} to {wiring.host}")
        try:
            port = self._client.create("port", fields)
        except neutron.Error as error:
            if error.kind == "SecurityGroupNotFound":
                self._groups.forget()
            # These are for routed networks, whose subnets lie on some hosts' segments only.
            if error.kind in ("HostNotConnectedToAnySegment", "HostNotCompatibleWithFixedIps"):
                raise unbindable from error
            raise
        if not marks.is_bound(port):
            self._client.delete("port", port["id"])
            raise unbindable
        wiring.ports.append(port)

    def refresh(self, wiring: Wiring) -> bool:
        """Reads the statuses again. Says whether all the ports are still there."""
        found = self._client.find("port", id=[port["id"] for port in wiring.ports], fields=["id", "status"])
        statuses = {port["id"]: port["status"] for port in found}
        for port in wiring.ports:
            port["status"] = statuses.get(port["id"], "DOWN")
        return len(statuses) == len(wiring.ports)

    def delete(self, wiring: Wiring, keep: list[str]) -> None:
        """The base port goes first, because that is the fence."""
        for port in sorted(wiring.ports, key=lambda port: port["device_owner"] != BASE_OWNER):
            if port["id"] not in keep:
                self._client.delete("port", port["id"])
                wiring.ports.remove(port)

    def release(self, id: str) -> None:
        self.delete(Wiring("", self.find(device_id=DEVICE + id)), keep=[])

    def steer_routers(self, base: Json) -> None:
        """ML2/Open vSwitch's distributed routers ignore announcements, and send to the port that was updated last."""
        routers = {"network_id": base["network_id"], "device_owner": "network:router_interface_distributed"}
        if self._client.find("port", **routers, fields=["id"]):
            self._client.update("port", base["id"], {"admin_state_up": True})

    def ask_to_move(self, id: str) -> None:
        for port in self.find(device_id=DEVICE + id, device_owner=BASE_OWNER):
            self._client.request("PUT", f"ports/{port['id']}/tags/{MOVE_TAG}")

    def forget_move(self, wiring: Wiring) -> None:
        if wiring.base and wiring.is_asked_to_move:
            self._client.delete("port", f"{wiring.base['id']}/tags/{MOVE_TAG}")
            wiring.base["tags"].remove(MOVE_TAG)
