"""octavia-driver-agent, made quicker.

It forks for every status update, and each child would otherwise spend a third of a second setting up SQLAlchemy.
LAB_LEAK_AGE shortens the five minutes after which the provider removes what nothing accounts for.
"""

import contextlib
import gc
import os
import sys

from octavia.api.drivers.driver_agent import driver_updater
from octavia.cmd import driver_agent
from octavia.common import service
from octavia.db import api
from octavia_haproxy_ns import survey

prepare_service = service.prepare_service


def prepare_and_warm(argv):
    prepare_service(argv)
    kinds = ["loadbalancers", "listeners", "pools", "members", "healthmonitors", "l7policies", "l7rules"]
    for kind in kinds:
        for status in ("ACTIVE", "DELETED"):
            update = {kind: [{"id": "none", "provisioning_status": status}]}
            with contextlib.closing((updater := driver_updater.DriverUpdater()).db_session):
                updater.update_loadbalancer_status(update)
    api.get_engine().dispose()
    gc.freeze()


survey.LEAK_AGE = float(os.environ.get("LAB_LEAK_AGE", survey.LEAK_AGE))
service.prepare_service = prepare_and_warm
sys.exit(driver_agent.main())
