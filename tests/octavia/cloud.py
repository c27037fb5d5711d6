"""The lab as its tests and the benchmark see it. It must run inside the lab, on the controller."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
LAB = str(HERE / "lab" / "octavia-lab")
RUN = Path("/run/lab")
CONTROLLER = "198.18.0.1"
CLIENT_ADDRESS = "192.0.2.250"
# Far longer than anything takes, because nothing here asserts on time.
PATIENCE = 300

Json = dict[str, Any]
T = TypeVar("T")


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}: {done.stdout}{done.stderr}")
    return done.stdout.strip()


def wait_for(what: str, probe: Callable[[], T | None], interval: float = 0.25) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(interval)
    return result


def service(action: str, name: str) -> None:
    run(LAB, "service", action, name)


def pid_of(name: str) -> int:
    return int((RUN / "pid" / name).read_text().split()[0])


def kill(name: str) -> None:
    """Ends a service without warning, with the processes that it forked."""
    pid = pid_of(name)
    os.killpg(pid, signal.SIGKILL)
    wait_for(f"{name} to end", lambda: not Path(f"/proc/{pid}").exists())


def log_of(name: str) -> str:
    path = RUN / "log" / f"{name}.log"
    return path.read_text(errors="replace") if path.exists() else ""


class Refused(Exception):
    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"{status}: {body}")
        self.status = status


class User:
    """Calls the REST APIs, which is many times quicker than starting the CLI."""

    def __init__(self, name: str) -> None:
        self.token = ""
        named = {"name": name, "domain": {"id": "default"}}
        identity = {"methods": ["password"], "password": {"user": {**named, "password": "lab"}}}
        body = {"auth": {"identity": identity, "scope": {"project": named}}}
        with self._open("POST", "5000/v3/auth/tokens", body) as response:
            self.token = response.headers["X-Subject-Token"]
            self.project_id: str = json.load(response)["token"]["project"]["id"]

    def _open(self, method: str, place: str, body: Json | None) -> Any:
        headers = {"Content-Type": "application/json", "X-Auth-Token": self.token}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{CONTROLLER}:{place}", data, headers, method=method)
        try:
            return urllib.request.urlopen(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode()) from None

    def call(self, method: str, path: str, body: Json | None = None) -> Any:
        """Gives what is inside the answer's envelope."""
        root = {"lbaas": "9876/v2", "secrets": "9311/v1"}.get(path.split("/")[0], "9696/v2.0")
        with self._open(method, f"{root}/{path}", body) as response:
            answer = json.loads(response.read() or "{}") or {}
        return next((value for key, value in answer.items() if not key.endswith("_links")), None)

    def get(self, path: str) -> Any:
        return self.call("GET", path)

    def create(self, path: str, kind: str, **fields: Any) -> Any:
        return self.call("POST", path, {kind: fields})


class Host:
    def __init__(self, name: str) -> None:
        self.name = name
        self.agent = f"lbaas-agent-{name}"
        self.records = f"/run/{name}/lbaas/v2"
        self.enter = ("nsenter", "--target", str(pid_of(f"host-{name}")), "--net", "--mount", "--uts")

    def run(self, *command: str) -> str:
        return run(*self.enter, *command)

    def command(self, *arguments: str) -> str:
        return self.run("lbaas-agent", *arguments, "--config-file", str(RUN / f"{self.agent}.ini"))

    def balancers(self) -> set[str]:
        names = self.run("ls", "/run/netns").split()
        return {name.removeprefix("qlbaas-") for name in names if name.startswith("qlbaas-")}

    def has_answered(self, lb: Json) -> bool:
        listeners = json.loads(self.command("status", lb["id"], "--json"))["listeners"]
        return any(listener["stats"]["bytes_out"] for listener in listeners)

    def has_plugged(self, port_id: str) -> bool:
        return f"tap{port_id[:11]}" in self.run("ovs-vsctl", "list-ports", "br-int").split()

    def link(self, state: str, *devices: str) -> None:
        """eth0 leads to the controller and eth1 carries traffic."""
        for device in devices:
            run("ip", "link", "set", f"{self.name}-{device}", state)

    def lose_power(self) -> None:
        """What is on its disk stays, and so does Open vSwitch's database."""
        self.link("down", "eth0", "eth1")
        kill(self.agent)
        for id in self.balancers():
            for pid in self.run("ip", "netns", "pids", f"qlbaas-{id}").split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            self.run("ip", "netns", "delete", f"qlbaas-{id}")

    def boot(self) -> None:
        self.link("up", "eth0", "eth1")
        service("start", self.agent)


