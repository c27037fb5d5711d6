"""What the tests share: one network with a client and two web servers, and the agent under test."""

import functools
import json
import os
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor

import lablib as lab

TABLES = {
    "listener": "lbaas_listeners",
    "pool": "lbaas_pools",
    "member": "lbaas_members",
    "loadbalancer": "lbaas_loadbalancers",
}
# They run until the lab ends.
SERVERS = []


class Agent(lab.Agent):
    def __init__(self):
        super().__init__(os.environ["AGENT_BINARY"], "certificates.ini", "test.ini")

    def start(self, ini=""):
        """Starts it with further options, and waits only until it answers `status`."""
        with open(f"{lab.RUN}/test.ini", "w") as file:
            file.write(f"[agent]\nreport_interval = 2\n[DEFAULT]\nperiodic_interval = 0.5\ndebug = true\n{ini}\n")
        super().start()
        lab.wait("answer from the agent", lambda: self.has_ended() or self.cli("status").returncode == 0)
        assert not self.has_ended(), "the agent has ended"

    def has_ended(self):
        return self.process.poll() is not None

    def read_log(self):
        with open(self.log, encoding="utf-8", errors="replace") as file:
            return file.read()

    def restart(self, ini=""):
        self.stop()
        self.start(ini)

    def cli(self, *arguments):
        command = [self.program, *arguments, "--state-dir", lab.STATE]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    def doctor(self):
        return self.cli("doctor", "neutron", *(f"--config-file={lab.RUN}/{name}" for name in self.files)).stdout

    def resync(self, as_asked=True):
        """Returns once every load balancer has had a pass."""
        done = self.cli("resync")
        assert done.returncode == 0 if as_asked else "not served as asked" in done.stderr, done.stdout + done.stderr

    def status(self, lb):
        listed = json.loads(self.cli("status", "--json").stdout)
        return next((each for each in listed if each["id"] == lb.id), None)

    def wait_for_warning(self, lb, words):
        lab.wait(f"warning {words!r}", lambda: words in (self.status(lb)["warning"] or ""))


@functools.lru_cache(maxsize=None)
def network():
    """The subnet, and the address of each host on it."""
    subnet = lab.network("shared", "198.51.100.0/24")
    names = ["client", "one", "two"]
    with ThreadPoolExecutor() as threads:
        addresses = dict(threads.map(lambda name: (name, lab.host(name, subnet)), names))
    SERVERS.extend(lab.serve(name) for name in names[1:])
    return subnet, addresses


def stored(kind, id_):
    """The provisioning and operating status that the server has."""
    return lab.sql(f"select provisioning_status, operating_status from {TABLES[kind]} where id = '{id_}'").split()


class Case(unittest.TestCase):
    def setUp(self):
        self.agent = Agent()
        self.addCleanup(self.agent.stop)
        self.agent.start()
        self.agent.resync()
        self.subnet, self.addresses = network()

    def web_balancer(self, **pool):
        """HTTP on port 80, with the member `one`, once it answers."""
        lb = lab.LoadBalancer(self.subnet)
        lb.pool_id = lb.pool(**pool)
        lb.member_id = lb.member(lb.pool_id, self.addresses["one"])
        lb.listener_id = lb.listener(default_pool_id=lb.pool_id)
        lb.members = f"pools/{lb.pool_id}/members"
        self.wait_for_answers(lb, "one")
        return lb

    def answer(self, lb, path="/"):
        """One request to a load balancer that is known to be wired, so it may take its time."""
        return lab.get("client", lb.vip, path=path, timeout=60)

    def answers(self, lb):
        return {self.answer(lb) for _ in range(6)}

    def assert_answers(self, lb, *names):
        self.assertEqual(self.answers(lb), {(200, name) for name in names})

    def wait_for_answers(self, lb, *names):
        lab.wait(f"answer from {lb.vip}", lambda: lab.get("client", lb.vip))
        lab.wait(f"answers from just {names}", lambda: self.answers(lb) == {(200, name) for name in names})

    def curl(self, *arguments):
        command = ["ip", "netns", "exec", "client", "curl", "-q", "-sS", "--noproxy", "*", "-m", "60", *arguments]
        return lab.run(*command)

    def delete(self, lb):
        lb.delete()
        self.wait_until_gone(lb)

    def wait_until_gone(self, lb):
        def has_traces():
            paths = [f"/run/netns/{lb.namespace}", f"/sys/class/net/{lb.device}", f"{lab.STATE}/v2/{lb.id}"]
            has_switch = os.path.exists("/run/openvswitch")
            return (
                any(map(os.path.exists, paths))
                or (has_switch and lb.device in lab.run("ovs-vsctl", "list-ports", "br-int"))
                or lb.id in lab.run("ps", "-eww", "-o", "args")
            )

        lab.wait(f"removal of {lb.id}", lambda: not has_traces())
