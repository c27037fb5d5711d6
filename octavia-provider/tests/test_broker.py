"""Against RabbitMQ 4.3 or later. The file runs itself as a program, in namespaces that take the broker with them."""

import os
import queue
import socket
import subprocess
import sys
import time
from pathlib import Path

import oslo_messaging as messaging
import pytest
from kombu.exceptions import OperationalError
from octavia_haproxy_ns import broker
from oslo_config import cfg

# The first line is RabbitMQ's own default, which Debian's build lacks.
CONF = """
deprecated_features.permit.transient_nonexcl_queues = false
listeners.tcp.1 = 127.0.0.1:5672
listeners.ssl.1 = 127.0.0.1:5671
ssl_options.certfile = /run/broker.crt
ssl_options.keyfile = /run/broker.key
"""


def test_a_controller_hears_through_the_newest_broker_and_checks_its_certificate():
    isolated = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*isolated, sys.executable, __file__], env=environment, check=True, timeout=300)


def start_broker():
    prepare = """mount -t tmpfs tmpfs /run; ip link set lo up; cd /run
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
            -addext subjectAltName=DNS:localhost -keyout broker.key -out broker.crt"""
    subprocess.run(["sh", "-ec", prepare], check=True)
    Path("/run/rabbitmq.conf").write_text(CONF)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": "/run",
        "LC_ALL": "C.UTF-8",
        "RABBITMQ_NODENAME": "rabbit@localhost",
        "RABBITMQ_CONFIG_FILE": "/run/rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": "/run/plugins",
        "RABBITMQ_MNESIA_BASE": "/run",
        "RABBITMQ_LOG_BASE": "/run",
    }
    command = ["/var/cache/lbaas-agent-tests/rabbitmq-newest", "rabbitmq-server"]
    server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
    for port in (5671, 5672):
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert server.poll() is None
            time.sleep(0.1)


def connect(url, how=broker.connect):
    # Octavia 17's oslo.messaging has some of its options only on the global object.
    conf = cfg.CONF
    conf.reset()
    Path("/run/octavia.conf").write_text(f"[DEFAULT]\ntransport_url = rabbit://guest:guest@{url}")
    conf(["--config-file", "/run/octavia.conf"])
    return how(conf)


def send(transport, text):
    client = messaging.get_rpc_client(transport, messaging.Target(topic="controllers", fanout=True), retry=0)
    client.cast({}, "beacon", text=text)


def main():
    start_broker()
    heard = queue.Queue()

    class Endpoint:
        def beacon(self, context, text):
            heard.put(text)

    target = messaging.Target(topic="controllers", server="here")
    messaging.get_rpc_server(connect("localhost:5672/"), target, [Endpoint()]).start()
    # The exchange is still the one that plain oslo declares.
    send(connect("localhost:5672/", messaging.get_rpc_transport), "plain")
    assert heard.get(timeout=60) == "plain"

    with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        send(connect("localhost:5671/?ssl=true"), "to a stranger")
    os.environ["SSL_CERT_FILE"] = "/run/broker.crt"
    send(connect("localhost:5671/?ssl=true"), "checked")
    assert heard.get(timeout=60) == "checked"


if __name__ == "__main__":
    main()
    # oslo's threads would keep the process.
    os._exit(0)
