import time

import pytest
from octavia_haproxy_ns import certificates
from world import Clock


@pytest.fixture
def clock(monkeypatch):
    """Time passes only as a test says, and Barbican has every secret."""
    Clock.now = 1000.0
    monkeypatch.setattr(time, "monotonic", lambda: Clock.now)
    monkeypatch.setattr(certificates, "_fetch", lambda reference, project: "PEM")
    return Clock
