"""Answers an agent in its Neutron mode as neutron-lbaas would, which today's Neutron no longer has.

tests/neutron has the real server, but no Keystone or Barbican.
"""

import socket
from typing import Any

import oslo_messaging as messaging
from cloud import CONTROLLER, Json
from oslo_config import cfg


class EntityNotFound(Exception):
    """The agent knows it by this name."""


class Plugin:
    """Has one load balancer, until `model` is None."""

    target = messaging.Target(version="1.2")

    def __init__(self, model: Json) -> None:
        self.model: Json | None = model
        self.statuses: dict[str, str] = {}
        self._transport = messaging.get_rpc_transport(cfg.ConfigOpts(), url=f"rabbit://lab:lab@{CONTROLLER}:5672/")
        target = messaging.Target(exchange="neutron", topic="n-lbaasv2-plugin", server=socket.gethostname())
        self._server = messaging.get_rpc_server(self._transport, target, [self])

    def __enter__(self) -> "Plugin":
        self._server.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._server.stop()
        self._server.wait()
        self._transport.cleanup()

    def report_state(self, context: Json, **arguments: Any) -> str:
        return "alive"

    def get_ready_devices(self, context: Json, host: str) -> list[str]:
        return [self.model["id"]] if self.model else []

    @messaging.expected_exceptions(EntityNotFound)
    def get_loadbalancer(self, context: Json, loadbalancer_id: str) -> Json:
        if self.model is None:
            raise EntityNotFound(loadbalancer_id)
        return self.model

    def update_status(self, context: Json, obj_id: str, provisioning_status: str | None, **others: Any) -> None:
        if provisioning_status:
            self.statuses[obj_id] = provisioning_status

    def plug_vip_port(self, context: Json, **arguments: Any) -> None:
        """The test binds its own port."""

    def update_loadbalancer_stats(self, context: Json, **arguments: Any) -> None:
        """Nothing here reads them."""
