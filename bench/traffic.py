#!/usr/bin/env python3
"""Measures traffic through a default load balancer against other proxies, and large ones against small ones."""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import traffic_clients as clients
import traffic_proxies as proxies
from chart import Bar, bar_chart
from scale_rig import HOST, Agent, enter_private_host
from traffic_proxies import SITE, TLS, Json, Proxy


@dataclass(frozen=True)
class Load:
    title: str
    client: clients.Client
    # Starts the proxies. Ours comes first.
    contenders: Callable[[Agent], list[Proxy]]


def against_all(protocol: str, floors: dict[str, list[str]], nginx: str = "") -> Callable[[Agent], list[Proxy]]:
    return lambda agent: [
        proxies.ours(agent, protocol),
        *proxies.amphorae(),
        proxies.nginx(protocol, nginx),
        *(proxies.floor(name, protocol, options) for name, options in floors.items()),
    ]


def against_nginx(directives: str) -> Callable[[Agent], list[Proxy]]:
    return lambda agent: [proxies.ours(agent, "UDP"), proxies.nginx("UDP", directives)]


def against_one(protocol: str, many: int, fields: Callable[[range], Json]) -> Callable[[Agent], list[Proxy]]:
    """`fields` is given the numbers of the entries that come before the one which the client needs."""
    sizes = {"lbaas-agent": many, "lbaas-agent with one": 1}
    return lambda agent: [proxies.ours(agent, protocol, name, **fields(range(n - 1))) for name, n in sizes.items()]


def policies(kind: str, comparison: str, values: list[str]) -> Json:
    """With no default pool, a request that no policy takes is an error."""
    rules = [{"type": kind, "compare_type": comparison, "value": value} for value in values]
    action = {"action": "REDIRECT_TO_POOL", "redirect_pool": "web"}
    return {"default_pool": None, "l7policies": [{**action, "rules": [rule]} for rule in rules]}


def hosts(others: range) -> Json:
    return policies("HOST_NAME", "EQUAL_TO", [*(f"www{n}.example.org" for n in others), SITE])


def paths(others: range) -> Json:
    return policies("PATH", "STARTS_WITH", [*(f"/shop{n}/" for n in others), "/shop/"])


def cidrs(others: range) -> Json:
    """None is next to another, so they cannot be merged, and all sort before the client's."""
    return {"allowed_cidrs": [*(f"10.1.{n // 128}.{n % 128 * 2}/32" for n in others), f"{HOST}/32"]}


def certificates(others: range) -> Json:
    names = [*(f"www{n}.example.org" for n in others), SITE]
    return {
        "default_tls_container_ref": str(proxies.certificate("default.example.org")),
        "sni_container_refs": [str(proxies.certificate(name)) for name in names],
    }


# Larger pipes and buffers made neither of these faster.
PLAIN: dict[str, list[str]] = {"Tuned by hand": []}
SPLICING = {"Tuned by hand": ["option splice-response"]}
# Before haproxy 3.0, splicing can stall an HTTP answer.
COPYING = {"Tuned by hand, copying": [], "Tuned by hand, 96 KiB buffers": ["global", "tune.bufsize 98304"]}
# The fastest risks a client's first request on a connection that the member may be closing, as nginx does.
REUSING = {"Tuned by hand": ["http-reuse always"], "Tuned by hand, safe reuse": ["http-reuse safe"]}

