"""The agent's own client of Keystone and Barbican, which only its Neutron mode uses."""

import base64
import contextlib
import signal
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openstack
import pytest
from cloud import CONTROLLER, PATIENCE, RUN, Cloud, Host, Json, Machine, log_of, run, wait_for
from lbaas_plugin import Plugin

pytestmark = pytest.mark.backend("ovn")

AGENT = "lbaas-agent-neutron"
SETTINGS = """
[DEFAULT]
host = c
transport_url = rabbit://lab:lab@{controller}:5672/
state_path = /run/c-neutron
interface_driver = openvswitch
ovs_use_veth = true

[certificates]
cert_manager_type = barbican

[service_auth]
auth_url = http://{controller}:5000/v3
admin_user = service
admin_password = lab
admin_tenant_name = service
"""


def issue(directory: Path, name: str, issuer: str | None = None, passphrase: str | None = None) -> None:
    command = f"openssl req -x509 -newkey rsa:2048 -days 2 -subj /CN={name} -addext subjectAltName=DNS:{name}"
    command += f" -out {directory}/{name}.crt -keyout {directory}/{name}.key"
    command += f" -passout pass:{passphrase}" if passphrase else " -nodes"
    command += f" -CA {directory}/{issuer}.crt -CAkey {directory}/{issuer}.key" if issuer else ""
    run(*command.split())


def as_text(kind: str, payload: bytes) -> Json:
    return {"secret_type": kind, "payload": payload.decode(), "payload_content_type": "text/plain"}


def as_binary(kind: str, payload: bytes) -> Json:
    encoding = {"payload_content_type": "application/octet-stream", "payload_content_encoding": "base64"}
    return {"secret_type": kind, "payload": base64.b64encode(payload).decode(), **encoding}


def store(barbican: Any, **secrets: Json) -> list[str]:
    """The references of a new container and then of its secrets."""
    refs = {name: barbican.create_secret(**secret).secret_ref for name, secret in secrets.items()}
    named = [{"name": name, "secret_ref": ref} for name, ref in refs.items()]
    return [barbican.create_container(type="certificate", secret_refs=named).container_ref, *refs.values()]


def model_of(cloud: Cloud, port: Json, listeners: dict[int, list[str]]) -> Json:
    def active(**fields: Any) -> Json:
        return {"id": str(uuid.uuid4()), "admin_state_up": True, "provisioning_status": "ACTIVE", **fields}

    pool = active(protocol="HTTP", lb_algorithm="ROUND_ROBIN", members=[active(weight=1, **cloud.member(8001))])
    secure = {"protocol": "TERMINATED_HTTPS", "default_pool_id": pool["id"]}
    fixed_ip = port["fixed_ips"][0] | {"subnet": cloud.back}
    return active(
        vip_address=fixed_ip["ip_address"],
        vip_port=port | {"fixed_ips": [fixed_ip], "network": cloud.admin.get(f"networks/{port['network_id']}")},
        pools=[pool],
        listeners=[
            active(protocol_port=number, default_tls_container_id=default, **secure)
            | {"sni_containers": [{"tls_container_id": ref} for ref in sni]}
            for number, (default, *sni) in listeners.items()
        ],
    )


@contextlib.contextmanager
def neutron_mode(host: Host, settings: Path) -> Iterator["subprocess.Popen[bytes]"]:
    settings.write_text(SETTINGS.format(controller=CONTROLLER))
    with (RUN / "log" / f"{AGENT}.log").open("a") as log:
        command = [*host.enter, "lbaas-agent", "--config-file", str(settings)]
        agent = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait(PATIENCE)


def test_containers_are_served_once_their_owner_shares_them(cloud: Cloud, tmp_path: Path) -> None:
    def read(name: str) -> bytes:
        return (tmp_path / name).read_bytes()

    def wait_for_https(name: str, number: int) -> None:
        options = ("--cacert", str(tmp_path / "root.crt"), "--resolve", f"{name}:{number}:{model['vip_address']}")
        Machine("member", cloud.c).wait_for_answer("8001", *options, f"https://{name}:{number}/")

    def share(references: list[str]) -> None:
        for reference in references:
            barbican.put(f"{reference}/acl", json={"read": {"users": [reader]}}, raise_exc=True)

    def refusal_of(listener: str) -> str:
        return "\n".join(line for line in log_of(AGENT).splitlines() if f"refused listener {listener}" in line)

    issue(tmp_path, "root")
    issue(tmp_path, "middle", "root")
    issue(tmp_path, "text.example", "middle", passphrase="sesame")
    issue(tmp_path, "binary.example", "root")
    barbican, reader = openstack.connect(cloud="demo").key_manager, openstack.connect(cloud="service").current_user_id
    text = store(
        barbican,
        certificate=as_text("opaque", read("text.example.crt")),
        private_key=as_text("opaque", read("text.example.key")),
        intermediates=as_text("opaque", read("middle.crt")),
        private_key_passphrase=as_text("passphrase", b"sesame"),
    )
    binary = store(
        barbican,
        certificate=as_binary("certificate", read("binary.example.crt")),
        private_key=as_binary("private", read("binary.example.key")),
    )
    absent = f"{text[0].rpartition('/')[0]}/{uuid.uuid4()}"
    share(text)

    bound = {"device_owner": "neutron:LOADBALANCERV2", "binding:host_id": "c", "port_security_enabled": False}
    port = cloud.admin.create("ports", "port", network_id=cloud.back["network_id"], **bound)
    model = model_of(cloud, port, {443: [text[0]], 444: [text[0], binary[0]], 445: [absent]})
    _, unshared, lost = (listener["id"] for listener in model["listeners"])
    with Plugin(model) as plugin, neutron_mode(cloud.c, tmp_path / "agent.ini") as agent:
        wait_for_https("text.example", 443)
        wait_for("two refusals", lambda: plugin.statuses.get(unshared) == plugin.statuses.get(lost) == "ERROR")
        assert "add that user to its ACL" in wait_for("a reason", lambda: refusal_of(unshared))
        assert "the store has no such certificate" in wait_for("a reason", lambda: refusal_of(lost))

        share(binary)
        agent.send_signal(signal.SIGHUP)
        wait_for_https("binary.example", 444)
        wait_for_https("text.example", 444)

        plugin.model = None
        agent.send_signal(signal.SIGHUP)
        wait_for("its removal", lambda: model["id"] not in cloud.c.balancers())
    cloud.admin.call("DELETE", f"ports/{port['id']}")
