"""Gives a load balancer its instances: replaces those that are lost, and moves by making before it breaks."""

import logging
import time

from . import metrics, neutron, trial
from .closures import HYBRID
from .crew import NEVER, Instance, Phase
from .hosts import Demand, Hosts
from .ports import BindingFailed, Ports, Wiring
from .turn import ANNOUNCING, PATIENCE, POLL, Turn

LOG = logging.getLogger(__name__)

ERRAND = "an operator asked for a move"
NO_WAY = "does not reach a member's network"
NO_HOST = "no host in its zone has room for it and reaches its networks; the cloud's operator can see more"
# A fault of the load balancer's own would otherwise be tried on every host.
MOST_TRIALS = 3
FIRST_PARDON = 30.0
LAST_PARDON = 600.0
# For a lost instance that still runs to hear of it: from a peer, which it asks every 5 s, or by an announcement.
FAREWELL_TO_PEER = 7.0
FAREWELL_TO_STRANGER = 2.0


class Placement:
    """Lasts for one step."""

    def __init__(self, turn: Turn, ports: Ports, hosts: Hosts) -> None:
        self._turn, self._crew, self._ports, self._hosts = turn, turn.crew, ports, hosts

    def note_losses(self) -> None:
        is_unreplaced = not any(each.is_built or each.is_admitted for each in self._crew.live)
        for each in self._crew.instances.values():
            condition = self._hosts.of(each.host)
            each.is_in_touch = condition.takes_orders
            if condition.is_lost or (condition.down and each.wiring.is_asked_to_move):
                each.is_lost = True
            elif (
                each.is_lost and each.phase != Phase.RETIRING and is_unreplaced and each.host not in self._crew.shunned
            ):
                each.is_lost, each.disowned_at, each.sent = False, NEVER, None

    def arrange(self) -> None:
        turn, crew = self._turn, self._crew
        # An errand tries each host once, so that it comes to an end.
        if turn.now >= crew.pardon_at and not turn.errand:
            crew.pardon()
            crew.pardons += 1
        if not turn.wanted:
            for each in crew.instances.values():
                self._retire(each)
            return
        for each in crew.admitted:
            # It stays a standby, but of last resort.
            if each.role != "active" and crew.shortfall(each):
                each.enter(Phase.JOINING)
        self._choose_mover()
        for each in crew.live:
            self._fit(each)
            if each.phase == Phase.JOINING:
                self._judge(each)
        self._choose_mover()
        while len(crew.live) < turn.wanted + bool(crew.mover) and self._add():
            pass
        crew.is_wanting = len(crew.live) < turn.wanted + bool(crew.mover)
        if crew.mover:
            self._move(crew.mover)
        elif len(crew.live) > turn.wanted:
            self._retire(min(crew.live, key=lambda each: (each.role == "active", each.is_admitted, -each.since)))
        if not crew.live:
            turn.wait(self._why_no_host(), 5 * POLL)
            turn.for_tenant = NO_HOST
        elif not crew.mover:
            self._remark(f"it has no standby: {self._why_no_host()}" if crew.is_wanting else None)
        if turn.is_rehearsal and (crew.failed_trials >= MOST_TRIALS or self._is_stuck()):
            turn.errand_failure = self._why_no_host()
        if len(crew.admitted) == len(crew.live) == turn.wanted and not crew.mover:
            crew.pardon()
            crew.pardons = 0
        if not turn.errand:
            turn.again(crew.pardon_at - turn.now)

    def _reason_to_move(self, instance: Instance) -> str | None:
        wiring, crew = instance.wiring, self._crew
        if unfit := self._hosts.of(instance.host).unfit:
            return unfit
        if wiring.is_asked_to_move:
            return "a failover was asked for"
        if self._is_errand_for(instance):
            return ERRAND
        if self._turn.now - instance.failing_since >= PATIENCE:
            return f"it does not work on {instance.host}"
        if wiring.is_hybrid and crew.reservation and crew.reservation.restriction:
            return f"{instance.host} {HYBRID}"
        if instance.role == "active" and (shortfall := crew.shortfall(instance)):
            return f"{instance.host} cannot serve {shortfall}"
        # Only between other moves, since its replacement may be no better.
        if wiring.unbindable and (crew.mover is instance or len(crew.instances) <= self._turn.wanted):
            return f"{instance.host} {NO_WAY}"
        return None

    def _is_errand_for(self, instance: Instance | None) -> bool:
        return bool(instance and self._turn.errand and self._turn.errand.wish.source == instance.host)

    def _choose_mover(self) -> None:
        crew = self._crew
        asked = [each for each in crew.live if each.wiring.is_asked_to_move]
        # The API cannot know which is active, and that is the one to move.
        if len(asked) > 1 and any(each.role == "active" for each in asked):
            asked.remove(max(asked, key=lambda each: (crew.is_cut_off(each), each.claim)))
            for each in asked:
                self._ports.forget_move(each.wiring)
        movers = [each for each in crew.admitted if self._reason_to_move(each)]
        crew.mover = max(
            movers,
            key=lambda each: (
                each.wiring.is_asked_to_move,
                self._is_errand_for(each),
                each is crew.mover,
                each.role == "active",
            ),
            default=None,
        )
        for each in crew.live:
            if each.phase == Phase.LEAVING and each is not crew.mover:
                each.enter(Phase.ADMITTED)

    def _fit(self, instance: Instance) -> None:
        turn, wiring = self._turn, instance.wiring
        assert self._crew.reservation
        restriction = self._crew.reservation.restriction
        # Without a base port it is of format 1, perhaps on a host that awaits its upgrade.
        if wiring.fitted_for == (turn.needs, restriction) or not (wiring.base or self._hosts.heartbeat(wiring.host)):
            return
        try:
            self._ports.fit(wiring, turn.needs, restriction, self._crew.subnets)
        except BindingFailed as error:
            instance.is_lost = True
            self._shun(instance.host, str(error))

    def _add(self) -> bool:
        """Says whether it tried a host."""
        turn, crew = self._turn, self._crew
        if crew.failed_trials >= MOST_TRIALS and crew.admitted:
            return False
        host = self._hosts.claim(turn.tree.id, self._demand())
        if host is None:
            return False
        assert crew.reservation
        because = f", because {self._reason_to_move(crew.mover)}" if crew.mover else ""
        instance = crew.instances[host] = Instance(Wiring(host), Phase.JOINING)
        crew.totals.begin(host)
        try:
            self._ports.fit(instance.wiring, turn.needs, crew.reservation.restriction, crew.subnets)
            # Neutron's time is not the host's.
            instance.since, objection = time.monotonic(), self._objection_to(instance.wiring)
        except BindingFailed as error:
            objection = str(error)
        except neutron.Error as error:
            if not error.is_final:
                raise
            self._fence(instance)
            # Their addresses or their share of the quota may be what is missing.
            if error.is_shortage and (lost := [each for each in crew.instances.values() if each.is_lost]):
                for each in lost:
                    self._fence(each)
                return True
            if not crew.live:
                raise
            self._shun(host, str(error))
            crew.failed_trials = MOST_TRIALS
            return False
        if objection:
            self._fence(instance)
            self._shun(host, objection)
        else:
            LOG.info("Load balancer %s is placed on %s%s", turn.tree.id, host, because)
            turn.again(POLL)
        return True

    def _demand(self) -> Demand:
        turn, crew = self._turn, self._crew
        # The replacement of a lost instance does not wait for the operator's choice.
        is_chosen = self._is_errand_for(crew.mover) and len(crew.live) >= turn.wanted
        only = turn.errand.wish.target if turn.errand and is_chosen else None
        return Demand(turn.zone, turn.size, {*crew.instances, *crew.strays, *crew.shunned}, only)

    def _has_candidate(self) -> bool:
        return bool(self._hosts.candidates(self._demand()))

    def _is_stuck(self) -> bool:
        """It lacks an instance, and no host is left to try or about to become free."""
        crew = self._crew
        may_try = crew.failed_trials < MOST_TRIALS and self._has_candidate()
        is_retiring = any(each.phase == Phase.RETIRING for each in crew.instances.values())
        return crew.is_wanting and not (may_try or is_retiring or self._demand().only in crew.strays)

    def _objection_to(self, wiring: Wiring) -> str | None:
        crew, mover = self._crew, self._crew.mover
        if wiring.is_hybrid and crew.reservation and crew.reservation.restriction:
            return f"{wiring.host} {HYBRID}"
        if not mover:
            return None
        lacks, lacked = wiring.unreachable.keys(), mover.wiring.unreachable.keys()
        must_gain = self._reason_to_move(mover) == f"{mover.host} {NO_WAY}"
        is_good_enough = lacks < lacked if must_gain else lacks <= lacked
        return None if is_good_enough else f"{wiring.host} has {wiring.unreachable[min(lacks - lacked or lacks)]}"

    def _judge(self, new: Instance) -> None:
        """Admits a new instance, gives it up, or lets it go on."""
        turn, crew = self._turn, self._crew
        lack, is_founder = trial.lack_of(new, turn, self._hosts), new is crew.founder
        new.lack = lack.reason if lack else None
        if lack is None:
            return None if turn.is_rehearsal else new.enter(Phase.ADMITTED)
        is_overdue = turn.now - new.since >= lack.patience
        if is_overdue and lack.is_deafness and crew.mover and trial.is_to_blame(crew.mover, new, self._hosts):
            crew.mover.is_lost = True
            new.enter(Phase.JOINING)
        elif is_overdue and (not is_founder or self._has_candidate()):
            if lack.patience and not new.wiring.is_wired:
                self._hosts.note_wiring(new.host, has_worked=False)
            self._give_up(new, lack.reason)
        elif not lack.patience:
            turn.fail(lack.reason, for_tenant=new.answer.failure if new.answer else None)
        elif is_founder or (turn.tree.provisioning == "PENDING_CREATE" and lack.patience < NEVER):
            turn.wait(lack.reason)
        elif lack.patience < NEVER:
            turn.again()

    def _move(self, old: Instance) -> None:
        turn, crew = self._turn, self._crew
        others = [each for each in crew.admitted if each is not old and each.is_in_touch]
        is_replaced = len(others) >= turn.wanted
        is_stuck, target = self._is_stuck(), self._demand().only
        # With no spare host, a pair can still change sides, unless the operator wants it elsewhere.
        reliefs = (each for each in others if target in (None, each.host))
        has_relief = any(each.role != "fault" and not self._reason_to_move(each) for each in reliefs)
        is_outdone = old.role != "active" or crew.is_cut_off(old)
        has_handed_over = is_outdone and any(each.role == "active" for each in others)
        if is_replaced and has_handed_over:
            LOG.info("Load balancer %s has left %s", turn.tree.id, old.host)
            metrics.MOVES.inc()
            self._retire(old)
            crew.mover = crew.remark = None
        elif is_replaced or (is_stuck and has_relief and not has_handed_over):
            if old.phase != Phase.LEAVING:
                if turn.errand and self._reason_to_move(old) is ERRAND and not turn.errand.may_commit():
                    return turn.again(POLL)
                old.enter(Phase.LEAVING)
            elif turn.now - old.since >= PATIENCE:
                old.enter(Phase.ADMITTED)
                if not is_replaced:
                    return self._stay(old, f"its standby did not take over{old.trouble}")
                self._give_up(max(others, key=lambda each: each.since), f"no peer took over{old.trouble}")
        elif is_stuck:
            old.enter(Phase.ADMITTED)
            return self._stay(old, self._why_no_host())
        turn.again()
        if old.wiring.is_asked_to_move or old.wiring.unbindable:
            turn.wait(f"it is moving from {old.host}")

    def _stay(self, old: Instance, reason: str) -> None:
        what = "it stays" if old.role == "active" else "its standby stays"
        self._remark(f"{what} on {old.host}, although {self._reason_to_move(old)}: {reason}")
        if self._is_errand_for(old):
            self._turn.errand_failure = f"{what} on {old.host}: {reason}"
        if old.wiring.is_asked_to_move:
            self._ports.forget_move(old.wiring)
            self._turn.again(0)

    def _remark(self, remark: str | None) -> None:
        if remark and remark != self._crew.remark:
            LOG.warning("Load balancer %s: %s", self._turn.tree.id, remark)
        self._crew.remark = remark

    def _why_no_host(self) -> str:
        demand = self._demand()
        if reasons := list(dict.fromkeys(self._crew.shunned.values()))[-MOST_TRIALS:]:
            return "; ".join(reasons)
        if demand.only:
            return self._hosts.objection(demand.only, demand) or f"the instance on {demand.only} cannot take over"
        lack = f"has room for a size of {demand.size}" if self._hosts.is_any_full(demand) else "can take it"
        other, zone = "other " if self._crew.instances else "", f"in zone {demand.zone} " if demand.zone else ""
        return f"no {other}host {zone}{lack}"

    def _give_up(self, new: Instance, reason: str) -> None:
        self._crew.failed_trials += 1
        self._shun(new.host, reason)
        self._retire(new)

    def _shun(self, host: str, reason: str) -> None:
        crew = self._crew
        LOG.warning("Load balancer %s passes %s over: %s", self._turn.tree.id, host, reason)
        crew.shunned[host] = reason
        crew.pardon_at = self._turn.now + min(FIRST_PARDON * 2 ** min(crew.pardons, 8), LAST_PARDON)

    def _retire(self, instance: Instance) -> None:
        if instance.phase != Phase.RETIRING:
            instance.enter(Phase.RETIRING)
            self._crew.strays.add(instance.host)

    def clear_away(self) -> None:
        """Deletes the ports of instances that have been removed, and of lost ones that others have replaced."""
        turn, crew = self._turn, self._crew
        is_succeeded = bool(crew.admitted) and all(each.is_current for each in crew.admitted)
        for each in list(crew.instances.values()):
            takes_orders = self._hosts.of(each.host).takes_orders
            if each.is_lost and each.phase != Phase.RETIRING:
                if is_succeeded:
                    each.disowned_at = min(each.disowned_at, turn.now)
                is_peer = any(each.host in other.peers for other in crew.live)
                farewell = 0 if takes_orders else FAREWELL_TO_PEER if is_peer else FAREWELL_TO_STRANGER
                if turn.now < each.disowned_at + farewell:
                    turn.again(each.disowned_at + farewell - turn.now)
                    continue
                self._retire(each)
            if each.phase == Phase.RETIRING:
                if each.host in crew.strays and takes_orders and turn.now - each.since < PATIENCE:
                    if each.wiring.is_asked_to_move or not turn.wanted:
                        turn.wait(f"{each.host} has not removed it")
                else:
                    self._fence(each)
                    turn.again(0)
                    if each.wiring.is_asked_to_move:
                        turn.wait("the others have yet to hear of the move")

    def _fence(self, instance: Instance) -> None:
        self._ports.delete(instance.wiring, keep=[])
        del self._crew.instances[instance.host]
        self._hosts.place(self._turn.tree.id, self._crew.instances, self._turn.size)
        if instance.sent:
            # It may have drawn the VIPs' traffic to itself.
            self._crew.announce_until = time.monotonic() + ANNOUNCING
            # It may have had the last address of a member's subnet.
            self._crew.is_stale |= any(each.wiring.unreachable for each in self._crew.live)
        if instance.is_lost:
            LOG.info("Load balancer %s: its ports on %s are deleted", self._turn.tree.id, instance.host)
            metrics.LOSSES.inc()
            self._crew.strays.add(instance.host)
