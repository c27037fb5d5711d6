"""Gives octavia-tempest-plugin namespaces on host c where it would boot servers with Nova and reach them by SSH."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import octavia_tempest_plugin
from cloud import EXTERNAL, LAB, RUN, Host, Machine, User, run, wait_for
from cryptography.hazmat.primitives import serialization
from tempest import config

SERVER = str(RUN / "tmp" / "test_server")
machines = {}


def install():
    config.CONF.validation  # noqa: B018 (it registers the options)
    settings = {"run_validation": True, "connect_method": "floating"}
    for name, value in settings.items():
        config._CONF.set_override(name, value, "validation")
    config._CONF.set_override("public_network_id", make_public_network(), "network")
    config._CONF.set_override("enable_security_groups", True, "load_balancer")
    config._CONF.set_override("port_security", True, "network-feature-enabled")
    source = Path(octavia_tempest_plugin.__file__).parent / "contrib" / "test_server" / "test_server.go"
    subprocess.run(["go", "build", "-o", SERVER, source], check=True, env=os.environ | {"CGO_ENABLED": "0"})

    from octavia_tempest_plugin.tests.test_base import LoadBalancerBaseTestWithCompute as Base

    set_up_clients, create_networks = Base.setup_clients.__func__, Base._create_networks.__func__

    def without_keypairs(cls):
        set_up_clients(cls)
        cls.lb_mem_keypairs_client = mock.Mock(create_keypair=lambda name: {"keypair": {"private_key": None}})
        cls.lb_mem_keypairs_client.show_keypair.side_effect = not_found()

    def with_a_way_to_ipv6_vips(cls):
        create_networks(cls)
        if "IPv6" in cls.__name__:
            route_ipv6(cls)

    Base.setup_clients, Base._create_networks = classmethod(without_keypairs), classmethod(with_a_way_to_ipv6_vips)
    Base._create_webserver, Base._install_start_webserver = classmethod(create_server), classmethod(start_server)
    Base._enable_ipv6_nic_webserver = classmethod(lambda *arguments: None)


def not_found():
    from tempest.lib import exceptions

    return exceptions.NotFound()


def make_public_network():
    """The tests run on the controller, which joins it."""
    admin = User("admin")
    network = admin.create("networks", "network", **EXTERNAL)["id"]
    for version, cidr, own in [(4, "192.0.2.0/24", "192.0.2.1/24"), (6, "2001:db8::/64", "2001:db8::1/64")]:
        fields = {"network_id": network, "ip_version": version, "cidr": cidr, "gateway_ip": own.partition("/")[0]}
        admin.create("subnets", "subnet", enable_dhcp=False, **fields)
        run("ip", "address", "add", own, "dev", "fabric")
    run("ethtool", "-K", "fabric", "tx", "off")
    return network


def route_ipv6(cls):
    router, subnet = cls.lb_member_router, cls.lb_member_vip_ipv6_subnet
    cls.lb_mem_routers_client.add_router_interface(router["id"], subnet_id=subnet["id"])
    cls.addClassResourceCleanup(cls.lb_mem_routers_client.remove_router_interface, router["id"], subnet_id=subnet["id"])
    outside = (it["ip_address"] for it in router["external_gateway_info"]["external_fixed_ips"])
    run("ip", "route", "replace", subnet["cidr"], "via", next(address for address in outside if ":" in address))


def create_server(cls, name, network):
    admin, host = User("admin"), Host("c")
    fields = {"project_id": network["project_id"], "device_owner": "compute:lab", "binding:host_id": host.name}
    port = admin.create(
        "ports", "port", network_id=network["id"], security_groups=[cls.lb_member_sec_group["id"]], **fields
    )
    cls.addClassResourceCleanup(admin.call, "DELETE", f"ports/{port['id']}")
    run(LAB, "plug", host.name, port["id"], port["id"])
    machine, details = Machine(port["id"], host), {"server": {"id": port["id"]}}
    for fixed in port["fixed_ips"]:
        subnet = admin.get(f"subnets/{fixed['subnet_id']}")
        machine.run("ip", "route", "add", "default", "via", subnet["gateway_ip"])
        details[f"ipv{subnet['ip_version']}_address"] = fixed["ip_address"]
    wait_for(f"the port of {name}", lambda: admin.get(f"ports/{port['id']}")["status"] == "ACTIVE")

    public = {"floating_network_id": config.CONF.network.public_network_id, "port_id": port["id"]}
    floating = cls.lb_mem_float_ip_client.create_floatingip(**public)["floatingip"]
    cls.addClassResourceCleanup(cls.lb_mem_float_ip_client.delete_floatingip, floating["id"])
    machines[floating["floating_ip_address"]] = machine
    return details | {"public_ipv4_address": floating["floating_ip_address"]}


def start_server(cls, address, ssh_key, start_id, revoke_cert=False):
    from octavia_tempest_plugin.common import cert_utils

    certificate, key = cert_utils.generate_server_cert_and_key(cls.member_ca_cert, cls.member_ca_key, address)
    if revoke_cert:
        cls.member_crl = cert_utils.generate_certificate_revocation_list(
            cls.member_ca_cert, cls.member_ca_key, certificate
        )
    pem = serialization.Encoding.PEM
    files = {
        "cert": certificate.public_bytes(pem),
        "key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        "client_ca": cls.member_client_ca_cert.public_bytes(pem),
    }
    secure = ["-https_port", "443", "-https_client_auth_port", "9443"]
    for option, content in files.items():
        (path := RUN / "tmp" / f"{address}.{option}").write_bytes(content)
        secure += [f"-{option}", str(path)]
    for port, id, more in [(80, start_id, secure), (81, start_id + 1, [])]:
        server = subprocess.Popen([*machines[address].enter, SERVER, "-port", str(port), "-id", str(id), *more])
        cls.addClassResourceCleanup(server.kill)
