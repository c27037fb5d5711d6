"""Lost and repeated casts, and a broker or a server that goes away."""

import contextlib

import cloud
import lablib as lab
import tap


@contextlib.contextmanager
def losing_casts():
    with tap.channel() as channel:
        channel.queue_unbind(tap.AGENT_QUEUE, "neutron", tap.AGENT_QUEUE)
        yield
        channel.queue_bind(tap.AGENT_QUEUE, "neutron", tap.AGENT_QUEUE)


class Outages(cloud.Case):
    def test_casts_may_be_repeated_malformed_or_lost(self):
        lb = self.web_balancer()
        with contextlib.closing(tap.Tap()) as wire:
            two = lb.member(lb.pool_id, self.addresses["two"])
            lb.remove(lb.members, two)
            self.wait_for_answers(lb, "one")
            self.agent.resync()
            stale = lab.wait("the cast", lambda: wire.casts("create_member", 0))[0].body
            last_change = self.agent.status(lb)["last_change"]

            mark = wire.mark()
            for body in tap.seal({"method": "create_member", "args": {"member": 7}}), tap.seal([]), stale, stale:
                tap.publish(tap.AGENT_QUEUE, body)
            lab.wait("a fetch", lambda: wire.calls(mark, "get_loadbalancer"))
            self.agent.resync()
            self.assertEqual(self.agent.status(lb)["last_change"], last_change, "a stale cast changes nothing")
            sent = [call.get("args") for call in wire.calls(mark, "update_status")]
            self.assertEqual([each for each in sent if each["provisioning_status"]], [])
            self.assertIn("malformed message", self.agent.read_log())

        self.agent.restart("resync_interval = 3")
        self.agent.resync()
        with losing_casts():
            two = lb.member(lb.pool_id, self.addresses["two"])
        self.assertEqual(cloud.stored("member", two), ["ACTIVE", "ONLINE"])
        self.assert_answers(lb, "one", "two")
        self.delete(lb)

    def test_traffic_outlasts_the_server_and_the_broker(self):
        lb = self.web_balancer()
        process = lb.pids()
        lab.run(lab.LAB, "service", "stop", "neutron-server")
        seen = len(self.agent.read_log())
        self.agent.restart("rpc_response_timeout = 1")
        lab.wait("a failed resync", lambda: "cannot resync" in self.agent.read_log()[seen:])
        self.assertIn("not served as asked", self.agent.cli("resync", lb.id).stderr)
        self.assertEqual(lb.pids(), process)
        self.assert_answers(lb, "one")

        self.agent.restart()
        lab.run(lab.LAB, "service", "start", "neutron-server")
        two = lb.member(lb.pool_id, self.addresses["two"])
        self.assert_answers(lb, "one", "two")

        lab.run(lab.LAB, "service", "stop", "rabbitmq")
        self.assertEqual(lb.pids(), process)
        lab.run("kill", "-KILL", str(process[0]))
        lab.wait("a new haproxy", lambda: set(lb.pids()) - set(process))
        self.wait_for_answers(lb, "one", "two")
        lab.run(lab.LAB, "service", "start", "rabbitmq")
        lb.change(lb.members, two, admin_state_up=False)
        self.assert_answers(lb, "one")
