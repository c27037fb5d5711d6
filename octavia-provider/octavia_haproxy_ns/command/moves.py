"""`drain`, `move` and `rebalance`."""

import argparse
import time
from collections.abc import Iterable, Iterator

from .. import Json, catalogue
from ..errand import Wish
from . import plan
from .base import Failure, find_ours, host_named, say
from .follow import DONE, FAILED, Moving, follow, forecast, positive, row
from .line import PAUSE, Line
from .plan import Step

HOST_PATIENCE = 15.0


def _anywhere(step: Step) -> Step:
    """Placement can try another host if the likeliest fails."""
    return Step(step.entry, Wish(step.wish.source))


class Drain(Moving):
    """Move every instance off a host, and give it no more"""

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(name)
        parser.add_argument("host", metavar="HOST")
        parser.add_argument("--cancel", action="store_true", help="Give it instances again; none moves back.")
        return parser

    def rows(self, options: argparse.Namespace) -> Iterator[Json]:
        line, name = Line(), options.host
        hosts = line.ask("hosts")["hosts"]
        host = host_named(name, hosts)

        def steps() -> list[Step]:
            return [] if options.cancel else plan.drain(hosts, line.ask("roles"), catalogue.ours(), name)

        if options.dry_run:
            yield from forecast(steps())
            return
        if host["state"] not in ("up", "faulty") and host["draining"] == options.cancel:
            remedy = "Start its agent; to drain it before that, create the file `draining` in its state directory"
            raise Failure(f"{name} keeps its own drain state, and cannot be told now: {host['reason']}. {remedy}")
        # Before they begin to leave, so that none is missing from the result.
        due = steps()
        self._tell(line, name, is_on=not options.cancel)
        if options.cancel:
            return say(f"{name} takes instances again.")
        results: dict[str, str] = {}
        while due := due or [step for step in steps() if step.entry.id not in results]:
            say(f"Moving {len(due)} from {name}")
            for result in follow(line, [*map(_anywhere, due)], options.timeout):
                results[result["id"]] = result["result"]
                yield result
            due = []
        is_empty = FAILED not in results.values()
        ending = "is empty, and takes nothing" if is_empty else "is not empty, and goes on draining"
        say(f"{name} {ending} until `drain --cancel {name}`.")

    def _tell(self, line: Line, name: str, is_on: bool) -> None:
        deadline = time.monotonic() + HOST_PATIENCE
        while host_named(name, line.ask("drain", host=name, is_on=is_on)["hosts"])["draining"] != is_on:
            if time.monotonic() > deadline:
                raise Failure(f"{name} has not confirmed it; its agent's log says why")
            time.sleep(PAUSE)


class Move(Moving):
    """Move a load balancer, or a pair's active instance, to another host"""

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(name)
        parser.add_argument("lb", metavar="LB", help="Its id or name.")
        parser.add_argument("host", metavar="HOST", nargs="?", help="By default the emptiest that can take it.")
        parser.add_argument("--from", dest="source", metavar="HOST", help="Move the instance there, such as a standby.")
        return parser

    def rows(self, options: argparse.Namespace) -> Iterable[Json]:
        entry, line, target = find_ours(options.lb), Line(), options.host
        roles = {each["host"]: each["role"] for each in line.ask("account", id=entry.id)["instances"]}
        hosts = line.ask("hosts")["hosts"]
        for name in filter(None, [target, options.source]):
            host_named(name, hosts)
        source = options.source or max(roles, key=lambda host: roles[host] == "active", default=None)
        if source is None or source not in roles:
            raise Failure(f"{entry.id} has no instance{f' on {source}' if source else ''}; see `show`")
        if source == target:
            return [row(Step(entry, Wish(source, target)), DONE, "it is there already")]
        if (roles[source], roles.get(target), len(roles)) == ("active", "standby", 2) and entry.is_pair:
            is_draining = host_named(target, hosts)["draining"]
            step = Step(entry, Wish(source, target, is_swap=True), f"{target} is draining" if is_draining else None)
        else:
            # A lone one's second instance is what an earlier command began.
            taken = roles if entry.is_pair else {source: roles[source]}
            step = plan.Board(hosts, {entry.id: taken}).step(entry, source, target)
        if options.dry_run or step.obstacle:
            return forecast([step])
        return follow(line, [step if target else _anywhere(step)], options.timeout)


class Rebalance(Moving):
    """Move instances from the fullest hosts to the emptiest"""

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(name)
        parser.add_argument("--limit", type=positive, metavar="N", help="Make at most this many moves.")
        parser.add_argument("--parallel", type=positive, default=4, metavar="N", help="At a time (default: 4).")
        return parser

    def rows(self, options: argparse.Namespace) -> Iterable[Json]:
        line = Line()
        steps = plan.rebalance(line.ask("hosts")["hosts"], line.ask("roles"), catalogue.ours())[: options.limit]
        say(f"Moves that would even out the hosts: {len(steps)}")
        return forecast(steps) if options.dry_run else follow(line, steps, options.timeout, options.parallel)
