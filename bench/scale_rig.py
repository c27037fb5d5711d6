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
from pathlib import Path
from typing import Self

SCRATCH = Path("/run/bench")
HOST = "10.9.0.1"
PATIENCE_SECONDS = 60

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

MEMBERS = f"""
global
    maxconn 100
frontend members
    mode http
    timeout client 5s
    bind {HOST}:8000-8001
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


def vip(n: int) -> str:
    return f"10.9.{1 + n // 250}.{1 + n % 250}"


def balancer(n: int, first_port: int = 8000, members: int = 1, listeners: int = 1) -> str:
    ports = [first_port, *range(10_000, 10_000 + members - 1)]
    pool = {"name": "web", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN"}
    return json.dumps(
        {
            "vip_address": vip(n),
            "vip_network": {"bridge": "br-lb", "cidr": "10.9.0.0/16"},
            "listeners": [
                {"protocol": "HTTP", "protocol_port": 80 + k, "default_pool": "web"} for k in range(listeners)
            ],
            "pools": [{**pool, "members": [{"address": HOST, "protocol_port": port} for port in ports]}],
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
        wait_until(lambda: names.isdisjoint(os.listdir(self.state / "v2")))

    def haproxy(self, n: int) -> int:
        return int((self.state / "v2" / str(n) / "haproxy.pid").read_text())

    def wait_for_changes(self, total: int) -> None:
        """Waits until the agent has logged that many changes, which it does as each takes effect."""
        with self.logged:
            if not self.logged.wait_for(lambda: self.changes >= total, PATIENCE_SECONDS):
                raise TimeoutError(f"{self.changes} of {total} changes were made")

    def wait_until_ready(self) -> None:
        if not self.ready.wait(PATIENCE_SECONDS):
            raise TimeoutError("the agent never became ready")

    def wait_until_quiet(self) -> None:
        """Waits for announcements and the kernel's clean-up to end: until the machine is four fifths idle."""

        def is_quiet() -> bool:
            def ticks() -> tuple[int, int]:
                fields = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
                return fields[3] + fields[4], sum(fields)

            idle, total = ticks()
            time.sleep(0.5)
            idle_now, total_now = ticks()
            return idle_now - idle >= 0.8 * (total_now - total)

        wait_until(is_quiet)
