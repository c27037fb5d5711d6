"""The proxies that are compared, each in a namespace on one bridge, and their members."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from scale_rig import HOST, SCRATCH, Agent, vip, wait_until
from traffic_udp import CLIENTS

HERE = Path(__file__).resolve().parent
OCTAVIA_PYTHON = Path(os.environ.get("OCTAVIA_LAB_HOME", "/var/tmp/octavia-lab")) / "venv/bin/python"

CORES = sorted(os.sched_getaffinity(0))[:2]
ON_CLIENT_CORE, ON_PROXY_CORE = (["taskset", "-c", str(core)] for core in (CORES[0], CORES[-1]))

SITE = "www.example.org"
TLS = "TERMINATED_HTTPS"
# The fastest, and the first choice of ours and of the amphora's.
SUITE = "TLS_AES_128_GCM_SHA256"
PORTS = {"HTTP": 80, TLS: 443, "TCP": 81, "UDP": 82}
MEMBER_PORT = 8003
MEMBER = f"{HOST}:{MEMBER_PORT}"
LARGE_BYTES = 1_000_000
KEY = SCRATCH / "key.pem"
LOG = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

Json = dict[str, object]
numbers = itertools.count()


@dataclass(frozen=True)
class Proxy:
    name: str
    address: str
    namespace: str
    # None if the kernel does the forwarding.
    pid: int | None

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat") if self.pid else []
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def shell(script: str) -> str:
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def certificate(name: str) -> Path:
    file = SCRATCH / f"{name}.pem"
    if not file.exists():
        chain = shell(f"openssl req -x509 -key {KEY} -subj /CN={name} -addext subjectAltName=DNS:{name}")
        file.write_text(chain + KEY.read_text())
    return file


def nginx_command(name: str, body: str) -> list[str]:
    file = SCRATCH / f"{name}.conf"
    file.write_text(f"""
        load_module /usr/lib/nginx/modules/ngx_stream_module.so;
        daemon off;
        master_process off;
        pid {SCRATCH}/{name}.pid;
        events {{ worker_connections 4000; }}
        {body}
    """)
    return ["nginx", "-c", str(file)]


def nginx_http(body: str) -> str:
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = " ".join(f"{kind}_temp_path {SCRATCH}/{kind};" for kind in kinds)
    return f"http {{ access_log off; keepalive_requests 1000000000; {paths} {body} }}"


def start_members() -> None:
    (SCRATCH / "large").write_bytes(os.urandom(LARGE_BYTES))
    shell(f"openssl genrsa -out {KEY} 2048; ip route add local {CLIENTS} dev lo")
    # The client closes thousands of connections a second.
    shell("sysctl -qw net.ipv4.tcp_max_tw_buckets=0 net.ipv4.ip_local_port_range='1024 65535'")
    server = f"""server {{
        listen {MEMBER} backlog=4096;
        location / {{ return 200 small; }}
        location /large {{ root {SCRATCH}; sendfile on; }}
    }}"""
    subprocess.Popen([*ON_CLIENT_CORE, *nginx_command("member", nginx_http(server))])
    subprocess.Popen([sys.executable, "-B", HERE / "traffic_udp.py", HOST, str(MEMBER_PORT)])
    wait_until(lambda: len(shell(f"ss -Hltun src {MEMBER}").splitlines()) == 2)


def ours(agent: Agent, protocol: str, name: str = "lbaas-agent", **fields: object) -> Proxy:
    """A load balancer with the defaults, but for the listener's `fields`."""
    n = next(numbers)
    listener: Json = {"protocol": protocol, "protocol_port": PORTS[protocol], "default_pool": "web"}
    if protocol == TLS:
        listener["default_tls_container_ref"] = str(certificate(SITE))
    pool = {
        "name": "web",
        "protocol": protocol.replace(TLS, "HTTP"),
        "lb_algorithm": "ROUND_ROBIN",
        "members": [{"address": HOST, "protocol_port": MEMBER_PORT}],
    }
    network = {"bridge": "br-lb", "cidr": "10.9.0.0/16", "gateway_ip": HOST}
    model = {"vip_address": vip(n), "vip_network": network, "listeners": [listener | fields], "pools": [pool]}
    changes = agent.changes
    agent.write(n, json.dumps(model))
    agent.wait_for_changes(changes + 1)
    return Proxy(name, vip(n), f"qlbaas-{n}", None if protocol == "UDP" else agent.haproxy(n))


