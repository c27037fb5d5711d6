"""Neutron's REST API, with the credentials that octavia.conf has for it."""

import functools
import ipaddress
from collections.abc import Callable
from typing import Any

from keystoneauth1 import exceptions, loading
from octavia.common import keystone
from oslo_config import cfg

from . import Json

TIMEOUT = 30
# Those that are kept open. Each request at a time beyond them costs a handshake and a warning.
CONNECTIONS = 64


class Error(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(f"Neutron answered {status}: {message}")
        self.status = status
        self.kind = kind
        self.is_shortage = kind in ("OverQuota", "IpAddressGenerationFailure")
        # Whether asking again is pointless until someone acts.
        self.is_final = status in (400, 403, 404) or self.is_shortage


class Client:
    def __init__(self, adapter: Any, before_writing: Callable[[], None]) -> None:
        self._adapter, self._before_writing = adapter, before_writing
        self._root = adapter.get_endpoint().rstrip("/").removesuffix("/v2.0") + "/v2.0/"
        self.project_id: str = adapter.get_project_id()

    def request(
        self, method: str, path: str, body: Json | None = None, revision: int | None = None, **query: Any
    ) -> Json:
        """With a `revision`, it fails if the object has changed since."""
        if method != "GET":
            self._before_writing()
        try:
            headers = {} if revision is None else {"If-Match": f"revision_number={revision}"}
            options = {"json": body, "headers": headers, "params": query, "raise_exc": False, "timeout": TIMEOUT}
            response = self._adapter.request(self._root + path, method, **options)
        except exceptions.ClientException as error:
            raise Error(503, "", str(error)) from error
        if response.ok:
            return dict(response.json() or {}) if response.content else {}
        try:
            fault = response.json()["NeutronError"]
            kind, message = fault["type"], fault["message"]
        except (ValueError, KeyError, TypeError):
            kind, message = "", response.reason
        raise Error(response.status_code, kind, message)

    def show(self, kind: str, id: str) -> Json:
        return dict(self.request("GET", f"{_path(kind)}/{id}")[kind])

    def find(self, kind: str, **filters: Any) -> list[Json]:
        found: list[Json] = []
        while True:
            page = self.request("GET", _path(kind), **filters)
            found += page[f"{kind}s"]
            if not page[f"{kind}s"] or not any(link["rel"] == "next" for link in page.get(f"{kind}s_links", [])):
                return found
            filters["marker"] = found[-1]["id"]

    def create(self, kind: str, fields: Json) -> Json:
        return dict(self.request("POST", _path(kind), {kind: fields})[kind])

    def update(self, kind: str, id: str, fields: Json, revision: int | None = None) -> Json:
        return dict(self.request("PUT", f"{_path(kind)}/{id}", {kind: fields}, revision)[kind])

    def delete(self, kind: str, id: str) -> None:
        try:
            self.request("DELETE", f"{_path(kind)}/{id}")
        except Error as error:
            if error.status != 404:
                raise


def _path(kind: str) -> str:
    return kind.replace("_", "-") + "s"


def fixed_ip(port: Json, subnet_id: str, address: str | None = None) -> Json | None:
    """The port's address on the subnet. If it must be this `address`, that may be spelt in any way."""
    for fixed in port["fixed_ips"]:
        is_address = not address or ipaddress.ip_address(fixed["ip_address"]) == ipaddress.ip_address(address)
        if fixed["subnet_id"] == subnet_id and is_address:
            return dict(fixed)
    return None


@functools.cache
def _adapter() -> Any:
    session = keystone.KeystoneSession("neutron").get_session()
    for transport in session.session.adapters.values():
        transport.init_poolmanager(connections=10, maxsize=CONNECTIONS)
    return loading.load_adapter_from_conf_options(cfg.CONF, "neutron", session=session, service_type="network")


def connect(before_writing: Callable[[], None] = lambda: None) -> Client:
    return Client(_adapter(), before_writing)
