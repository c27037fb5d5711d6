"""What a leader knows of one load balancer's instances. A new leader learns it again from Neutron and the hosts."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto

from .certificates import Secrets
from .legacy import Legacy
from .needs import Needs
from .ports import Subnets, Wiring
from .statuses import Report
from .totals import Totals
from .vip_port import Reservation

NEVER = float("inf")


class Phase(Enum):
    # It is in Neutron, and its host has yet to say how far it got.
    FOUND = auto()
    # It has yet to show that it can serve.
    JOINING = auto()
    ADMITTED = auto()
    # It is to hand the VIPs over.
    LEAVING = auto()
    # It is to be removed, and its ports deleted.
    RETIRING = auto()


@dataclass
class Sent:
    digest: str
    first_version: int
    first_at: float
    last_at: float = -NEVER


@dataclass(eq=False)
class Instance:
    wiring: Wiring
    phase: Phase
    # When it last made progress.
    since: float = field(default_factory=lambda: time.monotonic())
    report: Report | None = None
    heard_at: float = -NEVER
    # Whether its host is heard now, without which its report may be out of date.
    is_in_touch: bool = False
    sent: Sent | None = None
    # The hosts that it has been told of.
    peers: set[str] = field(default_factory=set)
    # It has applied a snapshot, and its ports have been connected.
    is_built: bool = False
    # It has been given the last good versions of refused objects.
    is_primed: bool = False
    # It is replaced without its help.
    is_lost: bool = False
    # When the others were found to know that.
    disowned_at: float = NEVER
    # When a port went down or it could no longer serve.
    failing_since: float = NEVER
    # What it has yet to show, while it is joining.
    lack: str | None = None

    @property
    def host(self) -> str:
        return self.wiring.host

    @property
    def role(self) -> str | None:
        return self.report.role if self.report else None

    @property
    def trouble(self) -> str:
        """What its host says is wrong, as the end of a sentence."""
        return f": {self.report.trouble}" if self.report and self.report.trouble else ""

    @property
    def is_admitted(self) -> bool:
        return self.phase in (Phase.FOUND, Phase.ADMITTED, Phase.LEAVING)

    @property
    def answer(self) -> Report | None:
        """Its report on the very snapshot that it was last sent."""
        report, sent = self.report, self.sent
        return (
            report
            if report and sent and report.digest == sent.digest and report.version >= sent.first_version
            else None
        )

    @property
    def is_current(self) -> bool:
        return self.answer is not None and not self.answer.failure

    @property
    def serves_nothing(self) -> bool:
        return self.report is not None and self.report.operating.get(self.report.id) == "ERROR"

    @property
    def claim(self) -> tuple[bool, ...]:
        """Of two that both have the VIPs, clients are taken to reach the one with the higher claim."""
        return self.role == "active", not self.serves_nothing, not (self.report and self.report.is_isolated)

    def leaves_out(self, other: "Instance") -> str | None:
        """An object that only the other serves, with the reason."""
        if not (self.report and other.report):
            return None
        ids = (self.report.refusals.keys() & other.report.operating.keys()) - self.report.operating.keys()
        return f"{min(ids)}: {self.report.refusals[min(ids)]}" if ids else None

    def enter(self, phase: Phase) -> None:
        self.phase, self.since = phase, time.monotonic()


@dataclass
class Crew:
    subnets: Subnets
    secrets: Secrets
    totals: Totals = field(default_factory=Totals)
    instances: dict[str, Instance] = field(default_factory=dict)
    # Hosts that have a copy which they should not.
    strays: set[str] = field(default_factory=set)
    # None if Neutron must be read again.
    needs: Needs | None = None
    reservation: Reservation | None = None
    # Why the addresses are not this load balancer's.
    dispossession: str | None = None
    # Whether Neutron, or a host's copy, may not be as last seen.
    is_stale: bool = False
    is_in_doubt: bool = False
    # Once it has been in doubt, no snapshot of an earlier leader's is taken on trust.
    was_in_doubt: bool = False
    # When Neutron was last found to have changed.
    changed_at: float = -NEVER
    # The instance that is being replaced by a planned move, and why it has stayed so far.
    mover: Instance | None = None
    remark: str | None = None
    # The hosts that have been tried in vain, with the reasons, and when they get another chance.
    shunned: dict[str, str] = field(default_factory=dict)
    pardon_at: float = NEVER
    failed_trials: int = 0
    pardons: int = 0
    # It waits for a host to become available.
    is_wanting: bool = False
    # The active host and all that were built, when routers were last told.
    steered_for: tuple[str, set[str]] | None = None
    announce_until: float = -NEVER
    unserved_since: float = NEVER
    pending_since: float | None = None
    # The notification that the pending change ends in.
    event: str | None = None
    unsettled_since: float | None = None
    retry_at: float = NEVER
    # What the amphora provider made, why the last of that cannot be removed, and when that is tried again.
    legacy: Legacy = field(default_factory=Legacy)
    leftover: str | None = None
    clearing_at: float = -NEVER

    @property
    def live(self) -> list[Instance]:
        return [each for each in self.instances.values() if not each.is_lost and each.phase != Phase.RETIRING]

    @property
    def admitted(self) -> list[Instance]:
        return [each for each in self.live if each.is_admitted]

    @property
    def is_understudy(self) -> bool:
        """Whether amphorae still have the VIPs."""
        return bool(self.legacy.holders) and not self.admitted

    @property
    def founder(self) -> Instance | None:
        """The new instance that takes the VIPs without waiting for a peer, because there is none to wait for."""
        if self.admitted or self.is_understudy:
            return None
        return max(self.live, key=lambda each: each.is_built, default=None)

    @property
    def model(self) -> Instance | None:
        """The one whose last report says what a new instance should serve."""
        heard = (each for each in self.instances.values() if each.is_admitted and each.report)
        return max(heard, key=lambda each: (not each.is_lost, each.claim, each.heard_at), default=None)

    def is_cut_off(self, instance: Instance) -> bool:
        """Whether it is the worse half of a split."""
        rivals = (other for other in self.admitted if other.is_in_touch and instance.is_in_touch)
        return instance.role == "active" and any(other.claim > instance.claim for other in rivals)

    def shortfall(self, instance: Instance) -> str | None:
        """What it leaves out of what an admitted instance serves by its latest snapshot."""
        lacks = (instance.leaves_out(other) for other in self.admitted if other.is_current and instance.is_current)
        return next(filter(None, lacks), None)

    def pardon(self) -> None:
        self.shunned, self.pardon_at, self.failed_trials = {}, NEVER, 0
