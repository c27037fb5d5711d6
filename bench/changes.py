#!/usr/bin/env python3
"""Measures the changes that need no reload, from saving a file until a client sees them. Prints a Markdown table."""

import argparse
import json
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from scale import Row, print_table, spread
from scale_rig import HOST, PATIENCE_SECONDS, SCRATCH, Agent, balancer, enter_private_host, vip

ROUNDS = 11
# A second address of the host, which `allowed_cidrs` admits and bars in turn.
VISITOR = "10.9.0.2"
CERTIFICATES = SCRATCH / "certificates"

TRUSTING = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TRUSTING.check_hostname = False
TRUSTING.verify_mode = ssl.CERT_NONE


@dataclass(frozen=True)
class Size:
    title: str
    certificates: int = 1
    cidrs: int = 1
    policies: int = 1


SIZES = {
    "small": Size("One of each"),
    "sni": Size("1,000 SNI certificates", certificates=1000),
    "cidrs": Size("10,000 `allowed_cidrs`", cidrs=10_000),
    "policies": Size("2,000 policies", policies=2000),
}


@cache
def certificate(name: str, days: int = 30) -> str:
    """A new key and its certificate, as PEM."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    command += ["-keyout", "-", "-days", str(days), "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def save_certificate(name: str, days: int = 30) -> str:
    hidden = CERTIFICATES / ".new"
    hidden.write_text(certificate(name, days))
    return str(hidden.rename(CERTIFICATES / f"{name}.pem"))


def is_shown(name: str, days: int = 30) -> bool:
    pem = certificate(name, days)
    with (
        socket.create_connection((vip(0), 443), timeout=5) as connection,
        TRUSTING.wrap_socket(connection, server_hostname=name) as tls,
    ):
        return tls.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(pem[pem.index(ssl.PEM_HEADER) :])


def answer(host: str = "other.test", path: str = "/", source: str = HOST) -> str:
    """The port of the member that answers, or nothing for a client that is turned away."""
    try:
        with socket.create_connection((vip(0), 80), timeout=5, source_address=(source, 0)) as connection:
            connection.sendall(f"GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
            return connection.makefile().read().rpartition("\n")[2]
    except ConnectionError:
        return ""


def policy(kind: str, value: str) -> dict[str, Any]:
    rule = {"type": kind, "compare_type": "EQUAL_TO" if kind == "HOST_NAME" else "STARTS_WITH", "value": value}
    return {"action": "REDIRECT_TO_POOL", "redirect_pool": "other", "rules": [rule]}


class Subject:
    """A load balancer with a plain listener and a TLS one, and the times that its changes have taken."""

    def __init__(self, agent: Agent, size: Size) -> None:
        self.agent = agent
        self.times: dict[str, list[float]] = {}
        self.reloads = 0
        self.cidrs = [f"{HOST}/32", *(f"172.16.{n // 128}.{n % 128 * 2}/32" for n in range(size.cidrs - 1))]
        self.names = [save_certificate(f"site{n}.test") for n in range(size.certificates)]
        self.policies = [
            policy("HOST_NAME", f"site{n}.test") if n < size.policies / 2 else policy("PATH", f"/part{n}/")
            for n in range(size.policies)
        ]
        self.model = json.loads(balancer(0))
        self.model["pools"].append({**json.loads(balancer(0, first_port=8001))["pools"][0], "name": "other"})
        self.model["listeners"][0].update(allowed_cidrs=self.cidrs, l7policies=self.policies)
        secure = {"protocol": "TERMINATED_HTTPS", "protocol_port": 443, "default_pool": "web"}
        keys = {"default_tls_container_ref": save_certificate("default.test"), "sni_container_refs": self.names}
        self.model["listeners"].append({**secure, **keys})
        agent.write(0, json.dumps(self.model))
        agent.start()
        agent.wait_for_changes(1)

    def time(self, title: str, save: Callable[[], object], is_served: Callable[[], bool]) -> None:
        assert not is_served(), f"{title}: it is served before it is saved"
        pid, logged = self.agent.haproxy(0), self.agent.changes
        began = time.perf_counter()
        save()
        while not is_served():
            assert time.perf_counter() < began + PATIENCE_SECONDS, f"{title}: it is never served"
            time.sleep(0.0005)
        self.times.setdefault(title, []).append(1000 * (time.perf_counter() - began))
        self.agent.wait_for_changes(logged + 1)
        self.agent.wait_until_at_rest()
        self.reloads += self.agent.haproxy(0) != pid

    def time_file(self, title: str, is_served: Callable[[], bool]) -> None:
        text = json.dumps(self.model)
        self.time(title, lambda: self.agent.write(0, text), is_served)

    def change_certificates(self, turn: int) -> None:
        days, added = 31 + turn, f"added{turn}.test"
        certificate("site0.test", days)
        self.time(
            "Renew a certificate", lambda: save_certificate("site0.test", days), lambda: is_shown("site0.test", days)
        )
        self.names.append(save_certificate(added))
        self.time_file("Add an SNI certificate", lambda: is_shown(added))

    def change_cidrs(self) -> None:
        self.cidrs.append(f"{VISITOR}/32")
        self.time_file("Add to `allowed_cidrs`", lambda: answer(source=VISITOR) == "8000")
        self.cidrs.pop()
        self.time_file("Remove from `allowed_cidrs`", lambda: answer(source=VISITOR) != "8000")

    def change_policy(self, what: str, added: dict[str, Any], place: int, ask: Callable[[], str]) -> None:
        self.policies.insert(place, added)
        self.time_file(f"Add a {what} policy", lambda: ask() == "8001")
        self.policies.remove(added)
        self.time_file(f"Remove a {what} policy", lambda: ask() == "8000")


def measure(binary: Path, size: Size, rounds: int) -> Row:
    with Agent(binary) as agent:
        subject = Subject(agent, size)
        agent.wait_until_at_rest()
        for turn in range(rounds):
            subject.change_certificates(turn)
            subject.change_cidrs()
            # One goes among the others, and one after them.
            host, path = policy("HOST_NAME", "new.test"), policy("PATH", "/new/")
            subject.change_policy("host", host, size.policies // 4, lambda: answer(host="new.test"))
            subject.change_policy("path", path, size.policies, lambda: answer(path="/new/"))
    times = {title: spread(each) for title, each in subject.times.items()}
    return {"Change, median (worst)": size.title, **times, "Reloads": str(subject.reloads)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    enter_private_host()
    CERTIFICATES.mkdir()
    subprocess.run(["ip", "address", "add", f"{VISITOR}/16", "dev", "br-lb"], check=True)
    columns = [measure(arguments.binary, SIZES[size], arguments.rounds) for size in arguments.sizes]
    print_table(columns)
    if any(column["Reloads"] != "0" for column in columns):
        sys.exit("a change reloaded haproxy")


if __name__ == "__main__":
    main()
