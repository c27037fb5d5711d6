"""A stand-in for Neutron's API under OVN: dictionaries behind HTTP, as slow as `large_cloud_delays.py` found it."""

import bisect
import ipaddress
import json
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

Json = dict[str, Any]

DELAYS: dict[str, float] = json.loads(Path(__file__).with_name("large_cloud_delays.json").read_text())
WRITES = {"POST": "create", "PUT": "update", "DELETE": "delete"}
INDEXED = ("device_id", "network_id", "name", "binding:host_id")
COMMON: Json = {"name": "", "description": "", "tags": [], "revision_number": 1, "created_at": "2026-01-01T00:00:00Z"}
DEFAULTS: dict[str, Json] = {
    "networks": {"mtu": 1442, "subnets": [], "admin_state_up": True, "status": "ACTIVE", "port_security_enabled": True},
    "subnets": {"ip_version": 4, "host_routes": [], "dns_nameservers": [], "allocation_pools": [], "service_types": []},
    "security-groups": {"stateful": True, "security_group_rules": []},
    "security-group-rules": {},
    "agents": {"agent_type": "OVN Controller agent", "alive": True},
    "ports": {
        "admin_state_up": True,
        "status": "DOWN",
        "allowed_address_pairs": [],
        "extra_dhcp_opts": [],
        "port_security_enabled": True,
        "qos_policy_id": None,
        "qos_network_policy_id": None,
        "resource_request": None,
        "binding:host_id": "",
        "binding:vnic_type": "normal",
        "binding:vif_type": "unbound",
        "binding:vif_details": {},
    },
}
BOUND = {
    "binding:vif_type": "ovs",
    "binding:vif_details": {
        "port_filter": True,
        "connectivity": "l2",
        "ovs_create_tap": True,
        "bridge_name": "br-int",
        "datapath_type": "system",
        "bound_drivers": {"0": "ovn"},
    },
}


class Table:
    def __init__(self) -> None:
        self.rows: dict[str, Json] = {}
        self._order: list[str] = []
        self._index: dict[tuple[str, str], set[str]] = defaultdict(set)

    def put(self, row: Json) -> None:
        self.remove(row["id"])
        self.rows[row["id"]] = row
        bisect.insort(self._order, row["id"])
        for key in row.keys() & INDEXED:
            self._index[key, row[key]].add(row["id"])

    def remove(self, id: str) -> None:
        if row := self.rows.pop(id, None):
            del self._order[bisect.bisect_left(self._order, id)]
            for key in row.keys() & INDEXED:
                self._index[key, row[key]].remove(id)

    def count(self, key: str, value: str) -> int:
        return len(self._index[key, value])

    def find(self, filters: dict[str, list[str]], after: str = "") -> Iterator[Json]:
        """In the order of their ids."""
        ids = self._order
        if "id" in filters:
            ids = sorted(self.rows.keys() & filters["id"])
        elif key := next((key for key in INDEXED if key in filters), None):
            ids = sorted({id for value in filters[key] for id in self._index.get((key, value), ())})
        rows: Iterable[Json] = (self.rows[id] for id in ids[bisect.bisect(ids, after) :])
        return (row for row in rows if all(row[key] in values for key, values in filters.items()))


