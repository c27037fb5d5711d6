"""What the lab's Python scripts share: neutron's REST API, test hosts, agents and bounded waiting.

It runs on the lab's own Python 3.7.
"""

from __future__ import annotations

import contextlib
import ctypes
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

LAB = os.path.join(os.path.dirname(os.path.realpath(__file__)), "neutron-lab")
RUN = "/run/lab"
STATE = f"{RUN}/neutron/lbaas"
PROJECT = "1" * 32
CLONE_NEWNET = 0x40000000
# Long enough for a lost call to time out and be made again, on a slow machine.
PATIENCE = 180

T = TypeVar("T")


class ApiError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


def enter_lab() -> None:
    """Runs this script again inside the lab and on the lab's Python, unless that is so already."""
    if not os.path.exists(f"{RUN}/inside"):
        os.execv(LAB, [LAB, "exec", sys.executable, *sys.argv])
    if sys.prefix != os.environ["LAB_VENV"]:
        python = os.environ["LAB_VENV"] + "/bin/python"
        os.execv(python, [python, *sys.argv])


def run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def wait(what: str, probe: Callable[[], T | None], timeout: float = PATIENCE, every: float = 0.1) -> T:
    """Returns the first true result of probe()."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        result = probe()
        if result:
            return result
        time.sleep(every)
    raise TimeoutError(f"no {what} after {timeout} s")


def api(method: str, path: str, body: object = None) -> Any:
    """Returns the one value in neutron's answer: api("GET", "/ports") is a list."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 9696, timeout=PATIENCE)) as conn:
        conn.request(method, "/v2.0" + path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
        response = conn.getresponse()
        text = response.read().decode()
    if response.status >= 400:
        raise ApiError(response.status, text)
    return next(iter(json.loads(text).values())) if text else None


def sql(statement: str) -> str:
    """The rows of the result as lines, with tabs between their values."""
    # Only the lab's Python has it, and scripts import this module before they enter the lab.
    import pymysql

    connection = pymysql.connect(unix_socket=f"{RUN}/db.sock", user="root", database="neutron", autocommit=True)
    with contextlib.closing(connection), connection.cursor() as cursor:
        cursor.execute(statement)
        return "\n".join("\t".join(map(str, row)) for row in cursor.fetchall())


def kind_of(collection: str) -> str:
    name = collection.rsplit("/", 1)[1]
    return "l7policy" if name == "l7policies" else name[:-1]


def create(collection: str, **fields: object) -> Any:
    return api("POST", collection, {kind_of(collection): {"tenant_id": PROJECT, **fields}})


def update(collection: str, id_: str, **fields: object) -> Any:
    return api("PUT", f"{collection}/{id_}", {kind_of(collection): fields})


def network(name: str, cidr: str, **subnet: object) -> Any:
    """Makes a network with one subnet and returns the subnet."""
    net = create("/networks", name=name)
    version = 6 if ":" in cidr else 4
    return create("/subnets", network_id=net["id"], cidr=cidr, enable_dhcp=False, ip_version=version, **subnet)


def host(name: str, subnet: Any) -> str:
    """Makes the namespace `name` on the subnet's network and returns its address."""
    return str(json.loads(run(LAB, "host", name, subnet["network_id"]))["fixed_ips"][0]["ip_address"])


def serve(name: str, ports: str = "8000-8099") -> subprocess.Popen[bytes]:
    """Answers HTTP on a range of the host's ports: with its name, or at /forwarded with X-Forwarded-For."""
    config = f"{RUN}/tmp/{name}.cfg"
    answer = "http-request return status 200 content-type text/plain"
    with open(config, "w") as out:
        out.write(
            "global\n nbthread 1\n maxconn 1000\n"
            f"frontend {name}\n mode http\n timeout client 60s\n bind :::{ports} v4v6\n"
            f" {answer} lf-string %[req.hdr(x-forwarded-for)] if {{ path /forwarded }}\n"
            f" {answer} string {name}\n"
        )
    command = ["ip", "netns", "exec", name, "haproxy", "-db", "-f", config]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def netns(name: str) -> Iterator[None]:
    """Moves the calling thread into a network namespace for a while."""

    def switch(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as target:
        switch(target.fileno())
        try:
            yield
        finally:
            switch(home.fileno())


def get(client: str, address: str, port: int = 80, path: str = "/", timeout: float = 1.0) -> tuple[int, str] | None:
    """One request from the namespace `client`: (status, body), or None without an answer."""
    with netns(client), contextlib.closing(http.client.HTTPConnection(address, port, timeout=timeout)) as conn:
        try:
            conn.request("GET", path)
            response = conn.getresponse()
            return response.status, response.read().decode()
        except (OSError, http.client.HTTPException):
            return None


class Agent:
    """An LBaaS agent, ours or the Python one, in the foreground with the lab's configuration files."""

    def __init__(self, program: str, *files: str) -> None:
        self.program = program
        self.files = ["neutron.conf", "lbaas_agent.ini", *files]
        self.log = f"{RUN}/log/{os.path.basename(program)}.log"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        command = [self.program, *(f"--config-file={RUN}/{name}" for name in self.files)]
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
            self.process = None


class LoadBalancer:
    """A load balancer whose every change waits until neutron accepts the next one."""

    def __init__(self, subnet: Any, **fields: object) -> None:
        made = create("/lbaas/loadbalancers", vip_subnet_id=subnet["id"], **fields)
        self.subnet = subnet
        self.id: str = made["id"]
        self.vip: str = made["vip_address"]
        self.port_id: str = made["vip_port_id"]
        self.namespace = "qlbaas-" + self.id
        self.device = "tap" + self.port_id[:11]
        self.settle()

    def status(self) -> str:
        # Through the API, each look would cost the server a whole model.
        return sql(f"select provisioning_status from lbaas_loadbalancers where id = '{self.id}'")

    def settle(self) -> None:
        wait(f"end to PENDING on {self.id}", lambda: not self.status().startswith("PENDING"))

    def add(self, collection: str, **fields: object) -> str:
        made = create("/lbaas/" + collection, **fields)
        self.settle()
        return str(made["id"])

    def change(self, collection: str, id_: str, **fields: object) -> None:
        update("/lbaas/" + collection, id_, **fields)
        self.settle()

    def remove(self, collection: str, id_: str) -> None:
        api("DELETE", f"/lbaas/{collection}/{id_}")
        self.settle()

    def listener(self, port: int = 80, protocol: str = "HTTP", **fields: object) -> str:
        return self.add("listeners", loadbalancer_id=self.id, protocol=protocol, protocol_port=port, **fields)

    def pool(self, protocol: str = "HTTP", **fields: object) -> str:
        return self.add("pools", loadbalancer_id=self.id, protocol=protocol, lb_algorithm="ROUND_ROBIN", **fields)

    def member(self, pool: str, address: str, port: int = 8000, **fields: object) -> str:
        collection = f"pools/{pool}/members"
        return self.add(collection, subnet_id=self.subnet["id"], address=address, protocol_port=port, **fields)

    def monitor(self, pool: str, **fields: object) -> str:
        defaults = {"type": "HTTP", "delay": 2, "timeout": 1, "max_retries": 2}
        return self.add("healthmonitors", pool_id=pool, **{**defaults, **fields})

    def delete(self) -> None:
        """Deletes it with all that it holds, which this driver cannot do in one request."""
        tree = api("GET", f"/lbaas/loadbalancers/{self.id}")
        for listener in tree["listeners"]:
            self.remove("listeners", listener["id"])
        for pool in tree["pools"]:
            monitor = api("GET", f"/lbaas/pools/{pool['id']}")["healthmonitor_id"]
            if monitor:
                self.remove("healthmonitors", monitor)
            self.remove("pools", pool["id"])
        api("DELETE", f"/lbaas/loadbalancers/{self.id}")

    def has_namespace(self) -> bool:
        return os.path.exists("/run/netns/" + self.namespace)

    def pids(self) -> list[int]:
        """The haproxy processes in this load balancer's namespace."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                is_inside = os.path.samefile(f"/proc/{pid}/ns/net", "/run/netns/" + self.namespace)
                if is_inside and os.path.basename(os.readlink(f"/proc/{pid}/exe")) == "haproxy":
                    found.append(int(pid))
        return sorted(found)

    def lose_to_reboot(self, keep_files: bool = True) -> None:
        """Ends its processes and removes its network, as a reboot would. No agent may be running."""
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait("end of haproxy", lambda: not self.pids(), every=0.01)
        if os.path.exists("/run/openvswitch"):
            run("ovs-vsctl", "--if-exists", "del-port", self.device)
        run("ip", "netns", "delete", self.namespace)
        wait("end of the device", lambda: not os.path.exists("/sys/class/net/" + self.device), every=0.01)
        if not keep_files:
            shutil.rmtree(f"{STATE}/v2/{self.id}")
