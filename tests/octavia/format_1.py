"""usage: format_1.py LOAD_BALANCER HOST INSTANCE_AS_JSON

Has a host serve a load balancer on these ports, in place of a provider of format 1, which is not to be had here.
"""

import json
import os
import queue
import sys
import time

import oslo_messaging as messaging
from cloud import RUN
from octavia.common import service
from octavia_haproxy_ns import agent, broker, database, snapshot
from oslo_config import cfg

id, host, instance = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
service.prepare_service(["", "--config-file", str(RUN / "octavia.conf")])
# The VIP port had the VIPs, and no address of its own.
vips, instance["vip_port"]["addresses"] = instance["vip_port"]["addresses"], []
description = {"load_balancer": snapshot.describe(database.read(id), vips, {}, (), {}), "instance": instance}
built = snapshot.build(id, description, time.time_ns() // 1000, None)
heard = queue.Queue()


class Endpoint:
    def heartbeat(self, context, **beat):
        heard.put(beat)

    report = heartbeat


transport = broker.connect(cfg.CONF)
messaging.get_rpc_server(transport, messaging.Target(topic=agent.CONTROLLERS, server="old"), [Endpoint()]).start()
to_host = messaging.get_rpc_client(transport, messaging.Target(topic=agent.HOSTS, server=host))
while (message := heard.get()).get("digest") != built["digest"]:
    if message["host"] == host and "clock" in message:
        to_host.cast({}, "apply", clock=message["clock"], term=message["term"], snapshot=built)
# oslo's threads would keep the process.
os._exit(0)