class Neutron:
    def __init__(self, address: str, project_id: str, workers: int) -> None:
        """It serves as many requests at a time as it has `workers`. What names no project is that of `project_id`."""
        self._root, self._project_id = f"http://{address}:9696/v2.0/", project_id
        self._tables = {kind: Table() for kind in DEFAULTS}
        self._lock, self._workers = threading.RLock(), threading.Semaphore(workers)
        self._requests: Counter[str] = Counter()
        neutron = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

            def respond(self) -> None:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                status, answer = neutron.serve(self.command, self.path, body)
                self.send_response_only(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

            do_GET = do_POST = do_PUT = do_DELETE = respond

        ThreadingHTTPServer.request_queue_size = 128
        threading.Thread(target=ThreadingHTTPServer((address, 9696), Handler).serve_forever, daemon=True).start()

    def requests(self) -> Counter[str]:
        """How many it has had, by method."""
        return self._requests

    def serve(self, method: str, target: str, body: Json) -> tuple[int, bytes]:
        # As uWSGI and Apache do by default.
        if len(target) > 8000:
            return 414, b""
        place = urlsplit(target)
        kind, _, id = place.path.removeprefix("/v2.0").strip("/").partition("/")
        with self._workers:
            began = time.monotonic()
            with self._lock:
                self._requests[method] += 1
                if not kind:
                    version = {"id": "v2.0", "status": "CURRENT", "links": [{"rel": "self", "href": self._root}]}
                    return 200, json.dumps({"versions": [version]}).encode()
                if kind == "extensions":
                    return 200, json.dumps({"extension": {"alias": id}}).encode()
                if id and id not in self._tables[kind].rows:
                    return 404, json.dumps({"NeutronError": {"type": "NotFound", "message": id}}).encode()
                answer, delay = self._act(method, kind, id, parse_qs(place.query), body)
                encoded = json.dumps(answer).encode()
            time.sleep(max(0, began + delay - time.monotonic()))
        return 200, encoded

    def _act(self, method: str, kind: str, id: str, query: dict[str, list[str]], body: Json) -> tuple[Json, float]:
        table, singular = self._tables[kind], kind.replace("-", "_")[:-1]
        if method == "GET":
            return ({singular: table.rows[id]}, DELAYS[f"show {kind}"]) if id else self._list(kind, query)
        if method == "POST":
            id = self.create(kind, body[singular])["id"]
        elif method == "PUT":
            self._update(kind, id, body[singular])
        else:
            table.remove(id)
        return {singular: table.rows.get(id)}, DELAYS[WRITES[method]]

    def _list(self, kind: str, query: dict[str, list[str]]) -> tuple[Json, float]:
        fields, limit = query.pop("fields", None), int(query.pop("limit", ["0"])[0]) or None
        after = query.pop("marker", [""])[0]
        rows = list(islice(self._tables[kind].find(query, after), limit))
        each = DELAYS["each of ports, with fields" if fields and kind == "ports" else f"each of {kind}"]
        name = kind.replace("-", "_")
        answer = {name: [{key: row[key] for key in fields if key in row} for row in rows] if fields else rows}
        links = {f"{name}_links": [{"rel": "next"}]} if len(rows) == limit else {}
        return answer | links, DELAYS[f"list {kind}"] + len(rows) * each

    def _update(self, kind: str, id: str, fields: Json) -> None:
        with self._lock:
            if row := self._tables[kind].rows.get(id):
                self._tables[kind].put(row | fields | {"revision_number": row["revision_number"] + 1})

    def create(self, kind: str, fields: Json) -> Json:
        with self._lock:
            row: Json = COMMON | DEFAULTS[kind] | {"id": str(uuid.uuid4()), "project_id": self._project_id} | fields
            row |= {"tenant_id": row["project_id"], "updated_at": row["created_at"]}
            if kind == "ports":
                row["mac_address"] = "fa:16:3e:" + uuid.uuid4().bytes[:3].hex(":")
                row["fixed_ips"] = [{"ip_address": self._free_address(it["subnet_id"])} | it for it in row["fixed_ips"]]
                row |= BOUND if row["binding:host_id"] else {}
            elif kind == "security-group-rules":
                groups, id = self._tables["security-groups"], row["security_group_id"]
                groups.put(groups.rows[id] | {"security_group_rules": [*groups.rows[id]["security_group_rules"], row]})
            self._tables[kind].put(row)
            return row

    def _free_address(self, subnet_id: str) -> str:
        subnet = self._tables["subnets"].rows[subnet_id]
        ports = self.find("ports", network_id=subnet["network_id"])
        taken = {subnet["gateway_ip"], *(fixed["ip_address"] for port in ports for fixed in port["fixed_ips"])}
        return next(it for it in map(str, ipaddress.ip_network(subnet["cidr"]).hosts()) if it not in taken)

    def find(self, kind: str, **filters: str) -> list[Json]:
        with self._lock:
            return list(self._tables[kind].find({key: [value] for key, value in filters.items()}))

    def count_on(self, host: str) -> int:
        with self._lock:
            return self._tables["ports"].count("binding:host_id", host)

    def load(self, kind: str, rows: list[Json]) -> None:
        with self._lock:
            for row in rows:
                self._tables[kind].put(row)

    def plug(self, balancer: str, port_ids: list[str]) -> None:
        """A host has plugged them. OVN connects them, and empties the VIP port's profile when it hears of the VIP."""

        def connect() -> None:
            for id in port_ids:
                self._update("ports", id, {"status": "ACTIVE"})
            for port in self.find("ports", device_id=f"lb-{balancer}", device_owner="compute:haproxy_ns"):
                self._update("ports", port["id"], {"binding:profile": {}})

        threading.Timer(DELAYS["connect"], connect).start()
