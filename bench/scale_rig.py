"""A private host, a standalone agent on it, and the means to read them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Self

SCRATCH = Path("/run/bench")
HOST = "10.9.0.1"
PATIENCE_SECONDS = 60
# A Linux bridge holds at most 1,023 ports.
PER_BRIDGE = 1000

# The first process stays a shell, which reaps the daemons.
INIT = f"""
mount -t tmpfs -o mode=755 tmpfs /run
mkdir {SCRATCH}
ip link set lo up
ip link add br-lb address 02:00:00:00:00:01 up type bridge
ip address add {HOST}/16 dev br-lb
"$@"
exit
"""

MEMBERS = """
global
    maxconn 100
frontend members
    mode http
    timeout client 5s
    bind :8000-8001
    http-request return status 200 content-type text/plain lf-string %[dst_port]
"""


def enter_private_host() -> None:
    """Runs this program again in namespaces of its own, with a bridge and two members that answer with their port."""
    if os.geteuid() != 0:
        sys.exit("the benchmark needs root, to make namespaces")
    if "BENCH_IS_ISOLATED" not in os.environ:
        os.environ["BENCH_IS_ISOLATED"] = "1"
        unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", [*unshare, "sh", "-ec", INIT, "init", sys.executable, *sys.argv])
    start_members("members", MEMBERS)


def start_members(name: str, config: str) -> None:
    file = SCRATCH / f"{name}.conf"
    file.write_text(config)
    subprocess.run(["haproxy", "-D", "-f", file], check=True)


def network(n: int) -> tuple[str, str]:
    """The bridge of a load balancer, and the first half of the addresses there. The host's ends in 0.1."""
    number = n // PER_BRIDGE
    return f"br-lb{number or ''}", f"10.{9 + number}"


def add_bridges(count: int) -> None:
    """Those that so many load balancers need beyond the first."""
    for n in range(PER_BRIDGE, count, PER_BRIDGE):
        bridge, prefix = network(n)
        if bridge in (name for _, name in socket.if_nameindex()):
            continue
        link = f"link add {bridge} address 02:00:00:00:{n // PER_BRIDGE:02x}:01 up type bridge"
        script = f"{link}\naddress add {prefix}.0.1/16 dev {bridge}\n"
        subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


def vip(n: int) -> str:
    return f"{network(n)[1]}.{1 + n % PER_BRIDGE // 250}.{1 + n % 250}"


def balancer(n: int, first_port: int = 8000, members: int = 1, listeners: int = 1, protocol: str = "HTTP") -> str:
    bridge, prefix = network(n)
    ports = [first_port, *range(10_000, 10_000 + members - 1)]
    pool = {"name": "web", "protocol": protocol, "lb_algorithm": "ROUND_ROBIN"}
    return json.dumps(
        {
            "vip_address": vip(n),
            "vip_network": {"bridge": bridge, "cidr": f"{prefix}.0.0/16"},
            "listeners": [
                {"protocol": protocol, "protocol_port": 80 + k, "default_pool": "web"} for k in range(listeners)
            ],
            "pools": [{**pool, "members": [{"address": f"{prefix}.0.1", "protocol_port": port} for port in ports]}],
        }
    )


def ask(n: int) -> str | None:
    """The body of one response through a VIP."""
    try:
        with socket.create_connection((vip(n), 80), timeout=5) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile().read().rpartition("\n")[2] or None
    except OSError:
        return None


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark's condition never held")
        time.sleep(0.05)


def memory_mib(pid: int, file: str, field: str) -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def pss_mib(pid: int) -> float:
    return memory_mib(pid, "smaps_rollup", "Pss")


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Agent:
    """The agent with default settings, its state on disk, and systemd's default soft limit on descriptors."""

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.home = tempfile.TemporaryDirectory(dir="/var/tmp", prefix="lbaas-bench-")
        self.files, self.state = Path(self.home.name, "files"), Path(self.home.name, "state")
        self.files.mkdir()
        self.changes = 0
        self.changed_at: list[float] = []
        self.prefix: list[str] = []
        self.logged = threading.Condition()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete(int(file.stem) for file in list(self.files.glob("*.json")))
        self.wait_until_quiet()
        self.stop()
        self.home.cleanup()

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self, *options: str | Path) -> None:
        address = f"{SCRATCH}/notify-{time.monotonic_ns()}"
        self.ready = threading.Event()
        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        notices.bind(address)
        command: list[str | Path] = [*self.prefix, "prlimit", "--nofile=1024:", self.binary, "standalone", self.files]
        self.process = subprocess.Popen(
            [*command, "--state-dir", self.state, *options],
            env={**os.environ, "NOTIFY_SOCKET": address},
            stderr=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=self._follow_log, args=[self.process.stderr], daemon=True).start()
        threading.Thread(target=self._follow_notices, args=[notices], daemon=True).start()

    def _follow_log(self, log: Iterable[str]) -> None:
        for line in log:
            if " method=" in line:
                with self.logged:
                    self.changes += 1
                    self.changed_at.append(time.perf_counter())
                    self.logged.notify()
            elif " ERROR " in line or line.startswith("lbaas-agent: "):
                print(line, end="", file=sys.stderr)

    def _follow_notices(self, notices: socket.socket) -> None:
        while True:
            if b"READY=1" in notices.recv(4096):
                self.ready.set()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def write(self, n: int, text: str) -> None:
        hidden = self.files / f".{n}"
        hidden.write_text(text)
        hidden.rename(self.files / f"{n}.json")

    def delete(self, numbers: Iterable[int]) -> None:
        names = {str(n) for n in numbers}
        for name in names:
            (self.files / f"{name}.json").unlink()

        def left() -> int:
            return len(names.intersection(os.listdir(self.state / "v2")))

        for most in range(len(names) // 100 * 100, -1, -100):
            wait_until(partial(lambda most: left() <= most, most))

    def haproxy(self, n: int) -> int:
        return int((self.state / "v2" / str(n) / "haproxy.pid").read_text())

    def wait_for_changes(self, total: int) -> None:
        """Waits until the agent has logged that many changes, which it does as each takes effect."""
        with self.logged:
            while self.changes < total:
                if not self.logged.wait(PATIENCE_SECONDS):
                    raise TimeoutError(f"{self.changes} of {total} changes were made")

    def wait_until_ready(self) -> None:
        if not self.ready.wait(PATIENCE_SECONDS):
            raise TimeoutError("the agent never became ready")

    def wait_until_at_rest(self) -> None:
        """Waits until the agent has used no processor time for a moment, whatever else the machine does."""

        def is_at_rest() -> bool:
            before = cpu_seconds(self.pid)
            time.sleep(0.05)
            return cpu_seconds(self.pid) == before

        wait_until(is_at_rest)

    def wait_until_quiet(self) -> None:
        """Waits for announcements and clean-up to end: until agent and kernel leave the machine four fifths idle."""

        def seconds() -> float:
            fields = Path("/proc/stat").read_text().split()
            system, interrupts, soft_interrupts = (int(fields[place]) for place in (3, 6, 7))
            return (system + interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK") + cpu_seconds(self.pid)

        def is_quiet() -> bool:
            before = seconds()
            time.sleep(0.5)
            return seconds() - before <= 0.5 * (os.cpu_count() or 1) / 5

        wait_until(is_quiet)
