"""Puts questions to the leader, through the broker."""

import contextlib
import itertools
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import oslo_messaging as messaging
from oslo_config import cfg

from .. import Json, broker
from ..topics import ANSWERS, CONTROLLERS
from .base import Failure, say

BROKER_PATIENCE = 10.0
# A new leader may wait for the old one's lock to expire, and then lists the ports.
LEADER_PATIENCE = 30.0
REPEAT = 1.0
PAUSE = 0.25


class Endpoint:
    def __init__(self, asker: str, replies: "queue.Queue[tuple[int, Json]]") -> None:
        self._asker, self._replies = asker, replies

    def reply(self, context: Json, asker: str, number: int, reply: Json, **later: Any) -> None:
        if asker == self._asker:
            self._replies.put((number, reply))


class Line:
    """A question is cast to all controllers until one answers as the leader, so each must be safe to repeat."""

    def __init__(self) -> None:
        self._asker, self._numbers = uuid.uuid4().hex, itertools.count()
        self._replies: queue.Queue[tuple[int, Json]] = queue.Queue()
        # The leader's name and each controller's version, as of the last answer.
        self.leader = ""
        self.controllers: dict[str, str | None] = {}
        transport = broker.connect(cfg.CONF)
        self._client = messaging.get_rpc_client(transport, messaging.Target(topic=CONTROLLERS, fanout=True), retry=0)
        target = messaging.Target(topic=ANSWERS, server=self._asker)
        server = messaging.get_rpc_server(transport, target, [Endpoint(self._asker, self._replies)])
        try:
            # In a thread, because oslo may try for ever.
            ThreadPoolExecutor(1).submit(server.start).result(BROKER_PATIENCE)
        except Exception as error:
            hosts = messaging.TransportURL.parse(cfg.CONF).hosts
            places = ", ".join(f"{it.hostname}:{it.port or 5672}" for it in hosts)
            reason = str(error) or "it is down, or refuses the login or TLS; --debug says which"
            raise Failure(f"the broker at {places} cannot be used: {reason}") from error

    def ask(self, subject: str, patience: float = LEADER_PATIENCE, **arguments: Any) -> Any:
        number, began = next(self._numbers), time.monotonic()
        question = {"asker": self._asker, "number": number, "subject": subject, "arguments": arguments}
        heard: dict[str, Json] = {}
        is_announced = False
        while time.monotonic() - began < patience:
            threading.Thread(target=self._cast, args=(question,), daemon=True).start()
            for reply in self._replies_to(number):
                heard[reply["controller"]] = reply
                if "error" in reply:
                    raise Failure(reply["error"])
                if reply["answer"] is not None:
                    self.leader, self.controllers = reply["controller"], reply["controllers"]
                    return reply["answer"]
                if reply["leads"]:
                    time.sleep(PAUSE)
                    break
            if not is_announced and time.monotonic() - began >= 3 * REPEAT:
                say("Waiting for a leader to answer")
                is_announced = True
        raise Failure(_why_no_answer(heard))

    def _cast(self, question: Json) -> None:
        # It also fails while no controller listens, and is repeated.
        with contextlib.suppress(messaging.MessagingException):
            self._client.cast({}, "question", **question)

    def _replies_to(self, number: int) -> Iterator[Json]:
        deadline = time.monotonic() + REPEAT
        while (left := deadline - time.monotonic()) > 0:
            try:
                answers, reply = self._replies.get(timeout=left)
            except queue.Empty:
                return
            if answers == number:
                yield reply


def _why_no_answer(heard: dict[str, Json]) -> str:
    if not heard:
        return "no controller answers: does octavia-driver-agent run, with haproxy_ns in enabled_provider_agents?"
    for name, reply in heard.items():
        if reply["leads"]:
            return f"{name} leads, but has not been able to read Neutron or hear the hosts; its log says why"
    reasons = (
        f"{name}: {reply['fault'] or 'it has not got the lock; its log says why'}" for name, reply in heard.items()
    )
    return f"no controller leads. {'. '.join(reasons)}"
