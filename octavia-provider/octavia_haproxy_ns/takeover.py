"""Takes a load balancer over from the amphora provider.

In the *rehearsal* its instances are built beside the amphorae and kept from the VIPs, and nothing of Octavia's changes,
so giving up only means removing them. Once they have passed, one transaction makes it this provider's. From then on,
amphorae in the database are what tells any leader to finish.
"""

import logging
import time
from typing import Protocol

from . import legacy, neutron, trial
from .amphorae import Amphora
from .hosts import Hosts
from .leadership import Deposed
from .tree import PENDING_DELETE
from .turn import ANNOUNCING, POLL, SLOWEST_RETRY, Turn

LOG = logging.getLogger(__name__)


class AmphoraRecords(Protocol):
    def amphorae_of(self, ids: list[str]) -> dict[str, list[Amphora]]: ...
    def claim(self, id: str) -> bool: ...
    def delete_servers(self, id: str) -> None: ...
    def forget_amphorae(self, id: str) -> None: ...


class Takeover:
    """Lasts for one step."""

    def __init__(self, turn: Turn, records: AmphoraRecords, client: neutron.Client, hosts: Hosts) -> None:
        self._turn, self._crew, self._records, self._client, self._hosts = turn, turn.crew, records, client, hosts

    def read(self, found: list[Amphora]) -> None:
        turn = self._turn
        is_due = found or turn.is_rehearsal
        self._crew.legacy = legacy.find(self._client, found, turn.needs) if is_due else legacy.Legacy()

    def advance(self) -> None:
        turn, crew = self._turn, self._crew
        if turn.is_rehearsal:
            return self._claim_if_ready()
        if not crew.legacy.amphorae:
            return
        serves = any(each.role == "active" and each.is_current and each.wiring.is_wired for each in crew.admitted)
        if turn.wanted and not serves:
            turn.wait("no instance has taken the VIPs from the amphorae", POLL if crew.admitted else 5 * POLL)
        elif crew.legacy.holders:
            self._fence()
        elif turn.now >= crew.clearing_at or not turn.wanted:
            self._clear_away()

    def _claim_if_ready(self) -> None:
        turn, crew = self._turn, self._crew
        if turn.tree.provisioning == PENDING_DELETE:
            turn.errand_failure = "it is being deleted"
        if not turn.wanted:
            return
        if turn.tree.is_pending:
            return turn.wait(f"it is {turn.tree.provisioning} under the amphora provider")
        ready = [each for each in crew.live if trial.lack_of(each, turn, self._hosts) is None]
        turn.wait("its instances are being tried beside the amphorae")
        if len(ready) < turn.wanted:
            return
        if not (turn.errand and turn.errand.may_commit()):
            return turn.again(POLL)
        if not crew.legacy.amphorae:
            # They have all failed, so nothing would remind a later leader of the group.
            legacy.remove_groups(self._client, crew.legacy, turn.needs)
        if self._records.claim(turn.tree.id):
            LOG.info("Load balancer %s is taken over from the amphora provider", turn.tree.id)
            turn.again(0)

    def _fence(self) -> None:
        crew = self._crew
        for port in crew.legacy.holders:
            self._client.delete("port", port["id"])
        # They may have drawn the VIPs' traffic back, also at distributed routers.
        crew.is_stale, crew.announce_until, crew.steered_for = True, time.monotonic() + ANNOUNCING, ("", set())
        self._turn.wait("the amphorae are being removed", 0)

    def _clear_away(self) -> None:
        """They carry no traffic by now, so a Nova that is down holds up only a deletion."""
        turn, crew, id = self._turn, self._crew, self._turn.tree.id
        try:
            # First, because that also ends the heartbeats from which Octavia would go on writing statuses.
            for port in crew.legacy.ports:
                self._client.delete("port", port["id"])
            self._records.delete_servers(id)
            legacy.remove_groups(self._client, crew.legacy, turn.needs)
            self._records.forget_amphorae(id)
        except Deposed:
            raise
        except Exception as error:
            crew.leftover = f"what the amphorae left cannot be removed: {error}"
            LOG.warning("Load balancer %s: %s", id, crew.leftover)
            crew.clearing_at = turn.now + SLOWEST_RETRY
            crew.retry_at = min(crew.retry_at, crew.clearing_at)
            if not turn.wanted:
                turn.wait(crew.leftover, 10 * POLL)
        else:
            LOG.info("Load balancer %s: its amphorae are deleted", id)
            crew.legacy, crew.leftover, crew.is_stale = legacy.Legacy(), None, True
            crew.announce_until = time.monotonic() + ANNOUNCING
            turn.wait("the amphorae are being removed", 0)
