"""Has the leader carry steps out, and reports on them."""

import argparse
import time
from collections import deque
from collections.abc import Iterator

from .. import Json
from .base import Failure, Table, say
from .line import PAUSE, Line
from .plan import Step

DONE, FAILED, PLANNED = "done", "failed", "planned"
LASTING = 8.0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def row(step: Step, result: str, reason: str | None = None, target: str | None = None) -> Json:
    source, target = step.wish.source or "amphorae", target or step.wish.target
    return {
        "id": step.entry.id,
        "name": step.entry.name,
        "from": source,
        "to": target,
        "result": result,
        "reason": reason,
    }


def forecast(steps: list[Step]) -> list[Json]:
    return [row(step, FAILED if step.obstacle else PLANNED, step.obstacle) for step in steps]


class Moving(Table):
    COLUMNS = ("id", "name", "from", "to", "result", "reason")

    def get_parser(self, name: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = super().get_parser(name)
        parser.add_argument("--dry-run", action="store_true", help="Say what would be done, and change nothing.")
        meaning = "Give up when nothing has got on for this long (default: 120)."
        parser.add_argument("--timeout", type=positive, default=120, metavar="SECONDS", help=meaning)
        return parser

    def is_failure(self, row: Json) -> bool:
        return bool(row["result"] == FAILED)


class Watch:
    """Tells of one step's progress."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.hindrance: str | None = None
        self._hindered_at = 0.0
        self._said: set[str] = set()
        self._first_hosts: set[str] | None = None

    def hear(self, news: Json) -> bool:
        """Says whether it has got on."""
        if self._first_hosts is None:
            self._first_hosts = set(news["hosts"])
        if news["hindrance"] != self.hindrance:
            self.hindrance, self._hindered_at = news["hindrance"], time.monotonic()
        # Every move passes through states that would read as faults.
        is_lasting = time.monotonic() - self._hindered_at >= LASTING
        new = [it for it in (news["stage"], is_lasting and self.hindrance) if it and it not in self._said]
        for note in new:
            say(f"{self.step.entry.id}: {note}")
        self._said.update(new)
        return bool(new)

    def result(self, news: Json) -> Json:
        if news["failure"]:
            return row(self.step, FAILED, news["failure"])
        if not news["hosts"]:
            return row(self.step, DONE, "it has been deleted") | {"to": None}
        gained = sorted({*news["hosts"]} - (self._first_hosts or set())) if self.step.wish.source else []
        return row(self.step, DONE, target=self.step.wish.target or " and ".join(gained or news["hosts"]))


def follow(line: Line, steps: list[Step], patience: float, at_once: int | None = None) -> Iterator[Json]:
    """Gives a row for each step, also if the leader stops answering."""
    waiting, ended, got_on_at = deque(steps), 0, time.monotonic()
    running: dict[str, Watch] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (at_once or len(steps)):
                step = waiting.popleft()
                running[step.entry.id] = Watch(step)
            wishes = {id: list(watch.step.wish) for id, watch in running.items()}
            for id, news in line.ask("errands", patience, wishes=wishes).items():
                if news["is_over"]:
                    ended, got_on_at, result = ended + 1, time.monotonic(), running.pop(id).result(news)
                    say(f"{id}: {result['reason'] or 'it is on ' + result['to']} ({ended} of {len(steps)})")
                    yield result
                elif running[id].hear(news):
                    got_on_at = time.monotonic()
            if running and time.monotonic() - got_on_at >= patience:
                raise Failure(f"nothing has got on for {patience:.0f} s")
            time.sleep(PAUSE if running else 0)
    except Failure as error:
        for watch in running.values():
            yield row(watch.step, FAILED, ": ".join(filter(None, [str(error), watch.hindrance])))
        yield from (row(step, FAILED, "it was not tried") for step in waiting)
