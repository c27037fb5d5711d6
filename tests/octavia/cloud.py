"""The lab as its tests and the benchmark see it. It must run inside the lab, on the controller."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
LAB = str(HERE / "lab" / "octavia-lab")
RUN = Path("/run/lab")
CONTROLLER = "198.18.0.1"
CLIENT_ADDRESS = "192.0.2.250"
EXTERNAL = {"provider:network_type": "flat", "provider:physical_network": "physnet", "router:external": True}
# Far longer than anything takes, because nothing here asserts on time.
PATIENCE = int(os.environ.get("LAB_PATIENCE", 300))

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


def sql(statement: str) -> str:
    return run("mariadb", "--no-defaults", f"--socket={RUN}/db.sock", "-N", "octavia", "-e", statement)


def pid_of(name: str) -> int:
    return int((RUN / "pid" / name).read_text().split()[0])


def kill(name: str) -> None:
    """Ends a service without warning, with the processes that it forked."""
    pid = pid_of(name)
    os.killpg(pid, signal.SIGKILL)
    wait_for(f"{name} to end", lambda: not Path(f"/proc/{pid}").exists())


@contextlib.contextmanager
def frozen(*names: str) -> Iterator[None]:
    """The harder kind of outage: nobody is told that the services have gone."""
    groups = [pid_of(name) for name in names]
    for group in groups:
        os.killpg(group, signal.SIGSTOP)
    try:
        yield
    finally:
        for group in groups:
            os.killpg(group, signal.SIGCONT)


def backend() -> str:
    return (RUN / "backend").read_text().strip()


def control_plane() -> list[str]:
    neutron = ["neutron-rpc"] if backend() == "openvswitch" else ["ovn-maintenance"]
    return ["driver-agent", "octavia-api", "neutron-api", *neutron, "rabbitmq"]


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
        root = {"lbaas": "9876/v2", "octavia": "9876/v2", "secrets": "9311/v1"}.get(path.split("/")[0], "9696/v2.0")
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
        self.settings = RUN / f"{self.agent}.ini"
        self.records = f"/run/{name}/lbaas/v2"
        self.enter = ("nsenter", "--target", str(pid_of(f"host-{name}")), "--net", "--mount", "--uts")

    def run(self, *command: str) -> str:
        return run(*self.enter, *command)

    def command(self, *arguments: str) -> str:
        return self.run("lbaas-agent", *arguments, "--config-file", str(self.settings))

    def balancers(self) -> set[str]:
        names = self.run("ls", "/run/netns").split()
        return {name.removeprefix("qlbaas-") for name in names if name.startswith("qlbaas-")}

    def status(self, lb: Json) -> Json:
        return dict(json.loads(self.command("status", lb["id"], "--json")))

    def has_role(self, lb: Json, role: str) -> bool:
        return lb["id"] in self.balancers() and self.status(lb)["role"] == role

    def is_active(self, lb: Json) -> bool:
        return self.has_role(lb, "active")

    def wait_for_role(self, lb: Json, role: str) -> None:
        """keepalived moves the traffic, and the agent sees that a moment later."""
        wait_for(f"{self.name} to be {role}", lambda: self.has_role(lb, role))

    def is_in_contact(self) -> bool:
        log = log_of(self.agent)
        return log.rfind("in contact with") > max(log.rfind("out of contact"), log.rfind("keeps its state in"))

    def wait_for_contact(self) -> None:
        wait_for(f"{self.name} to hear the provider", self.is_in_contact)

    def start(self) -> None:
        service("start", self.agent)
        self.wait_for_contact()

    def restart_with(self, settings: str) -> None:
        service("stop", self.agent)
        self.settings.write_text(settings)
        self.start()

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
        self.start()


class Machine:
    """A namespace from which requests are made."""

    def __init__(self, name: str, host: Host | None = None) -> None:
        self.enter = (*(host.enter if host else ()), "ip", "netns", "exec", name)

    def run(self, *command: str) -> str:
        return run(*self.enter, *command)

    def start(self, script: str, *arguments: str) -> "subprocess.Popen[str]":
        """It ends with the lab, if not before."""
        command = [*self.enter, "python", str(HERE / script), *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def curl(self, *arguments: str, timeout: float = 1) -> str | None:
        """None if the request fails."""
        try:
            return self.run("curl", "-sS", "--max-time", str(timeout), *arguments)
        except RuntimeError:
            return None

    def wait_for_answer(self, expected: str, *arguments: str) -> None:
        wait_for(f"{expected!r} from {arguments}", lambda: self.curl(*arguments) == expected)


class Cloud:
    """The flat network `front` has a client outside the cloud, and the floating IPs. Behind a router, the overlay
    `inner` has a guest. The overlay `back` has the member. Both of those are on host c."""

    def __init__(self) -> None:
        self.admin, self.demo = User("admin"), User("demo")
        self.a, self.b, self.c = Host("a"), Host("b"), Host("c")
        # Neutron picks addresses at random, and must not pick the client's or one that a test asks for.
        self.front = self.subnet(
            "192.0.2.0/24", EXTERNAL, allocation_pools=[{"start": "192.0.2.2", "end": "192.0.2.199"}]
        )
        self.inner, self.back = self.subnet("198.51.100.0/24"), self.subnet("203.0.113.0/24")
        router = self.demo.create("routers", "router", external_gateway_info={"network_id": self.front["network_id"]})
        self.demo.call("PUT", f"routers/{router['id']}/add_router_interface", {"subnet_id": self.inner["id"]})

        run("ip", "netns", "add", "client")
        run(*"ip link add client master fabric up type veth peer name eth0 netns client".split())
        run(*f"ip -n client address add {CLIENT_ADDRESS}/24 dev eth0".split())
        run(*"ip -n client link set eth0 up".split())
        self.client = Machine("client")
        self.client.run(*"ethtool -K eth0 tx off".split())
        self.guest, self.guest_address = self.server("guest", self.c, self.inner)
        member, self.member_address = self.server("member", self.c, self.back)
        self._member = member.start("member.py")
        for host in (self.a, self.b):
            host.wait_for_contact()

    def server(self, name: str, host: Host, subnet: Json) -> tuple[Machine, str]:
        fields = {"device_owner": "compute:lab", "binding:host_id": host.name, "port_security_enabled": False}
        port = self.admin.create("ports", "port", network_id=subnet["network_id"], **fields)
        run(LAB, "plug", host.name, port["id"], name)
        wait_for(f"the port of {name}", lambda: self.admin.get(f"ports/{port['id']}")["status"] == "ACTIVE")
        return Machine(name, host), next(
            it["ip_address"] for it in port["fixed_ips"] if it["subnet_id"] == subnet["id"]
        )

    def subnet(self, cidr: str, segment: Json | None = None, **fields: Any) -> Json:
        network = self.admin.create("networks", "network", project_id=self.demo.project_id, **segment or {})
        fields |= {"network_id": network["id"], "ip_version": 4, "cidr": cidr, "enable_dhcp": False}
        return dict(self.demo.create("subnets", "subnet", **fields))

    def offer(self, kind: str, name: str, provider: str = "haproxy_ns", **metadata: Any) -> Json:
        """A new flavor or availability_zone."""
        path, data = kind.replace("_", ""), {"name": name, "provider_name": provider}
        envelope = "flavorprofile" if kind == "flavor" else f"{kind}_profile"
        profile = self.admin.create(f"lbaas/{path}profiles", envelope, **data, **{f"{kind}_data": json.dumps(metadata)})
        return dict(self.admin.create(f"lbaas/{path}s", kind, name=name, **{f"{kind}_profile_id": profile["id"]}))

    def store_secret(self, payload: bytes) -> str:
        encoding = {"payload_content_type": "application/octet-stream", "payload_content_encoding": "base64"}
        return str(self.demo.call("POST", "secrets", {"payload": base64.b64encode(payload).decode(), **encoding}))

    def store_certificate(self, name: str) -> str:
        """Gives the reference of a new self-signed certificate in Barbican. Its files are named after it."""
        key, certificate, bundle = (str(RUN / "tmp" / f"{name}.{suffix}") for suffix in ("key", "crt", "p12"))
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
        run(*new, "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-keyout", key, "-out", certificate)
        run("openssl", "pkcs12", "-export", "-passout", "pass:", "-inkey", key, "-in", certificate, "-out", bundle)
        return self.store_secret(Path(bundle).read_bytes())

    def member(self, port: int) -> Json:
        return {"address": self.member_address, "protocol_port": port, "subnet_id": self.back["id"]}

    def http_listener(self) -> Json:
        pool = {"name": "main", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "members": [self.member(8001)]}
        return {"protocol": "HTTP", "protocol_port": 80, "default_pool": pool}

    def create(self, **fields: Any) -> Json:
        if not {"vip_network_id", "vip_subnet_id"} & fields.keys():
            fields["vip_subnet_id"] = self.inner["id"]
        return dict(self.demo.create("lbaas/loadbalancers", "loadbalancer", provider="haproxy_ns", **fields))

    def add_floating_ip(self, lb: Json) -> None:
        made = self.demo.create(
            "floatingips", "floatingip", floating_network_id=self.front["network_id"], port_id=lb["vip_port_id"]
        )
        lb["floating_ip"] = made["floating_ip_address"]

    def serving(self, **fields: Any) -> Json:
        """A new load balancer with a floating IP, once it answers."""
        lb = self.create(**{"listeners": [self.http_listener()]} | fields)
        self.add_floating_ip(lb)
        self.settle(lb)
        self.wait_until_serving(lb)
        return lb

    def show(self, lb: Json) -> Json:
        return dict(self.demo.get(f"lbaas/loadbalancers/{lb['id']}"))

    def settle(self, lb: Json, interval: float = 0.25) -> None:
        def settled() -> str | None:
            status: str = self.show(lb)["provisioning_status"]
            return None if status.startswith("PENDING") else status

        status = wait_for(f"{lb['id']} to leave PENDING", settled, interval)
        assert status == "ACTIVE", f"{lb['id']} is {status}"

    def wait_for_status(self, lb: Json, operating: str) -> None:
        wait_for(f"{lb['id']} to be {operating}", lambda: self.show(lb)["operating_status"] == operating)

    def connections(self, lb: Json) -> int:
        return int(self.demo.get(f"lbaas/loadbalancers/{lb['id']}/stats")["total_connections"])

    def rename(self, lb: Json, name: str) -> None:
        """A change that is only ACTIVE once a leader and the load balancer's hosts have done their parts."""
        self.change(lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"name": name}})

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
        port["security_groups"].sort()
        changing = ("status", "revision_number", "updated_at", "binding:vif_details")
        return {key: value for key, value in port.items() if key not in changing}

    def base_ports(self, lb: Json) -> list[Json]:
        return [port for port in self.ports(lb) if port["device_owner"] == "compute:haproxy_ns_instance"]

    def hosts_of(self, lb: Json) -> str:
        """Their names, as in "ab"."""
        return "".join(sorted(port["binding:host_id"] for port in self.base_ports(lb)))

    def wait_for_hosts(self, lb: Json, names: str) -> None:
        wait_for(f"{lb['id']} to be on {names}", lambda: self.hosts_of(lb) == names)

    def fail_over(self, lb: Json) -> None:
        self.admin.call("PUT", f"lbaas/loadbalancers/{lb['id']}/failover")
        self.settle(lb)

    def move_to(self, host: Host, *lbs: Json) -> None:
        """Makes it the active one's host."""

        def is_there(lb: Json) -> bool:
            if not (host.name in self.hosts_of(lb) and host.is_active(lb)):
                self.fail_over(lb)
            return host.is_active(lb)

        host.wait_for_contact()
        # A load balancer stays where it is if the other host happens to be quiet at that moment.
        wait_for(f"the move to {host.name}", lambda: all(map(is_there, lbs)))

    def ways_to(self, lb: Json) -> list[tuple[Machine, str]]:
        """From the VIP's subnet, and through the floating IP if it has one."""
        near = self.client if lb["vip_subnet_id"] == self.front["id"] else self.guest
        return [(near, lb["vip_address"])] + ([(self.client, lb["floating_ip"])] if "floating_ip" in lb else [])

    def wait_for_answer(self, lb: Json, expected: str, path: str = "/") -> None:
        for machine, address in self.ways_to(lb):
            machine.wait_for_answer(expected, f"http://{address}{path}")

    def wait_until_serving(self, *lbs: Json) -> None:
        for lb in lbs:
            self.wait_for_answer(lb, "8001")

    def wait_for_https(self, lb: Json, name: str, *options: str) -> None:
        for machine, address in self.ways_to(lb):
            machine.wait_for_answer("8001", *options, *https(address, name))

    @contextlib.contextmanager
    def gaps(self, lb: Json) -> Iterator[list[float]]:
        """Fills the list, at the end, with the longest time without an answer on each of the ways to it."""
        probes = [machine.start("probe.py", address) for machine, address in self.ways_to(lb)]
        for probe in probes:
            assert probe.stdout and probe.stdout.readline() == "answered\n"
        gaps: list[float] = []
        yield gaps
        gaps += [float(probe.communicate(timeout=PATIENCE)[0]) for probe in probes]


def https(address: str, name: str) -> tuple[str, ...]:
    return "--cacert", str(RUN / "tmp" / f"{name}.crt"), "--resolve", f"{name}:443:{address}", f"https://{name}/"