class Cloud:
    """A flat VIP network with a client outside the cloud, and a VXLAN network with a member on host b."""

    def __init__(self) -> None:
        self.admin, self.demo = User("admin"), User("demo")
        self.a, self.b = Host("a"), Host("b")
        flat = {"provider:network_type": "flat", "provider:physical_network": "physnet"}
        # Neutron picks addresses at random, and must not pick the client's or one that a test asks for.
        self.front = self.subnet("192.0.2.0/24", flat, allocation_pools=[{"start": "192.0.2.2", "end": "192.0.2.199"}])
        self.back = self.subnet("203.0.113.0/24")

        run("ip", "netns", "add", "client")
        run(*"ip link add client master fabric up type veth peer name eth0 netns client".split())
        run(*f"ip -n client address add {CLIENT_ADDRESS}/24 dev eth0".split())
        run(*"ip -n client link set eth0 up".split())
        run(*"ip netns exec client ethtool -K eth0 tx off".split())

        fields = {"device_owner": "compute:lab", "binding:host_id": "b", "port_security_enabled": False}
        port = self.admin.create("ports", "port", network_id=self.back["network_id"], **fields)
        self.member_address: str = port["fixed_ips"][0]["ip_address"]
        run(LAB, "plug", "b", port["id"], "member")
        # It ends with the lab.
        self._member = subprocess.Popen([*self.b.enter, "ip", "netns", "exec", "member", "python", HERE / "member.py"])
        wait_for("the member's port", lambda: self.admin.get(f"ports/{port['id']}")["status"] == "ACTIVE")
        for host in (self.a, self.b):
            self.wait_for_contact(host)

    def wait_for_contact(self, host: Host) -> None:
        def is_in_contact() -> bool:
            log = log_of(host.agent)
            return log.rfind("in contact with") > max(log.rfind("out of contact"), log.rfind("keeps its state in"))

        wait_for(f"{host.name} to hear the provider", is_in_contact)

    def subnet(self, cidr: str, segment: Json | None = None, **fields: Any) -> Json:
        network = self.admin.create("networks", "network", project_id=self.demo.project_id, **segment or {})
        fields |= {"network_id": network["id"], "ip_version": 4, "cidr": cidr, "enable_dhcp": False}
        return dict(self.demo.create("subnets", "subnet", **fields))

    def member(self, port: int) -> Json:
        return {"address": self.member_address, "protocol_port": port, "subnet_id": self.back["id"]}

    def http_listener(self) -> Json:
        pool = {"name": "web", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "members": [self.member(8001)]}
        return {"protocol": "HTTP", "protocol_port": 80, "default_pool": pool}

    def create(self, **fields: Any) -> Json:
        if "vip_network_id" not in fields:
            fields["vip_subnet_id"] = self.front["id"]
        return dict(self.demo.create("lbaas/loadbalancers", "loadbalancer", provider="haproxy_ns", **fields))

    def show(self, lb: Json) -> Json:
        return dict(self.demo.get(f"lbaas/loadbalancers/{lb['id']}"))

    def settle(self, lb: Json, interval: float = 0.25) -> None:
        def settled() -> str | None:
            status: str = self.show(lb)["provisioning_status"]
            return None if status.startswith("PENDING") else status

        status = wait_for(f"{lb['id']} to leave PENDING", settled, interval)
        assert status == "ACTIVE", f"{lb['id']} is {status}"

    def change(self, lb: Json, method: str, path: str, body: Json | None = None) -> Any:
        answer = self.demo.call(method, f"lbaas/{path}", body)
        self.settle(lb)
        return answer

    def wait_until_deleted(self, lb: Json) -> None:
        wait_for("the deletion", lambda: not self.demo.get(f"lbaas/loadbalancers?id={lb['id']}"))

    def delete(self, lb: Json) -> None:
        self.demo.call("DELETE", f"lbaas/loadbalancers/{lb['id']}?cascade=true")
        self.wait_until_deleted(lb)

    def ports(self, lb: Json) -> list[Json]:
        return list(self.admin.get(f"ports?device_id=lb-{lb['id']}"))

    def lasting_fields(self, port_id: str) -> Json:
        """A port, without what Neutron itself changes."""
        port = self.admin.get(f"ports/{port_id}")
        return {key: value for key, value in port.items() if key not in ("status", "revision_number", "updated_at")}

    def host_of(self, lb: Json) -> str:
        return str(self.admin.get(f"ports/{lb['vip_port_id']}")["binding:host_id"])

    def move_to(self, host: Host, *lbs: Json) -> None:
        def is_there(lb: Json) -> bool:
            if self.host_of(lb) != host.name:
                self.admin.call("PUT", f"lbaas/loadbalancers/{lb['id']}/failover")
                self.settle(lb)
            return self.host_of(lb) == host.name

        self.wait_for_contact(host)
        # A load balancer stays where it is if the other host happens to be quiet at that moment.
        wait_for(f"the move to {host.name}", lambda: all(map(is_there, lbs)))

    def curl(self, *arguments: str, timeout: float = 2) -> str | None:
        """What the client gets, or None if the request fails."""
        try:
            return run("ip", "netns", "exec", "client", "curl", "-sS", "--max-time", str(timeout), *arguments)
        except RuntimeError:
            return None

    def wait_for_answer(self, expected: str, *arguments: str) -> None:
        wait_for(f"{expected!r} from {arguments}", lambda: self.curl(*arguments) == expected)

    def wait_until_serving(self, *lbs: Json) -> None:
        for lb in lbs:
            self.wait_for_answer("8001", f"http://{lb['vip_address']}/")
