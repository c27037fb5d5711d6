"""One short run of each kind of load. Any error fails the benchmark."""

import re
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import traffic_udp
from traffic_proxies import ON_CLIENT_CORE, PORTS, SITE, SUITE, TLS, Proxy

# The machine's speed drifts within seconds, so many short runs compare better than a few long ones.
SECONDS = 0.5
# These take about as long.
HANDSHAKES, HTTP2_REQUESTS = 300, 20_000


@dataclass(frozen=True)
class Run:
    answers: int
    rate: float


Client = Callable[[Proxy], Run]


def figure(pattern: str, report: str) -> float:
    found = re.search(pattern, report)
    if not found:
        raise RuntimeError(f"the client's report lacks {pattern}:\n{report}")
    return float(found[1])


def wrk(protocol: str, connections: int, path: str = "/", *, closes: bool = False) -> Client:
    def run(proxy: Proxy) -> Run:
        headers = ["-H", f"Host: {SITE}", *(["-H", "Connection: close"] if closes else [])]
        url = f"http://{proxy.address}:{PORTS[protocol]}{path}"
        command = [*ON_CLIENT_CORE, "wrk", "-t1", f"-c{connections}", "-d1m", *headers, url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            # It takes only whole seconds.
            time.sleep(SECONDS)
            process.send_signal(signal.SIGINT)
            report = process.communicate()[0]
        answers = int(figure(r"(\d+) requests in", report))
        if not answers or re.search("Non-2xx|Socket errors", report):
            raise RuntimeError(f"{proxy.name} failed requests:\n{report}")
        return Run(answers, figure(r"Requests/sec: +([\d.]+)", report))

    return run


def h2load(protocol: str, *options: str) -> Client:
    def run(proxy: Proxy) -> Run:
        target = [f"--connect-to={proxy.address}:{PORTS[TLS]}", f"https://{SITE}/"]
        command = [*ON_CLIENT_CORE, "h2load", f"--npn-list={protocol}", *options, *target]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        expected = [
            f"Cipher: {SUITE}",
            f"Application protocol: {protocol}",
            " 0 failed, 0 errored, 0 timeout",
            " 0 3xx, 0 4xx, 0 5xx",
        ]
        answers = int(figure(r"(\d+) succeeded", report))
        if not answers or not all(words in report for words in expected):
            raise RuntimeError(f"{proxy.name} failed requests:\n{report}")
        return Run(answers, figure(r"([\d.]+) req/s", report))

    return run


def udp(datagrams: int, flows: int) -> Client:
    def run(proxy: Proxy) -> Run:
        # The kernel would take a flow of an earlier run for a known one.
        subprocess.run(["ip", "netns", "exec", proxy.namespace, "conntrack", "-F"], check=True, capture_output=True)
        return Run(datagrams, datagrams / traffic_udp.exchange(proxy.address, PORTS["UDP"], datagrams, flows))

    return run


keep_alive = wrk("HTTP", 50)
one_request_each = wrk("HTTP", 50, closes=True)
# wrk would resume its sessions.
handshakes = h2load("http/1.1", f"-c{HANDSHAKES}", f"-n{HANDSHAKES}")
http2 = h2load("h2", "-c10", "-m10", f"-n{HTTP2_REQUESTS}")
