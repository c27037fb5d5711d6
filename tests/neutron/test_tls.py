"""TERMINATED_HTTPS from the local certificate store."""

import json
import subprocess

import cloud
import lablib as lab

STORE = f"{lab.RUN}/certificates"
# Both stores take this as a reference.
RENEWED = "0b1c6f0e-5d0a-4c57-9a55-3f1f4f0f7a21"


def issue(reference, name):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2".split()
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    command += ["-out", f"{STORE}/{reference}.crt", "-keyout", f"{STORE}/{reference}.key"]
    subprocess.run(command, check=True, capture_output=True)


class Tls(cloud.Case):
    def assert_offers(self, lb, reference, name):
        options = ["--cacert", f"{STORE}/{reference}.crt", "--resolve", f"{name}:443:{lb.vip}"]
        self.assertEqual(self.curl(*options, f"https://{name}/"), "one")

    def test_certificates_are_offered_renewed_and_outlast_their_store(self):
        for reference, name in ("first", "www.example"), (RENEWED, "www.example"), ("shop", "shop.example"):
            issue(reference, name)
        lb = self.web_balancer()
        references = {"default_tls_container_ref": "first", "sni_container_refs": ["shop"]}
        listener = lb.listener(443, "TERMINATED_HTTPS", default_pool_id=lb.pool_id, **references)
        self.assert_offers(lb, "first", "www.example")
        self.assert_offers(lb, "shop", "shop.example")

        lb.change("listeners", listener, default_tls_container_ref=RENEWED)
        lab.wait("end of the replaced process", lambda: len(lb.pids()) == 1)
        self.assert_offers(lb, RENEWED, "www.example")

        lab.run("mv", f"{STORE}/{RENEWED}.key", f"{STORE}/aside.key")
        lab.run("cp", f"{STORE}/shop.key", f"{STORE}/{RENEWED}.key")
        self.agent.resync(as_asked=False)
        self.assertEqual((cloud.stored("listener", listener)[0], lb.status()), ("ERROR", "ACTIVE"))
        self.assert_offers(lb, RENEWED, "www.example")
        lab.run("mv", f"{STORE}/aside.key", f"{STORE}/{RENEWED}.key")
        self.agent.resync()
        self.assertEqual(cloud.stored("listener", listener), ["ACTIVE", "ONLINE"])

        # The agent also forgets that it has bound the port, so that one long wait shows two deadlines.
        self.agent.stop()
        lab.run("rm", f"{lab.STATE}/neutron.json")
        # With no password for Keystone, Barbican is unavailable.
        self.agent.start("[certificates]\ncert_manager_type = barbican\n[service_auth]\nauth_url = http://127.0.0.1:1/")
        self.agent.resync()
        self.assertIn(f"listener {listener} keeps the certificates that it has", self.agent.read_log())
        self.assertEqual(cloud.stored("listener", listener), ["ACTIVE", "ONLINE"])
        lb.change(lb.members, lb.member_id, weight=2)
        self.assertEqual(cloud.stored("member", lb.member_id), ["ACTIVE", "ONLINE"])
        self.assert_offers(lb, RENEWED, "www.example")

        # A new listener cannot do without the store, and must not leave its load balancer locked.
        waiting = lb.listener(444, "TERMINATED_HTTPS", default_tls_container_ref=RENEWED)
        self.assertEqual((cloud.stored("listener", waiting)[0], lb.status()), ("ERROR", "ACTIVE"))
        lab.wait("a late binding", lambda: lb.id in json.loads(lab.run("cat", f"{lab.STATE}/neutron.json"))["bound"])
        self.agent.restart()
        lab.wait("recovery", lambda: cloud.stored("listener", waiting) == ["ACTIVE", "ONLINE"])
        self.delete(lb)
