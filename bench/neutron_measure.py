"""Measures one agent from outside, in a fresh lab and on the lab's Python 3.7. `neutron.py` runs it.

usage: neutron_measure.py COUNT [BINARY]    without a binary, the Python agent

It acts through neutron's API, signals and real traffic, and takes its times from the broker's firehose, because
polling the API would slow down what it measures. It prints medians as JSON, in seconds and MiB.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import lablib as lab
from tap import AGENT_QUEUE, Message, Tap, publish, seal

IDLE_SECONDS = 30
BARE_ADDRESS = "198.18.255.254"
now = time.monotonic


def memory_mib(pid: int, field: str, file: str = "smaps_rollup") -> float:
    with open(f"/proc/{pid}/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":")) / 1024


def is_routine(call: Message) -> bool:
    """Heartbeats, statistics and member health, which an agent sends whatever else goes on."""
    if call.get("method") == "update_status":
        return not call.get("args").get("provisioning_status")
    return call.get("method") in ("report_state", "update_loadbalancer_stats")


def is_serving(lb: lab.LoadBalancer) -> bool:
    return lab.get("client", lb.vip, timeout=0.1) == (200, "web")


def is_listening(lb: lab.LoadBalancer) -> bool:
    """Whether port 80 is open in the namespace, wired up by the L2 agent or not."""
    with contextlib.suppress(OSError), lab.netns(lb.namespace), open("/proc/thread-self/net/tcp") as sockets:
        return ":0050 00000000:0000 0A" in sockets.read()
    return False


def when(probe: Callable[[lab.LoadBalancer], bool], lb: lab.LoadBalancer, every: float = 0.01) -> float:
    lab.wait(f"{probe.__name__} on {lb.id}", lambda: probe(lb), every=every)
    return now()


def wrk(*arguments: str) -> list[str]:
    return ["ip", "netns", "exec", "client", "wrk", "-t1", "-c20", *arguments]


class Bench:
    def __init__(self, count: int, binary: str | None) -> None:
        self.count = count
        self.repeat = min(count, 10)
        self.agent = lab.Agent(binary) if binary else lab.Agent("neutron-lbaasv2-agent", "upstream-fast.ini")
        self.figures: dict[str, float] = {}
        self.lbs: list[lab.LoadBalancer] = []
        self.pools: dict[str, str] = {}
        self.tap = Tap()
        self.subnet = lab.network(
            "bench", "198.18.0.0/16", allocation_pools=[{"start": "198.18.0.2", "end": "198.18.9.0"}]
        )
        lab.host("client", self.subnet)
        self.web = lab.host("web", self.subnet)
        self.server = lab.serve("web")
        # Otherwise ARP's one-second retries would decide when a new VIP is first reached.
        lab.run("ip", "netns", "exec", "client", "sysctl", "-q", "net.ipv4.neigh.eth0.retrans_time_ms=50")
        self.agent.start()
        lab.wait("first sync", lambda: self.tap.calls(0, "get_ready_devices"))
        lab.wait("live agent", lambda: lab.api("GET", "/agents?topic=n-lbaasv2_agent"))

    def agent_pids(self) -> list[int]:
        """The agent and its helpers: everything in its session except haproxy."""
        assert self.agent.process
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self.agent.process.pid and not os.readlink(f"/proc/{pid}/exe").endswith("haproxy"):
                    found.append(pid)
        return found

    def timeline(self, lb: lab.LoadBalancer, mark: int, method: str) -> tuple[float, float, float]:
        """When the cast was sent, the time from there to ACTIVE, and how much of that no call was in flight."""

        def activation() -> Message | None:
            for call in self.tap.calls(mark, "update_status"):
                if call.get("args")["obj_id"] == lb.id and call.get("args")["provisioning_status"] == "ACTIVE":
                    return self.tap.reply(call)
            return None

        active = lab.wait("ACTIVE", activation).time
        cast = self.tap.casts(method, mark)[0].time
        waiting, covered = 0.0, cast
        for call in self.tap.calls(mark):
            reply = self.tap.reply(call)
            if reply and not is_routine(call) and covered < reply.time <= active:
                waiting += reply.time - max(covered, call.time)
                covered = reply.time
        return cast, active - cast, active - cast - waiting

    def wait_for_quiet(self, mark: int) -> None:
        """Until the agent has fetched every model, and then made only routine calls for three seconds."""
        lab.wait("sync", lambda: len(self.tap.calls(mark, "get_loadbalancer")) >= self.count, every=0.5)

        def last() -> float:
            return max((self.tap.reply(call) or call).time for call in self.tap.calls(mark) if not is_routine(call))

        lab.wait("quiet", lambda: now() - last() > 3, every=0.5)

    def first_listeners(self) -> None:
        """Each load balancer has its pool and member first, so that the listener deploys it."""
        to_listening, to_answer = [], []
        for _ in range(self.count):
            lb = lab.LoadBalancer(self.subnet)
            pool = self.pools[lb.id] = lb.pool()
            lb.member(pool, self.web)
            self.lbs.append(lb)
            mark = self.tap.mark()
            with ThreadPoolExecutor() as threads:
                listening, serving = threads.submit(when, is_listening, lb), threads.submit(when, is_serving, lb)
                fields = {"protocol": "HTTP", "protocol_port": 80, "default_pool_id": pool}
                lab.create("/lbaas/listeners", loadbalancer_id=lb.id, **fields)
            cast = self.timeline(lb, mark, "create_listener")[0]
            to_listening.append(listening.result() - cast)
            to_answer.append(serving.result() - cast)
        self.figures.update(listening=median(to_listening), first_answer=median(to_answer))

    def add_and_remove_member(self) -> tuple[float, float]:
        lb, mark = self.lbs[0], self.tap.mark()
        members = f"/lbaas/pools/{self.pools[lb.id]}/members"
        made = lab.create(members, subnet_id=self.subnet["id"], address=self.web, protocol_port=8001)
        # Reading the messages now would hold up the thread that stamps them.
        time.sleep(0.6)
        _, total, share = self.timeline(lb, mark, "create_member")
        lab.api("DELETE", f"{members}/{made['id']}")
        # The server answers a delete without the agent, so there is no status to wait for.
        time.sleep(0.5)
        return total, share

    def member_additions(self) -> None:
        samples = [self.add_and_remove_member() for _ in range(self.repeat)]
        self.figures["member_active"] = median(total for total, _ in samples)
        self.figures["member_share"] = median(share for _, share in samples)

    def changes_under_load(self) -> None:
        failed = 0
        for headers in [], ["-H", "Connection: close"]:
            command = ["nice", *wrk("-d600s", *headers, f"http://{self.lbs[0].vip}/")]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
                try:
                    time.sleep(1)
                    for _ in range(self.repeat):
                        self.add_and_remove_member()
                finally:
                    load.send_signal(signal.SIGINT)
                report = load.communicate()[0]
            assert re.search(r"[1-9]\d* requests in", report), report
            failed += sum(map(int, re.findall(r"(?:connect|read|write|timeout|3xx responses):? (\d+)", report)))
        self.figures.update(failed_requests=failed, changes=4 * self.repeat)

    def idle(self) -> None:
        # By then the statistics of the last request have been sent.
        time.sleep(11)
        mark = self.tap.mark()
        time.sleep(IDLE_SECONDS)
        self.figures["idle_calls"] = len(self.tap.calls(mark))
        self.figures["agent_pss"] = sum(memory_mib(pid, "Pss") for pid in self.agent_pids())
        self.figures["haproxy_pss"] = median(memory_mib(pid, "Pss") for lb in self.lbs for pid in lb.pids())

    @contextlib.contextmanager
    def bare_haproxy(self) -> Iterator[None]:
        """On the network's bridge itself, with haproxy's defaults."""
        lab.run("ip", "address", "add", BARE_ADDRESS + "/16", "dev", "brq" + self.subnet["network_id"][:11])
        config = f"{lab.RUN}/tmp/bare.cfg"
        with open(config, "w") as file:
            file.write("global\n maxconn 2000\ndefaults\n mode http\n option forwardfor\n timeout connect 5s\n")
            file.write(" timeout client 50s\n timeout server 50s\n")
            file.write(f"listen bare\n bind {BARE_ADDRESS}:80\n server web {self.web}:8000\n")
        with subprocess.Popen(["haproxy", "-q", "-db", "-f", config]) as process:
            try:
                lab.wait("bare haproxy", lambda: lab.get("client", BARE_ADDRESS))
                yield
            finally:
                process.terminate()

    def throughput(self) -> None:
        samples: dict[str, list[float]] = {}
        with self.bare_haproxy():
            for name, address in [("vip", self.lbs[-1].vip), ("bare", BARE_ADDRESS)] * 3:
                report = lab.run(*wrk("-d3s", "--latency", f"http://{address}/"))
                ((p99, unit),) = re.findall(r"99% +([\d.]+)(\w+)", report)
                samples.setdefault(name + "_p99", []).append(float(p99) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit])
                samples.setdefault(name + "_rate", []).append(float(re.findall(r"Requests/sec: +(\S+)", report)[0]))
        self.figures.update({key: median(values) for key, values in samples.items()})

    def restart(self) -> None:
        before = [set(lb.pids()) for lb in self.lbs]
        self.agent.stop()
        mark = self.tap.mark()
        self.agent.start()
        self.wait_for_quiet(mark)
        self.figures["replaced"] = sum(bool(set(lb.pids()) - before[n]) for n, lb in enumerate(self.lbs))

    def respawns(self) -> None:
        """The kills are spread out, so that they hit a polling agent at different moments."""
        samples = []
        for n, lb in enumerate(self.lbs[-5:]):
            time.sleep(0.2 * n)
            when(is_serving, lb)
            (pid,) = lb.pids()
            start = now()
            os.kill(pid, signal.SIGKILL)
            samples.append(when(is_serving, lb, every=0.002) - start)
        self.figures["respawn"] = median(samples)

    def cold_start(self, name: str = "cold", keep_files: bool = False) -> None:
        """As after a reboot: the database knows the load balancers, and nothing runs on the host."""
        self.agent.stop()
        for lb in self.lbs:
            lb.lose_to_reboot(keep_files)
        if not keep_files:
            lab.run("rm", "-rf", lab.STATE)
        wired = "select id from ports where device_owner = 'neutron:LOADBALANCERV2' and status != 'DOWN'"
        lab.wait("unwired ports", lambda: not lab.sql(wired), every=0.5)
        mark, start = self.tap.mark(), now()
        self.agent.start()
        self.figures[name + "_listening"] = max(when(is_listening, lb) for lb in self.lbs) - start
        self.figures[name + "_answering"] = max(when(is_serving, lb) for lb in self.lbs) - start
        self.wait_for_quiet(mark)
        unwired = wired.replace("!= 'DOWN'", "!= 'ACTIVE'")
        lab.wait("wired ports", lambda: not lab.sql(unwired), every=0.5)

    def reboot(self) -> None:
        self.cold_start("reboot", keep_files=True)

    def server_floor(self) -> None:
        """The calls one after another, with nothing else going on."""

        def seconds(method: str, **arguments: object) -> float:
            exchanges = [self.tap.ask(method, **arguments) for _ in range(3)]
            return median(reply.time - call.time for call, reply in exchanges)

        id_ = self.lbs[0].id
        fetch, listing = seconds("get_loadbalancer", loadbalancer_id=id_), seconds("get_ready_devices", host="lab")
        status = seconds("update_status", obj_type="loadbalancer", obj_id=id_, provisioning_status="ACTIVE")
        self.figures.update(floor_fetch=fetch, floor_list=listing, floor_change=fetch + 2 * status)
        self.figures["floor_fetch_all"] = listing + self.count * fetch

    def replays(self) -> None:
        """Answers the agent's fetch in the server's place, with a real model whose repeats are multiplied."""
        lb = self.lbs[0]
        model = self.tap.ask("get_loadbalancer", loadbalancer_id=lb.id)[1].get("result")
        lab.run(lab.LAB, "service", "stop", "neutron-server")
        self.agent_answers(lb, model)
        (pid,) = self.agent_pids()
        cpu_clock = ~pid << 3 | 2
        member = model["pools"][0]["members"][0]
        repeat = json.loads(json.dumps(member))
        for size in 2, 20:
            member["pool"]["members"] = [repeat] * (size * 10**6 // len(json.dumps(repeat)))
            with open(f"/proc/{pid}/clear_refs", "w") as peak:
                peak.write("5")
            before, cpu = memory_mib(pid, "Rss"), time.clock_gettime(cpu_clock)
            self.agent_answers(lb, model)
            self.figures[f"replay_{size}_cpu"] = time.clock_gettime(cpu_clock) - cpu
            self.figures[f"replay_{size}_before"] = before
            self.figures[f"replay_{size}_peak"] = memory_mib(pid, "VmHWM", "status")
            self.figures[f"replay_{size}_after"] = memory_mib(pid, "Rss")

    def agent_answers(self, lb: lab.LoadBalancer, model: dict[str, object]) -> None:
        """Casts an update, supplies the model, and returns when the agent has reported it ACTIVE."""
        mark = self.tap.mark()

        def answer(method: str, result: object) -> None:
            def is_ours(call: Message) -> bool:
                return lb.id in call.get("args").values()

            call = lab.wait(method, lambda: list(filter(is_ours, self.tap.calls(mark, method))))[0]
            publish(call.get("_reply_q"), seal({"result": result, "ending": True, "_msg_id": call.get("_msg_id")}), "")

        publish(AGENT_QUEUE, seal({"method": "update_loadbalancer", "args": {"loadbalancer": {"id": lb.id}}}))
        answer("get_loadbalancer", {**model, "provisioning_status": "PENDING_UPDATE"})
        answer("update_status", None)


def main(count: str, binary: str | None = None) -> None:
    bench = Bench(int(count), binary)
    parts: list[Callable[[], None]] = [bench.first_listeners, bench.member_additions, bench.idle]
    parts += [bench.changes_under_load, bench.throughput, bench.restart, bench.respawns]
    parts += [bench.server_floor, bench.reboot, bench.cold_start, bench.replays] if binary else [bench.cold_start]
    for part in parts:
        print(time.strftime("%T"), os.path.basename(bench.agent.program), part.__name__, file=sys.stderr)
        part()
    print(json.dumps(bench.figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
