"""A leader's answers to `octavia-haproxy-ns`. None waits: the command asks again."""

import threading
import time
from dataclasses import asdict

from . import Json
from .errand import Errand, Wish
from .hosts import Hosts
from .reconciler import Reconciler
from .survey import Survey
from .work import Lane, Queue


class Desk:
    def __init__(self, reconciler: Reconciler, hosts: Hosts, queue: Queue, survey: Survey) -> None:
        self._reconciler, self._hosts, self._queue, self._survey = reconciler, hosts, queue, survey
        self._lock = threading.Lock()

    def answer(self, asker: str, subject: str, arguments: Json) -> Json | None:
        """None until the leader knows."""
        if not self._survey.has_run:
            return None
        match subject:
            case "hosts":
                return self._hosts.overview()
            case "roles":
                return self._roles()
            case "account":
                return self._account(arguments["id"])
            case "drain":
                self._hosts.order(arguments["host"], "drain", is_on=arguments["is_on"])
                return self._hosts.overview()
            case "errands":
                with self._lock:
                    return {id: self._follow(asker, id, Wish(*wish)) for id, wish in arguments["wishes"].items()}
        raise ValueError(f"the leader does not know the question {subject!r}: it is of another release")

    def _roles(self) -> Json:
        """By load balancer and host. The role is None where the leader has not looked yet."""
        roles: Json = {id: dict.fromkeys(hosts) for id, hosts in self._hosts.placements().items()}
        for id, account in self._reconciler.accounts.copy().items():
            for each in account.instances:
                if each["host"] in roles.get(id, ()):
                    roles[id][each["host"]] = each["role"] if each["state"] == "admitted" else each["state"]
        return roles

    def _account(self, id: str) -> Json | None:
        account = self._reconciler.accounts.get(id)
        if account is None or any(each["state"] == "found" and self._is_heard(each) for each in account.instances):
            self._queue.add(id, Lane.NEWS)
            return None
        shown = {key: value for key, value in asdict(account).items() if not key.endswith("_since")}
        for each in shown["instances"]:
            if not self._is_heard(each):
                with self._hosts.fleet() as fleet:
                    each |= {"role": "unknown", "trouble": fleet.why_no_orders(each["host"])}
        return shown

    def _is_heard(self, instance: Json) -> bool:
        return self._hosts.heartbeat(instance["host"]) is not None

    def _follow(self, asker: str, id: str, wish: Wish) -> Json:
        errands = self._reconciler.errands
        errand, now = errands.get(id), time.monotonic()
        is_running = errand and errand.is_attended
        if errand and is_running and not errand.wish.covers(wish):
            return {"is_over": True, "failure": "another command is moving it"}
        if errand is None or not (errand.wish.covers(wish) and (is_running or asker in errand.askers)):
            errand = errands[id] = Errand(wish, set())
            self._queue.add(id, Lane.REPAIR)
        errand.askers.add(asker)
        errand.asked_at = now
        # Read first, because a step publishes its account before it ends an errand.
        is_over, account = errand.is_over, self._reconciler.accounts.get(id)
        return {
            "is_over": is_over,
            "failure": errand.failure,
            "stage": account and account.stage,
            "hindrance": account.hindrance if account and errand.has_begun else None,
            "hosts": [each["host"] for each in account.instances] if account else [],
        }

    def forget_abandoned(self) -> None:
        with self._lock:
            for id, errand in self._reconciler.errands.copy().items():
                if errand.is_abandoned:
                    del self._reconciler.errands[id]
                    if not errand.is_over:
                        self._queue.add(id, Lane.REPAIR)
