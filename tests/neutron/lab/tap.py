"""Follows every message on the lab's broker, and publishes as its users do. Needs the lab's own Python."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import amqp
import lablib as lab

SERVER_TOPIC = "n-lbaasv2-plugin"
AGENT_QUEUE = "n-lbaasv2_agent.lab"


class Message:
    """It is decoded only when read, so that a large one does not delay the timestamp of the next."""

    def __init__(self, routing_key: str, body: str | bytes) -> None:
        self.time = time.monotonic()
        self.routing_key = routing_key
        self.body = body
        self._content: Any = None

    def get(self, key: str) -> Any:
        if self._content is None:
            self._content = json.loads(json.loads(self.body)["oslo.message"])
        return self._content.get(key)


def seal(content: object) -> str:
    return json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(content)})


@contextlib.contextmanager
def channel() -> Iterator[Any]:
    with amqp.Connection("127.0.0.1", confirm_publish=True) as connection:
        yield connection.channel()


def publish(routing_key: str, body: str | bytes, exchange: str = "neutron") -> None:
    with channel() as opened:
        opened.basic_publish(amqp.Message(body, content_type="application/json"), exchange, routing_key)


class Tap(threading.Thread):
    """Collects the broker's firehose, in order, in `messages`."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.messages: list[Message] = []
        self.stopping = False
        self.connection = amqp.Connection("127.0.0.1")
        self.connection.connect()
        opened = self.connection.channel()
        queue = opened.queue_declare("lab-tap", exclusive=True).queue
        opened.queue_bind(queue, "amq.rabbitmq.trace", "publish.#")
        opened.basic_consume(queue, no_ack=True, callback=self.record)
        lab.run(lab.LAB, "rabbitmqctl", "trace_on")
        self.start()

    def record(self, message: Any) -> None:
        self.messages.append(Message(message.headers["routing_keys"][0], message.body))

    def run(self) -> None:
        while not self.stopping:
            try:
                self.connection.drain_events(timeout=0.5)
            except OSError as error:
                if not isinstance(error, socket.timeout):
                    raise

    def close(self) -> None:
        self.stopping = True
        self.join()
        self.connection.close()
        lab.run(lab.LAB, "rabbitmqctl", "trace_off")

    def mark(self) -> int:
        """A place in `messages` to look from."""
        return len(self.messages)

    def casts(self, method: str, mark: int) -> list[Message]:
        return [m for m in self.messages[mark:] if m.routing_key == AGENT_QUEUE and m.get("method") == method]

    def calls(self, mark: int, method: str | None = None) -> list[Message]:
        """What agents have sent to the LBaaS plugin."""
        sent = (m for m in self.messages[mark:] if m.routing_key == SERVER_TOPIC)
        return [m for m in sent if method in (None, m.get("method"))]

    def reply(self, call: Message) -> Message | None:
        queue, call_id = call.get("_reply_q"), call.get("_msg_id")
        later = self.messages[self.messages.index(call) :]
        return next((m for m in later if m.routing_key == queue and m.get("_msg_id") == call_id), None)

    def ask(self, method: str, **arguments: object) -> tuple[Message, Message]:
        """Calls the plugin as an agent would. No queue awaits the answer, which only the firehose shows."""
        mark, call_id = self.mark(), uuid.uuid4().hex
        context = {"_context_is_admin": True, "_context_user_id": None, "_context_project_id": None}
        ids = {"_msg_id": call_id, "_unique_id": call_id, "_reply_q": "reply_tap"}
        publish(SERVER_TOPIC, seal({"method": method, "args": arguments, "version": "1.0", **ids, **context}))
        call = lab.wait(method, lambda: [m for m in self.calls(mark) if m.get("_msg_id") == call_id])[0]
        return call, lab.wait(f"answer to {method}", lambda: self.reply(call))
