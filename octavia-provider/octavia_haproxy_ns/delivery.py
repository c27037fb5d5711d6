"""Sends each instance its snapshot until it has answered, and hosts that should have no copy the order to remove it."""

import json

from . import Json, neutron, sealing, snapshot
from .certificates import needed_by, references
from .closures import closed_listeners
from .crew import NEVER, Crew, Instance, Phase, Sent
from .hosts import Hosts
from .ports import Ports
from .turn import ANNOUNCING, PATIENCE, POLL, RESEND, Turn


class Delivery:
    """Lasts for one step."""

    def __init__(self, turn: Turn, ports: Ports, hosts: Hosts) -> None:
        self._turn, self._crew, self._ports, self._hosts = turn, turn.crew, ports, hosts

    def ask_those_found(self) -> bool:
        """Says whether enough is known of the instances to give orders."""
        for each in self._crew.instances.values():
            if each.phase == Phase.FOUND and each.report:
                has_served = each.report.version and not each.report.is_removed and each.report.standing != "joining"
                each.enter(Phase.ADMITTED if has_served else Phase.JOINING)
                each.is_built = each.is_primed = bool(has_served)
        unheard = [
            each.host for each in self._crew.live if each.phase == Phase.FOUND and self._hosts.heartbeat(each.host)
        ]
        for host in unheard:
            self._hosts.order(host, "ask", id=self._turn.tree.id)
            self._turn.wait(f"{host} has not said what it has")
        return not unheard

    def observe(self) -> None:
        turn, crew = self._turn, self._crew
        for each in crew.live:
            wiring = each.wiring
            if wiring.base and not wiring.is_wired and each.report:
                crew.is_stale |= not self._ports.refresh(wiring)
                if wiring.is_wired:
                    self._hosts.note_wiring(each.host, has_worked=True)
                    crew.announce_until = turn.now + ANNOUNCING
            if not each.is_built and each.is_current and wiring.is_wired:
                each.is_built, each.since = True, turn.now
            is_failing = (
                each.role == "fault"
                or crew.is_cut_off(each)
                or any(port["status"] == "DOWN" for port in wiring.in_use())
            )
            each.failing_since = min(each.failing_since, turn.now) if is_failing and each.is_admitted else NEVER
            if turn.now - each.failing_since < PATIENCE:
                turn.again(each.failing_since + PATIENCE - turn.now)

    def deliver(self) -> None:
        turn, crew = self._turn, self._crew
        for each in crew.live:
            if each.wiring.fitted_for:
                self._send(each)
            if not each.wiring.is_wired:
                is_recent = turn.now - max(each.since, crew.unsettled_since or -NEVER) < PATIENCE
                turn.again(POLL if is_recent else 5 * RESEND)
            if each.is_admitted and not self._hosts.of(each.host).down:
                self._await(each)
        self._keep_secrets_in_use()
        if turn.now < crew.announce_until:
            for each in crew.live:
                if each.role == "active":
                    self._hosts.order(each.host, "announce", id=turn.tree.id)
            turn.again(POLL)

    def steer_routers(self) -> None:
        """After a takeover, and after another instance's port has come or gone."""
        crew, active = self._crew, self._crew.model
        if active and active.role == "active" and active.wiring.base and not active.is_lost:
            state = active.host, {each.host for each in crew.instances.values() if each.is_built}
            if state != crew.steered_for and (crew.steered_for or len(crew.instances) > 1):
                self._ports.steer_routers(active.wiring.base)
            crew.steered_for = state

    def _keep_secrets_in_use(self) -> None:
        """Also those of last good versions, which a new instance would need."""
        if not all(each.is_current for each in self._crew.live):
            return
        model = self._crew.model
        stand_ins = [json.loads(text) for text in model.report.stand_ins.values()] if model and model.report else []
        used = {
            reference
            for fields in [node.fields for node in self._turn.tree.children] + stand_ins
            for reference in references(fields)
        }
        self._crew.secrets.keep_only(used)

    def _await(self, instance: Instance) -> None:
        turn, host, answer = self._turn, instance.host, instance.answer
        if answer is None and not self._hosts.heartbeat(host):
            with self._hosts.fleet() as fleet:
                # Its return causes a step.
                turn.wait(fleet.why_no_orders(host), PATIENCE)
        elif answer is None:
            turn.wait(f"{host} has not applied the change{instance.trouble}")
        elif answer.failure:
            turn.fail(f"{host} cannot serve it: {answer.failure}", for_tenant=answer.failure)
        elif not instance.wiring.fitted_for:
            turn.wait(f"the ports on {host} have not been checked")
        elif not instance.wiring.is_wired:
            turn.wait(f"the L2 agent on {host} has not connected the ports", 5 * RESEND)
        else:
            self._ports.delete(
                instance.wiring, [port["id"] for port in instance.wiring.in_use()] + answer.leftover_ports
            )

    def _send(self, instance: Instance) -> None:
        turn, crew, model = self._turn, self._crew, self._crew.model
        stand_ins = model.report.stand_ins if model and model.report and not instance.is_primed else {}
        description = self._describe(instance, stand_ins)
        digest = snapshot.digest(description)
        if instance.sent is None and (version := self._earlier_version(instance, description, digest)):
            instance.sent = Sent(digest, version, turn.now)
        if instance.sent is None or instance.sent.digest != digest:
            instance.sent = Sent(digest, turn.version, turn.now)
        if not instance.is_primed and (instance.answer or not stand_ins):
            instance.is_primed = True
            if stand_ins:
                return self._send(instance)
        if instance.answer:
            return
        if turn.now - instance.sent.last_at >= RESEND:
            secrets = crew.secrets.collect(needed_by(description["load_balancer"]), turn.tree)
            if beat := self._hosts.heartbeat(instance.host):
                sealed = sealing.seal(secrets, beat.key, turn.tree.id, turn.version) if secrets else None
                built = snapshot.build(turn.tree.id, description, turn.version, sealed)
                self._hosts.order(instance.host, "apply", snapshot=built)
                instance.sent.last_at = turn.now
        if self._hosts.heartbeat(instance.host):
            turn.again()

    def _earlier_version(self, instance: Instance, description: Json, digest: str) -> int | None:
        """With which an earlier leader sent this very snapshot, if the host serves that without a fault."""
        report = instance.report
        if self._crew.was_in_doubt or not (report and report.digest == digest and instance.is_admitted):
            return None
        is_faulty = report.failure or report.trouble or report.refusals or report.role == "fault"
        # The digest does not cover secrets, and a leader must have them before it needs them.
        return None if is_faulty or needed_by(description["load_balancer"]) else report.version

    def _describe(self, instance: Instance, stand_ins: dict[str, str]) -> Json:
        turn, crew = self._turn, self._crew
        vips = [crew.subnets.address(subnet, address) for subnet, address in turn.needs.vips]
        base, *others = crew.subnets.describe(instance.wiring, turn.needs)
        is_joining = turn.is_rehearsal or (instance.phase == Phase.JOINING and instance is not crew.founder)
        standing = "joining" if is_joining else "leaving" if instance.phase == Phase.LEAVING else "willing"
        closed = closed_listeners(turn, instance)
        return {
            "load_balancer": snapshot.describe(turn.tree, vips, instance.wiring.unreachable, closed, stand_ins),
            "instance": {
                "vip_port": base,
                "member_ports": others,
                "peers": self._peers(instance),
                "standing": standing,
            },
            "inherited": crew.totals.inherited(),
            "remark": next(iter(closed.values()), crew.remark),
        }

    def _peers(self, instance: Instance) -> list[Json]:
        """One that cannot be heard yet is left out, and one that is going stays until its ports have gone."""
        crew, subnet, peers = self._crew, self._turn.needs.vips[0][0], {}
        if crew.is_understudy or self._turn.is_rehearsal:
            # A joining instance stays off the VIPs until it hears a peer, and these never answer.
            return [
                snapshot.peer(f"amphora-{port['id']}", fixed["ip_address"], port["mac_address"], False)
                for port in crew.legacy.holders
                if (fixed := neutron.fixed_ip(port, subnet))
            ]
        for other in crew.instances.values():
            is_due = other in crew.live and (other.is_admitted or other.is_built or other is crew.founder)
            if other is instance or not (is_due or other.host in instance.peers):
                continue
            if (base := other.wiring.base) and (fixed := neutron.fixed_ip(base, subnet)):
                peers[other.host] = snapshot.peer(other.host, fixed["ip_address"], base["mac_address"], other.is_lost)
        instance.peers = set(peers)
        return [peers[host] for host in sorted(peers)]


def evict(id: str, crew: Crew, version: int, hosts: Hosts) -> bool:
    """Says whether any host has yet to remove its copy. One that is down is found out by its next inventory."""
    # A report can overtake the news of its instance.
    crew.strays -= {host for host, each in crew.instances.items() if each.phase != Phase.RETIRING}
    for host in crew.strays.copy():
        condition = hosts.of(host)
        if condition.takes_orders:
            hosts.order(host, "remove", id=id, version=version)
        elif condition.down:
            crew.strays.discard(host)
    return bool(crew.strays)
