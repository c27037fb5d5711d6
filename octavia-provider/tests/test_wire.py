"""The fixtures are shared with the host's tests. UPDATE_FIXTURES=1 rewrites the snapshot."""

import base64
import json
import os

import trees
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from octavia_haproxy_ns import agent, sealing, snapshot
from octavia_haproxy_ns.fleet import Heartbeat
from octavia_haproxy_ns.statuses import Report
from world import World

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
HOST_KEY = X25519PrivateKey.from_private_bytes(bytes([1]) * 32)


def opened(built):
    sender, data = (base64.b64decode(built["sealed"][part]) for part in ("sender", "data"))
    assert len(sender) == 32
    plain = SUITE.decrypt(sender + data, HOST_KEY, info=b"haproxy_ns secrets lb 42")
    return built | {"sealed": json.loads(plain)}


def test_a_snapshot_is_what_hosts_read_and_holds_no_key_in_the_clear(clock):
    world = World(trees.shop())
    world.neutron.full = {"full"}
    world.run()
    description = {key: world.copies["a"][key] for key in ("load_balancer", "instance", "inherited", "remark")}
    description["instance"]["peers"] = [snapshot.peer("b", "192.0.2.12", "fa:16:3e:00:00:12", False)]
    description["instance"]["standing"] = "joining"
    pem = (trees.FIXTURES / "site.pem").read_text()
    secrets = {"identities": {"site": pem}, "trust": {"authority": pem[pem.index("-----BEGIN CERTIFICATE") :]}}
    sealed = sealing.seal(secrets, base64.b64encode(HOST_KEY.public_key().public_bytes_raw()), "lb", 42)
    built = snapshot.build("lb", description, 42, sealed)

    if os.environ.get("UPDATE_FIXTURES"):
        (trees.FIXTURES / "snapshot.json").write_text(json.dumps(built, indent=1) + "\n")
    # Sealing never gives the same bytes twice.
    assert opened(built) == opened(trees.fixture("snapshot.json")) == built | {"sealed": secrets}
    assert pem.splitlines()[1] not in json.dumps(built) + base64.b64decode(sealed["data"]).decode("latin-1")


def test_traffic_and_statuses_do_not_change_the_digest():
    def digest(tree):
        return snapshot.digest(snapshot.describe(tree, [], {}, (), {}))

    busy = trees.listener("http", status="PENDING_UPDATE", totals={"bytes_in": 1})
    plain = digest(trees.balancer(trees.listener("http")))
    assert digest(trees.balancer(busy)) == plain != digest(trees.balancer())


def test_what_hosts_send_is_read_whatever_a_later_one_adds():
    sent = trees.fixture("from-host.json")
    assert vars(agent.parse(Heartbeat, sent["heartbeat"] | {"later": 1})) == sent["heartbeat"]
    assert vars(agent.parse(Report, sent["report"] | {"later": 1})) == sent["report"]
