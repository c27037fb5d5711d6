"""`octavia-haproxy-ns`, the operator's command on a controller."""

import gc
import logging
import os
import sys

INTERRUPTED = 130


def main() -> None:
    try:
        # Octavia's libraries warn of their deprecations as they load, and the collector would slow that down.
        logging.captureWarnings(True)
        gc.disable()
        from .application import Application

        gc.freeze()
        gc.enable()
        status = Application().run(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    if status == INTERRUPTED:
        print("Interrupted. What had not begun to hand over is undone. A host goes on draining.", file=sys.stderr)
    sys.stdout.flush()
    # oslo's threads would wait for ever for a broker that is down.
    os._exit(status)
