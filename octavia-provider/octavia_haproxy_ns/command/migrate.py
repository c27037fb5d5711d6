"""`migrate`"""

import argparse
from collections.abc import Iterable

from .. import PROVIDER, Json, amphorae, database, neutron
from ..errand import Wish
from . import eligibility
from .base import Failure, find, say
from .follow import DONE, FAILED, PLANNED, Moving, follow, row
from .line import Line
from .plan import Board, Step


class Migrate(Moving):
    """Take a load balancer over from the amphora provider, with its id, addresses and floating IP"""

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(name)
        parser.add_argument("lb", metavar="LB", help="Its id or name.")
        return parser

    def rows(self, options: argparse.Namespace) -> Iterable[Json]:
        entry = find(options.lb)
        step, tree = Step(entry, Wish()), database.read(entry.id)
        if tree is None:
            raise Failure(f"{entry.id} is of the provider {entry.provider}, not the amphora's")
        line = Line()
        if tree.fields["provider"] == PROVIDER:
            if not amphorae.read(entry.id) and not tree.is_pending:
                return [row(step, DONE, "it is this provider's already") | {"from": None}]
            say(f"{entry.id} is this provider's already, so only what an earlier run left is done.")
            return [row(step, PLANNED)] if options.dry_run else follow(line, [step], options.timeout)

        obstacles = list(eligibility.obstacles(tree, neutron.connect()))
        # Instances that an earlier run left count as load, and will be used again.
        begun = line.ask("roles").get(entry.id, {})
        board = Board(line.ask("hosts")["hosts"], {})
        hosts = list(begun)
        while len(hosts) < 1 + entry.is_pair and (host := board.emptiest(entry, board.hosts.keys() - hosts)):
            hosts.append(host)
        if len(hosts) < 1 + entry.is_pair:
            wanted, zone = "two hosts" if entry.is_pair else "a host", f" in zone {entry.zone}" if entry.zone else ""
            obstacles.append(f"it needs {wanted}{zone} with room; see `hosts`")
        for pool in eligibility.unchecked_pools(tree):
            say(f"Pool {pool} has no health monitor, so nothing will test that its members admit the new addresses.")
        if obstacles:
            return [row(step, FAILED, obstacle) for obstacle in obstacles]
        return (
            [row(step, PLANNED, target=" and ".join(hosts))]
            if options.dry_run
            else follow(line, [step], options.timeout)
        )
