"""One step's view of a load balancer, and what the step finds that it must wait for."""

import time
from dataclasses import dataclass, field

from . import PROVIDER
from .crew import NEVER, Crew
from .errand import Errand
from .limits import size_of
from .needs import Needs, needs_of
from .tree import PENDING_DELETE, Node

RESEND = 2.0
POLL = 0.3
# A port that Neutron calls connected may carry nothing for a moment longer.
ANNOUNCING = 1.5
# For a host to build an instance, for its L2 agent to connect it, for it to hear its peer, and for a handover.
PATIENCE = 20.0
# A change that has not taken effect in this time is given ERROR. Attempts go on, and success clears the ERROR.
DEADLINE = 300.0
SLOWEST_RETRY = 60.0


@dataclass
class Turn:
    tree: Node
    crew: Crew
    # Of the orders that it sends.
    version: int
    errand: Errand | None = None
    now: float = field(default_factory=lambda: time.monotonic())
    # Why the load balancer is not yet as the database has it.
    obstacle: str | None = None
    # The same without the operator's secrets, where there is such a reason.
    for_tenant: str | None = None
    # Why the errand cannot be done.
    errand_failure: str | None = None
    # Whether waiting is pointless.
    is_hopeless: bool = False
    next_after: float = NEVER
    needs: Needs = field(init=False)

    def __post_init__(self) -> None:
        self.needs = needs_of(self.tree)

    @property
    def zone(self) -> str | None:
        zone: str | None = self.tree.fields["availability_zone"].get("compute_zone")
        return zone

    @property
    def size(self) -> int:
        return size_of(self.tree.fields["flavor"])

    @property
    def is_rehearsal(self) -> bool:
        """It is the amphora provider's, so nothing of Octavia's or of the tenant's may be changed."""
        return bool(self.tree.fields["provider"] != PROVIDER)

    @property
    def wanted(self) -> int:
        """How many instances it should have."""
        if self.crew.dispossession or self.tree.provisioning == PENDING_DELETE:
            return 0
        if self.is_rehearsal and not (self.errand and self.errand.wish.source is None):
            return 0
        return 2 if self.tree.fields["topology"] == "ACTIVE_STANDBY" else 1

    def again(self, after: float = RESEND) -> None:
        self.next_after = max(0, min(self.next_after, after))

    def wait(self, obstacle: str, after: float = RESEND) -> None:
        self.obstacle = self.obstacle or obstacle
        self.again(after)

    def fail(self, obstacle: str, for_tenant: str | None = None) -> None:
        self.obstacle, self.for_tenant, self.is_hopeless = obstacle, for_tenant, True
