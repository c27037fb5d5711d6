"""Every cast, from a tenant's request to real traffic."""

import os
import sys

import cloud
import lablib as lab


class LifeCycle(cloud.Case):
    def test_each_change_is_served_when_it_is_active(self):
        lb = self.web_balancer()
        self.assertEqual(self.answer(lb, "/forwarded"), (200, self.addresses["client"]))
        self.assertEqual(lab.api("GET", f"/ports/{lb.port_id}")["binding:host_id"], "lab")
        for kind, id_ in ("loadbalancer", lb.id), ("listener", lb.listener_id), ("member", lb.member_id):
            self.assertEqual(cloud.stored(kind, id_), ["ACTIVE", "ONLINE"])

        first_process = lb.pids()
        two = lb.member(lb.pool_id, self.addresses["two"])
        self.assert_answers(lb, "one", "two")
        lb.change(lb.members, lb.member_id, weight=0)
        self.assert_answers(lb, "two")
        lb.change(lb.members, lb.member_id, weight=1)
        lb.remove(lb.members, two)
        self.wait_for_answers(lb, "one")
        self.assertEqual(lb.pids(), first_process, "a change of members needs no reload")

        def statistics():
            return lab.api("GET", f"/lbaas/loadbalancers/{lb.id}/stats")

        lab.wait("statistics", lambda: statistics()["total_connections"] >= 18 and statistics()["bytes_out"] > 0)

        # Nothing listens on port 9000.
        dead = lb.member(lb.pool_id, self.addresses["two"], 9000)
        monitor = lb.monitor(lb.pool_id, delay=1, timeout=30, max_retries=1)
        lab.wait("OFFLINE member", lambda: cloud.stored("member", dead) == ["ACTIVE", "OFFLINE"])
        lb.change("healthmonitors", monitor, expected_codes="204")
        lab.wait("OFFLINE member", lambda: cloud.stored("member", lb.member_id) == ["ACTIVE", "OFFLINE"])
        lb.remove(lb.members, dead)
        lb.remove("healthmonitors", monitor)
        lab.wait("ONLINE member", lambda: cloud.stored("member", lb.member_id) == ["ACTIVE", "ONLINE"])
        self.wait_for_answers(lb, "one")

        lb.change("pools", lb.pool_id, admin_state_up=False)
        lab.wait("503", lambda: self.answer(lb)[0] == 503)
        lb.change("pools", lb.pool_id, admin_state_up=True)
        for collection, id_ in ("listeners", lb.listener_id), ("loadbalancers", lb.id):
            lb.change(collection, id_, admin_state_up=False)
            lab.wait("closed port", lambda: lab.get("client", lb.vip) is None)
            # What is disabled is also unlisted, which must not count as deleted.
            self.agent.resync()
            lb.change(collection, id_, admin_state_up=True)
            self.wait_for_answers(lb, "one")
        self.delete(lb)

    def test_a_bad_object_spoils_only_itself(self):
        lb = self.web_balancer()
        lb.change("pools", lb.pool_id, session_persistence={"type": "APP_COOKIE", "cookie_name": "a) if{x}"})
        self.assertEqual(cloud.stored("pool", lb.pool_id), ["ERROR", "OFFLINE"])
        self.assertIn("cookie_name", self.agent.status(lb)["refusals"][0]["reason"])
        lb.member(lb.pool_id, self.addresses["two"])
        self.assertEqual(lb.status(), "ACTIVE")
        self.assert_answers(lb, "one", "two")
        lb.change("pools", lb.pool_id, session_persistence={"type": "APP_COOKIE", "cookie_name": "sid"})
        self.assertEqual(cloud.stored("pool", lb.pool_id), ["ACTIVE", "ONLINE"])

        # The server refuses a policy by putting the load balancer in ERROR, and then no longer lists it.
        with self.assertRaises(lab.ApiError):
            lab.create("/lbaas/l7policies", listener_id=lb.listener_id, action="REJECT")
        self.assertEqual(lb.status(), "ERROR")
        self.agent.stop()
        lb.lose_to_reboot()
        self.agent.start()
        self.wait_for_answers(lb, "one", "two")
        # The server can delete neither the policy nor a listener that has one.
        lab.sql("delete from lbaas_l7policies")
        self.delete(lb)

    def test_what_only_haproxy_rejects_spoils_only_the_object_that_changed(self):
        templates = f"{lab.RUN}/templates"
        os.makedirs(templates, exist_ok=True)
        with open(f"{templates}/backend.j2", "w") as file:
            file.write("{% if pool.algorithm == 'LEAST_CONNECTIONS' %}\n    nonsense\n{% endif %}\n")
        self.agent.restart(f"[haproxy]\ntemplate_dir = {templates}")
        lb = self.web_balancer()
        lb.change("pools", lb.pool_id, lb_algorithm="LEAST_CONNECTIONS")
        self.assertEqual(cloud.stored("pool", lb.pool_id)[0], "ERROR")
        self.assertIn("'nonsense'", self.agent.status(lb)["refusals"][0]["reason"])

        other = lb.listener(81, default_pool_id=lb.pool())
        lb.member(lb.pool_id, self.addresses["two"])
        self.assertEqual((lb.status(), cloud.stored("listener", other)[0]), ("ACTIVE", "ACTIVE"))
        self.assert_answers(lb, "one", "two")
        lb.change("pools", lb.pool_id, lb_algorithm="ROUND_ROBIN")
        self.assertEqual(cloud.stored("pool", lb.pool_id), ["ACTIVE", "ONLINE"])
        self.delete(lb)

    def test_ipv6_with_host_routes_and_source_persistence(self):
        routes = [{"destination": "2001:db8:9::/64", "nexthop": "2001:db8::fe"}]
        subnet = lab.network("six", "2001:db8::/64", host_routes=routes)
        address = lab.host("six", subnet)
        cloud.SERVERS.append(lab.serve("six"))
        lb = lab.LoadBalancer(subnet)
        pool = lb.pool("TCP", session_persistence={"type": "SOURCE_IP"})
        lb.member(pool, address)
        lb.listener(protocol="TCP", default_pool_id=pool)
        lab.wait("answer over IPv6", lambda: lab.get("six", lb.vip) == (200, "six"))
        table = lab.run("ip", "-6", "-n", lb.namespace, "route")
        self.assertIn("2001:db8:9::/64 via 2001:db8::fe", table)
        self.assertIn(f"default via {subnet['gateway_ip']}", table)
        self.delete(lb)

    def test_smoke(self):
        self.assertIn("\nok;", lab.run(sys.executable, os.path.join(os.path.dirname(lab.LAB), "smoke")))
