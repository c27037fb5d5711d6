"""From the Python agent to this one, and back."""

import cloud
import lablib as lab


class Takeover(cloud.Case):
    def start_python_agent(self):
        lab.run(lab.LAB, "upstream-agent", "start", "--config-file", f"{lab.RUN}/upstream-fast.ini")

    def stop_python_agent(self):
        lab.run(lab.LAB, "upstream-agent", "stop")

    def assert_sticks_to_one(self, lb):
        for _ in range(4):
            self.assertEqual(self.curl("--cookie", f"SRV={lb.member_id}", f"http://{lb.vip}/"), "one")

    def test_each_agent_takes_over_from_the_other(self):
        ours = self.web_balancer(session_persistence={"type": "HTTP_COOKIE"})
        before = ours.pids()
        self.agent.stop()
        self.addCleanup(self.stop_python_agent)
        self.start_python_agent()
        # The Python agent replaces every haproxy when it starts, and takes no change until it has.
        lab.wait("the Python agent's haproxy", lambda: ours.pids() and not set(ours.pids()) & set(before))
        theirs = self.web_balancer(session_persistence={"type": "HTTP_COOKIE"})
        edited = self.web_balancer()
        ours.member(ours.pool_id, self.addresses["two"])
        self.wait_for_answers(ours, "one", "two")
        self.assert_sticks_to_one(ours)
        self.stop_python_agent()
        # A change between the two agents, of a kind that listeners and members do not show.
        lab.update("/lbaas/pools", edited.pool_id, lb_algorithm="LEAST_CONNECTIONS")
        unedited = set(edited.pids())

        def identity(lb):
            lab.wait("end of replaced processes", lambda: len(lb.pids()) == 1)
            link = lab.run("ip", "-n", lb.namespace, "-o", "link", "show", "up").splitlines()[-1]
            return lb.pids(), link.split(":")[0]

        before = [identity(ours), identity(theirs)]
        self.agent.start()
        self.agent.resync()
        self.assertEqual([identity(ours), identity(theirs)], before, "a takeover replaces no process and no device")
        for lb in ours, theirs:
            self.assertIsNone(self.agent.status(lb)["error"])
        self.assert_answers(ours, "one", "two")
        edited.settle()
        lab.wait("a reload for the change", lambda: edited.pids() and not set(edited.pids()) & unedited)

        theirs.member(theirs.pool_id, self.addresses["two"])
        self.wait_for_answers(theirs, "one", "two")
        self.assert_sticks_to_one(theirs)
        for lb in ours, theirs, edited:
            self.delete(lb)
