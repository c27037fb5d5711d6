"""Deleted, moved, or neither: what the agent does when the server stops listing a load balancer."""

import cloud
import lablib as lab
import tap

AGENT_ROW = "(select id from agents where topic = 'n-lbaasv2_agent' and host = '{}')"


def agent_id(host="lab"):
    return lab.sql(AGENT_ROW.format(host).strip("()"))


def bind(lb, host):
    """What the server's rescheduler writes. It waits minutes before it acts, so the tests write it themselves."""
    lab.sql(f"replace into lbaas_loadbalanceragentbindings values ('{lb.id}', {AGENT_ROW.format(host)})")


def fall_silent():
    lab.sql(f"update agents set heartbeat_timestamp = '2000-01-01' where id = '{agent_id()}'")


class Ownership(cloud.Case):
    def test_a_load_balancer_is_removed_only_on_proof(self):
        lb = self.web_balancer()
        process = lb.pids()

        self.assertRegex(self.agent.doctor(), r"(?m)^ok +server")

        # A changed `host`.
        self.agent.restart("host = other")
        self.agent.wait_for_warning(lb, "lost its binding")
        self.assertRegex(self.agent.doctor(), r"(?m)^FAIL +server")
        self.agent.restart()
        lab.wait("end of the warning", lambda: self.agent.status(lb)["warning"] is None)
        self.agent.resync()

        # A deleted agent row, and then a revival, which must not make it look like a failover.
        lab.api("DELETE", f"/agents/{agent_id()}")
        self.agent.wait_for_warning(lb, "lost its binding")
        fall_silent()
        self.agent.resync()
        self.assertEqual(lb.pids(), process)
        self.assert_answers(lb, "one")
        for orphan in lab.sql("select id from lbaas_loadbalancers").split():
            lab.sql(f"replace into lbaas_loadbalanceragentbindings values ('{orphan}', '{agent_id()}')")
        self.agent.resync()
        self.assertIsNone(self.agent.status(lb)["warning"])

        # Unlisted for no known reason: it serves, but after a reboot another host may have its address.
        self.assertIn("lists", self.agent.cli("release", lb.id).stderr)
        bind(lb, "other")
        self.agent.resync()
        self.agent.wait_for_warning(lb, "no longer lists")
        self.assertEqual(lb.pids(), process)
        self.agent.stop()
        lb.lose_to_reboot()
        # From here on no heartbeat may be in flight, to undo `fall_silent`.
        self.agent.start("[agent]\nreport_interval = 0")
        self.agent.wait_for_warning(lb, "not started")
        self.assertFalse(lb.has_namespace())
        self.assertEqual(self.agent.cli("release", lb.id).returncode, 0)
        self.wait_until_gone(lb)

        # A failover to this host, with the cast that the rescheduler sends.
        lab.update("/ports", lb.port_id, **{"binding:host_id": "other"})
        bind(lb, "lab")
        arguments = {"loadbalancer": {"id": lb.id}, "driver_name": "haproxy_ns"}
        cast = tap.seal({"method": "create_loadbalancer", "args": arguments, "version": "1.0"})
        tap.publish(tap.AGENT_QUEUE, cast)
        self.wait_for_answers(lb, "one")
        self.assertEqual(lab.api("GET", f"/ports/{lb.port_id}")["binding:host_id"], "lab")

        # A failover away from it. The cast that waits in its queue must not take the port back.
        self.agent.stop()
        tap.publish(tap.AGENT_QUEUE, cast)
        fall_silent()
        bind(lb, "other")
        lab.update("/ports", lb.port_id, **{"binding:host_id": "other"})
        self.agent.start()
        self.wait_until_gone(lb)
        self.assertEqual(lab.api("GET", f"/ports/{lb.port_id}")["binding:host_id"], "other")
        lb.delete()
        lab.api("DELETE", f"/agents/{agent_id('other')}")

    def test_a_disabled_agent_withdraws_and_a_reboot_brings_back(self):
        lb = self.web_balancer()
        lab.update("/agents", agent_id(), admin_state_up=False)
        lab.wait("withdrawal", lambda: not lb.has_namespace())
        lb.member(lb.pool_id, self.addresses["two"])
        self.assertFalse(lb.has_namespace())
        lab.update("/agents", agent_id(), admin_state_up=True)
        self.wait_for_answers(lb, "one", "two")

        for keep_files in True, False:
            self.agent.stop()
            lb.lose_to_reboot(keep_files)
            self.agent.start()
            self.wait_for_answers(lb, "one", "two")

        # Deleted while the agent was away, and the casts lost.
        self.agent.stop()
        lb.delete()
        with tap.channel() as channel:
            channel.queue_purge(tap.AGENT_QUEUE)
        self.agent.start()
        self.wait_until_gone(lb)