def start_rival(name: str, n: int, command: Sequence[str]) -> Proxy:
    """Its namespace is plugged as the agent's are. It has the kernel's defaults, but does not run out of ports."""
    namespace = f"rival{n}"
    shell(f"""
        ip netns add {namespace}
        ip link add {namespace} master br-lb up type veth peer name eth0 netns {namespace}
        ip -n {namespace} link set eth0 up
        ip -n {namespace} address add {vip(n)}/16 dev eth0
        ip -n {namespace} route add default via {HOST}
        ip netns exec {namespace} sysctl -qw net.ipv4.tcp_tw_reuse=1 net.ipv4.ip_local_port_range='1024 65535'
    """)
    process = subprocess.Popen(["ip", "netns", "exec", namespace, *command])
    wait_until(lambda: process.poll() is not None or bool(shell(f"ss -N {namespace} -Hltun src {vip(n)}")))
    if process.poll() is not None:
        raise RuntimeError(f"{name} did not start")
    return Proxy(name, vip(n), namespace, process.pid)


def start_haproxy(name: str, n: int, config: str) -> Proxy:
    file = SCRATCH / f"rival{n}.conf"
    file.write_text(config)
    return start_rival(name, n, [*ON_PROXY_CORE, "haproxy", "-q", "-db", "-f", str(file)])


@cache
def amphorae() -> list[Proxy]:
    """As it is by default, and without its log of every connection. They serve every load, as Octavia loads slowly."""
    variants = {"The amphora's": (next(numbers), True), "The amphora's, with no log": (next(numbers), False)}
    # Nothing reads it, which costs haproxy less than the amphora's rsyslog would.
    LOG.bind(str(SCRATCH / "log"))
    shared = {
        "log": LOG.getsockname(),
        "version": re.findall(r"\d+\.\d+", shell("haproxy -v"))[0],
        "ports": {protocol: port for protocol, port in PORTS.items() if protocol != "UDP"},
        "member": [HOST, MEMBER_PORT],
        "certificate": str(certificate(SITE)),
    }
    wishes = [shared | {"home": f"{SCRATCH}/amphora{n}", "vip": vip(n), "logs": logs} for n, logs in variants.values()]
    # Without -I, octavia.py in this directory would be taken for the package.
    command = [str(OCTAVIA_PYTHON), "-I", "-Wignore", str(HERE / "traffic_amphora.py")]
    configs = json.loads(subprocess.check_output(command, input=json.dumps(wishes), text=True))
    return [start_haproxy(name, n, config) for (name, (n, _)), config in zip(variants.items(), configs, strict=True)]


def floor(name: str, protocol: str, options: Sequence[str]) -> Proxy:
    """No rule, limit or statistic: only what one load needs."""
    n = next(numbers)
    tls = f" ssl crt {certificate(SITE)} ciphersuites {SUITE} alpn h2,http/1.1" if protocol == TLS else ""
    lines = [
        *["global", "nbthread 1", "maxconn 4000"],
        *["listen only", "mode tcp" if protocol == "TCP" else "mode http"],
        *[f"timeout {side} 50s" for side in ("client", "connect", "server")],
        *[f"bind {vip(n)}:{PORTS[protocol]}{tls}", f"server member {MEMBER}"],
        *options,
    ]
    return start_haproxy(name, n, "\n".join(lines) + "\n")


def nginx(protocol: str, directives: str = "") -> Proxy:
    """As its manual sets up a proxy, with connections to the member kept alive and no answer written to disk."""
    n = next(numbers)
    listen = f"listen {vip(n)}:{PORTS[protocol]}"
    if protocol == "UDP":
        body = f"stream {{ server {{ {listen} udp rcvbuf=1m; proxy_pass {MEMBER}; {directives} }} }}"
        return start_rival("nginx", n, nginx_command(f"rival{n}", body))
    if protocol == "TCP":
        body = f"stream {{ server {{ {listen}; proxy_pass {MEMBER}; {directives} }} }}"
    else:
        keys = f"ssl_certificate {certificate(SITE)}; ssl_certificate_key {KEY}"
        versions = f"ssl_protocols TLSv1.2 TLSv1.3; ssl_conf_command Ciphersuites {SUITE}"
        tls = f"ssl http2; {keys}; {versions}" if protocol == TLS else ""
        body = nginx_http(f"""
            upstream member {{ server {MEMBER}; keepalive 1000; keepalive_requests 1000000000; }}
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_max_temp_file_size 0;
            server {{ {listen} backlog=4096 {tls}; location / {{ proxy_pass http://member; {directives} }} }}
        """)
    return start_rival("nginx", n, [*ON_PROXY_CORE, *nginx_command(f"rival{n}", body)])
