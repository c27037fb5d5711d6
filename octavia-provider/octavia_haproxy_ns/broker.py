"""Octavia's transport, with a queue that every RabbitMQ takes and with the broker's certificate checked."""

import ssl
import uuid
from typing import Any

import oslo_messaging as messaging
from oslo_messaging._drivers import impl_rabbit


class Connection(impl_rabbit.Connection):
    """RabbitMQ 4.3 refuses queues that are neither durable nor exclusive. oslo's options for durable ones would change
    the exchanges too, which hosts and Octavia's other services declare."""

    def declare_topic_consumer(self, *arguments: Any, **options: Any) -> None:
        """Controllers are only ever addressed all at once."""

    def declare_consumer(self, consumer: Any) -> Any:
        if not consumer.durable:
            # These no longer reach the exchange. The queue goes with its controller, so that nothing piles up on disk.
            consumer.durable = consumer.queue_auto_delete = True
            consumer.queue_name = f"{consumer.exchange_name}_{uuid.uuid4().hex}"
        return super().declare_consumer(consumer)


def connect(conf: Any) -> Any:
    transport = messaging.get_rpc_transport(conf)
    transport._driver._connection_pool.connection_cls = Connection
    if not conf.oslo_messaging_rabbit.ssl_ca_file:
        # oslo would accept any certificate. The option has no effect without `ssl`.
        system = ssl.get_default_verify_paths()
        conf.set_override("ssl_ca_file", system.cafile or system.openssl_cafile, group="oslo_messaging_rabbit")
    return transport
