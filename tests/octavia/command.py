"""Runs `octavia-haproxy-ns` in the lab."""

import json
import subprocess
from typing import Any

from cloud import PATIENCE, RUN, Json

COMMAND = ("octavia-haproxy-ns", "--config-file", str(RUN / "octavia.conf"))


def fleet(*arguments: str, status: int = 0, form: str | None = "json") -> Any:
    """Gives its result, or with no `form` what it said on standard error."""
    command = [*COMMAND, *arguments, "-f", form or "table"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if form == "json" else done.stdout if form else done.stderr


def results(rows: list[Json]) -> list[tuple[str, ...]]:
    return [(row["id"], row["from"], row["to"], row["result"]) for row in rows]
