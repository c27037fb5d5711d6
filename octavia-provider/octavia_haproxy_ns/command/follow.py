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


def follow(line: Line, steps: list[Step], patience: float, at_once: int | None = None) -> Iterator[Json]:
    """Gives a row for each step, also if the leader stops answering."""
    waiting, ended, got_on_at = deque(steps), 0, time.monotonic()
    running: dict[str, Step] = {}
    # What has been said of each, and where it was at first.
    notes: dict[str, list[str]] = {step.entry.id: [] for step in steps}
    homes: dict[str, set[str]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (at_once or len(steps)):
                step = waiting.popleft()
                running[step.entry.id] = step
            wishes = {id: list(step.wish) for id, step in running.items()}
            for id, news in line.ask("errands", patience, wishes=wishes).items():
                homes.setdefault(id, set(news["hosts"]))
                if news["is_over"]:
                    ended, got_on_at, step = ended + 1, time.monotonic(), running.pop(id)
                    gained = " and ".join(sorted({*news["hosts"]} - homes[id]) or news["hosts"])
                    target = step.wish.target or (None if news["failure"] else gained)
                    outcome = news["failure"] or (f"it is on {target}" if target else "it has been deleted")
                    say(f"{id}: {outcome} ({ended} of {len(steps)})")
                    yield row(step, FAILED if news["failure"] else DONE, news["failure"], target)
                elif note := news["progress"]:
                    if note not in notes[id]:
                        got_on_at = time.monotonic()
                        say(f"{id}: {note}")
                    notes[id] = [each for each in notes[id] if each != note] + [note]
            if running and time.monotonic() - got_on_at >= patience:
                raise Failure(f"nothing has got on for {patience:.0f} s")
            time.sleep(PAUSE if running else 0)
    except Failure as error:
        yield from (row(step, FAILED, ": ".join([str(error), *notes[id][-1:]])) for id, step in running.items())
        yield from (row(step, FAILED, "it was not tried") for step in waiting)
