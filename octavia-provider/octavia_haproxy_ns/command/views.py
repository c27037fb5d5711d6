"""`hosts` and `show`."""

import argparse
from collections.abc import Iterator
from typing import Any

from cliff import show

from .. import Json, database
from .base import Failure, Table, cell, find_ours
from .line import Line


class Hosts(Table):
    """List the hosts, and the controllers with their leader"""

    COLUMNS = ("name", "role", "zone", "state", "version", "instances", "load", "capacity", "draining", "reason")

    def rows(self, options: argparse.Namespace) -> Iterator[Json]:
        line = Line()
        yield from (host | {"role": "host"} for host in line.ask("hosts")["hosts"])
        for name, version in sorted(line.controllers.items()):
            yield {
                "name": name,
                "role": "leader" if name == line.leader else "follower",
                "state": "up",
                "version": version,
            }


class Show(show.ShowOne):
    """Show a load balancer's instances, and the reason for any ERROR or wait"""

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = super().get_parser(name)
        parser.add_argument("lb", metavar="LB", help="Its id or name.")
        return parser

    def take_action(self, options: argparse.Namespace) -> tuple[list[str], list[Any]]:
        entry = find_ours(options.lb)
        account = Line().ask("account", id=entry.id)
        tree = database.read(entry.id)
        if tree is None:
            raise Failure(f"{entry.id} has just been deleted")
        shown = {
            "id": entry.id,
            "name": entry.name,
            "project_id": tree.fields["project_id"],
            "provisioning_status": tree.provisioning,
            "operating_status": tree.operating,
            "vips": [vip["ip_address"] for vip in tree.fields["vips"]],
            "topology": tree.fields["topology"],
            "zone": entry.zone,
            "size": entry.size,
        } | {key: account[key] for key in ("instances", "waits_for", "errors", "remarks")}
        return list(shown), [cell(value, options) for value in shown.values()]