LOADS = {
    "keep-alive": Load("Keep-alive HTTP", clients.keep_alive, against_all("HTTP", PLAIN)),
    "connections": Load("A connection for each request", clients.one_request_each, against_all("HTTP", REUSING)),
    "handshakes": Load("TLS handshakes", clients.handshakes, against_all(TLS, REUSING)),
    "http2": Load("HTTP/2", clients.http2, against_all(TLS, PLAIN)),
    "large-http": Load(
        "1 MB answers over HTTP",
        clients.wrk("HTTP", 10, "/large"),
        against_all("HTTP", SPLICING | COPYING, "proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;"),
    ),
    "large-tcp": Load(
        "1 MB answers over TCP",
        clients.wrk("TCP", 10, "/large"),
        against_all("TCP", SPLICING, "proxy_buffer_size 256k;"),
    ),
    "packets": Load("UDP packets", clients.udp(50_000, flows=50), against_nginx("proxy_timeout 1s;")),
    "flows": Load("New UDP flows", clients.udp(20_000, flows=20_000), against_nginx("proxy_responses 1;")),
    "hosts": Load("2,000 host policies", clients.keep_alive, against_one("HTTP", 2_000, hosts)),
    "paths": Load("2,000 path policies", clients.wrk("HTTP", 50, "/shop/cart"), against_one("HTTP", 2_000, paths)),
    "cidrs": Load("10,000 allowed_cidrs", clients.one_request_each, against_one("HTTP", 10_000, cidrs)),
    "sni": Load("1,000 SNI certificates", clients.handshakes, against_one(TLS, 1_000, certificates)),
}


@dataclass
class Samples:
    """One of each for every round."""

    rates: list[float] = field(default_factory=list)
    cpu_seconds_an_answer: list[float] = field(default_factory=list)


Result = dict[str, Samples]


def compare(client: clients.Client, contenders: list[Proxy], rounds: int) -> Result:
    result = {proxy.name: Samples() for proxy in contenders}
    for proxy in contenders:
        client(proxy)
    for turn in range(rounds):
        first = turn % len(contenders)
        for proxy in contenders[first:] + contenders[:first]:
            before = proxy.cpu_seconds()
            run = client(proxy)
            result[proxy.name].rates.append(run.rate)
            result[proxy.name].cpu_seconds_an_answer.append((proxy.cpu_seconds() - before) / run.answers)
    return result


def ratios(one: Samples, other: Samples) -> list[float]:
    return [mine / theirs for mine, theirs in zip(one.rates, other.rates, strict=True)]


def spread(values: list[float], style: str) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:{style}} ({low:{style}} to {high:{style}})"


def table(results: dict[str, Result]) -> str:
    lines = ["| Load | Proxy | Answers a second | lbaas-agent against it | CPU time for each |", "|---" * 5 + "|"]
    for title, result in results.items():
        judged = next(iter(result.values()))
        for name, samples in result.items():
            cpu = statistics.median(samples.cpu_seconds_an_answer)
            cells = [
                title if samples is judged else "",
                name,
                spread(samples.rates, ",.0f"),
                "" if samples is judged else spread(ratios(judged, samples), ".2f"),
                f"{cpu * 1e6:,.1f} µs" if cpu else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: dict[str, Result]) -> str:
    def bar(samples: Samples | None) -> Bar | None:
        return Bar(rate := statistics.median(samples.rates), f"{rate:,.0f}") if samples else None

    series = list(dict.fromkeys(name for result in results.values() for name in result))
    groups = [(title, [bar(result.get(name)) for name in series]) for title, result in results.items()]
    return bar_chart("Answers a second; longer is better", series, groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD", help=", ".join(LOADS))
    parser.add_argument("--rounds", type=int, default=15, help="runs of each proxy under each load (15)")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write a chart here")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a spread takes two rounds or more")
    if len(proxies.CORES) < 2:
        sys.exit("the benchmark needs two cores")
    enter_private_host()
    proxies.start_members()

    results = {}
    with Agent(options.binary) as agent:
        agent.prefix = proxies.ON_PROXY_CORE
        agent.start()
        agent.wait_until_ready()
        for load in map(LOADS.__getitem__, options.loads):
            print(f"{load.title}...", file=sys.stderr)
            results[load.title] = compare(load.client, load.contenders(agent), options.rounds)
    if options.svg:
        options.svg.write_text(chart(results))
    print(table(results))


if __name__ == "__main__":
    main()
