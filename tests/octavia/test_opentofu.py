"""examples/opentofu, as a tenant runs it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest
from cloud import CLIENT_ADDRESS, HERE, Cloud, Json, https, run, wait_for
from test_features import ask_udp, assert_nothing_is_left

pytestmark = pytest.mark.lengthy


class Stack:
    def __init__(self, directory: Path) -> None:
        home = Path(os.environ["OCTAVIA_LAB_HOME"]) / "tofu"
        assert (home / "packages").exists(), "run `octavia-lab install-tofu`"
        self._directory = shutil.copytree(HERE.parents[1] / "examples" / "opentofu", directory)
        settings = ("OS_CLOUD=demo", "OS_USE_OCTAVIA=true", f"TF_CLI_CONFIG_FILE={home}/tofurc")
        self._command = ("env", *settings, str(home / "bin" / "tofu"), f"-chdir={directory}")
        self._variables: Json = {}
        self.tofu("fmt", "-check", "-diff")
        self.tofu("init")

    def tofu(self, verb: str, *options: str) -> str:
        return run(*self._command, verb, "-no-color", *options)

    def apply(self, **variables: Any) -> None:
        self._variables |= variables
        (self._directory / "terraform.tfvars.json").write_text(json.dumps(self._variables))
        self.tofu("apply", "-auto-approve", "-input=false", "-concise")

    def output(self, name: str) -> str:
        return self.tofu("output", "-raw", name)

    def assert_empty_plan(self, *options: str) -> None:
        assert "No changes." in self.tofu("plan", "-detailed-exitcode", "-input=false", *options)


def test_a_stack_is_applied_changed_moved_and_destroyed_with_an_empty_plan_after_each(
    cloud: Cloud, tmp_path: Path
) -> None:
    def members(web: int, api: int) -> Json:
        ports = {"web": web, "api": api, "dns": 8003}
        return {pool: [{"address": cloud.member_address, "port": port}] for pool, port in ports.items()}

    def check_traffic(name: str, answers: dict[str, str]) -> None:
        address = lb["floating_ip"]
        for path, answer in answers.items():
            cloud.client.wait_for_answer(answer, f"http://{address}{path}")
            cloud.client.wait_for_answer(answer, *https(address, name)[:-1], f"https://{name}{path}")
        wait_for("an answer over UDP", lambda: ask_udp(cloud.client, address) == "8003")
        cloud.wait_for_status(lb, "ONLINE")

    external = f"networks/{cloud.front['network_id']}"
    cloud.admin.call("PUT", external, {"network": {"name": "public"}})
    stack = Stack(tmp_path / "stack")
    stack.apply(
        vip_subnet_id=cloud.inner["id"],
        external_network="public",
        member_subnet_id=cloud.back["id"],
        members=members(web=8001, api=8002),
        certificate_ref=cloud.store_certificate("first.example"),
    )
    lb = cloud.show({"id": stack.output("id")}) | {"floating_ip": stack.output("address")}
    assert lb["provider"] == "haproxy_ns"
    check_traffic("first.example", {"/": "8001", "/api": "8002"})
    cloud.guest.wait_for_answer("8001", f"http://{lb['vip_address']}/")
    stack.assert_empty_plan()

    stack.apply(
        name="renamed",
        members=members(web=8002, api=8001),
        certificate_ref=cloud.store_certificate("second.example"),
        algorithm="LEAST_CONNECTIONS",
        api_prefix="/v2",
        allowed_cidrs=[f"{CLIENT_ADDRESS}/32"],
    )
    changed = {"/": "8002", "/api": "8002", "/v2": "8001"}
    assert (stack.output("id"), stack.output("address")) == (lb["id"], lb["floating_ip"])
    check_traffic("second.example", changed)
    assert cloud.guest.curl(f"http://{lb['vip_address']}/", timeout=30) is None
    stack.assert_empty_plan()

    # What the operator does is no drift for the tenant.
    ports = cloud.ports(lb)
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    ports += cloud.ports(lb)
    check_traffic("second.example", changed)
    stack.assert_empty_plan()

    stack.tofu("destroy", "-auto-approve", "-input=false", "-concise")
    stack.assert_empty_plan("-destroy")
    assert_nothing_is_left(cloud, lb, ports)
    assert cloud.demo.get(f"floatingips?floating_ip_address={lb['floating_ip']}") == []
