"""What an operator's command has asked for. The command repeats it, so it needs no store to outlast a leader."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

# An errand whose command has been silent for this long is dropped, and what it had begun is undone.
ATTENTION = 30.0
# One that has asked this lately is taken to be running.
PRESENCE = 5.0


class Wish(NamedTuple):
    # The host to leave. None stands for the amphorae.
    source: str | None = None
    # None leaves the choice to placement.
    target: str | None = None
    # The target has the standby, so only the VIPs move.
    is_swap: bool = False

    def covers(self, other: "Wish") -> bool:
        return other == self or (other == Wish(self.source) and not self.is_swap)


@dataclass
class Errand:
    wish: Wish
    # The commands that wait for it.
    askers: set[str]
    asked_at: float = field(default_factory=lambda: time.monotonic())
    has_begun: bool = False
    is_over: bool = False
    failure: str | None = None
    _ready_at: float | None = None

    @property
    def is_attended(self) -> bool:
        return not self.is_over and time.monotonic() - self.asked_at < PRESENCE

    def may_commit(self) -> bool:
        """What cannot be undone waits for the command to ask once more, so that one which has ended causes nothing."""
        if self._ready_at is None:
            self._ready_at = time.monotonic()
        return self.is_attended and self.asked_at > self._ready_at

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.asked_at >= ATTENTION

    def end(self, failure: str | None = None) -> None:
        if not self.is_over:
            self.failure, self.is_over = failure, True
