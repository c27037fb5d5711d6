"""Fills a cloud with copies of one load balancer that the API and the provider have really made."""

import json
import re
import uuid
from collections import defaultdict
from dataclasses import replace
from typing import Any

from large_cloud_hosts import Copy, Hosts
from large_cloud_neutron import Json, Neutron

# Each project has its own two networks.
PER_PROJECT = 10
FRONT, BACK = "10.1.0.", "10.2.0."
_POOLS = "pool_id IN (SELECT id FROM pool WHERE load_balancer_id = %s)"
# Parents come first.
TABLES = {
    "load_balancer": "id = %s",
    "vip": "load_balancer_id = %s",
    "pool": "load_balancer_id = %s",
    "listener": "load_balancer_id = %s",
    "member": _POOLS,
    "health_monitor": _POOLS,
}
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def add_subnet(neutron: Neutron, prefix: str, project_id: str) -> Json:
    id = str(uuid.uuid4())
    network = neutron.create("networks", {"subnets": [id], "project_id": project_id})
    addresses = {"cidr": f"{prefix}0/24", "gateway_ip": f"{prefix}1"}
    return neutron.create("subnets", {"id": id, "network_id": network["id"], "project_id": project_id} | addresses)


def seed(cursor: Any, neutron: Neutron, hosts: Hosts, model: str, names: list[str], count: int) -> list[str]:
    """Spreads `count` copies of `model` over the hosts with these `names`, and gives their ids."""
    rows, columns = {}, {}
    for table, condition in TABLES.items():
        cursor.execute(f"SELECT * FROM {table} WHERE {condition}", [model])
        rows[table], columns[table] = cursor.fetchall(), [column[0] for column in cursor.description]
    ports, copy = neutron.find("ports", device_id=f"lb-{model}"), hosts.copy_of(model)
    subnets = [neutron.find("subnets", id=id)[0] for id in {it["fixed_ips"][0]["subnet_id"] for it in ports}]
    (project,) = {subnet["project_id"] for subnet in subnets}
    own_ids = [*copy.operating, *(port["id"] for port in ports)]
    addresses = [port["fixed_ips"][0]["ip_address"] for port in ports]
    (host,) = {port["binding:host_id"] for port in ports} - {""}
    text = json.dumps([rows, ports, [copy.listeners, copy.operating, copy.ports]], default=str)
    words = re.compile("|".join([UUID.pattern, project, host, *(f'{re.escape(it)}(?=")' for it in addresses)]))

    all_rows: dict[str, list[Any]] = defaultdict(list)
    copies: dict[str, dict[str, Copy]] = defaultdict(dict)
    ids, all_ports = [], []
    new: dict[str, str] = {}

    def renamed(word: re.Match[str]) -> str:
        return new.get(word[0], word[0])

    for number in range(count):
        if number % PER_PROJECT == 0:
            new[project] = uuid.uuid4().hex
            for old in subnets:
                made = add_subnet(neutron, old["gateway_ip"][:-1], new[project])
                new |= {old["id"]: made["id"], old["network_id"]: made["network_id"]}
        new |= {id: str(uuid.uuid4()) for id in own_ids} | {host: names[number % len(names)]}
        for place, address in enumerate(addresses):
            new[address] = f"{address.rpartition('.')[0]}.{2 + number % PER_PROJECT * len(addresses) + place}"
        its_rows, its_ports, (listeners, operating, plugged) = json.loads(words.sub(renamed, text))
        for table in TABLES:
            all_rows[table] += its_rows[table]
        all_ports += its_ports
        ids.append(new[model])
        copies[new[host]][new[model]] = replace(
            copy, listeners=listeners, operating=operating, ports=plugged, inherited={}, connections=0
        )

    for table, its_columns in columns.items():
        named, blanks = ", ".join(f"`{it}`" for it in its_columns), ", ".join(["%s"] * len(its_columns))
        cursor.executemany(f"INSERT INTO {table} ({named}) VALUES ({blanks})", all_rows[table])
        cursor.execute(f"ANALYZE TABLE {table}")
    neutron.load("ports", all_ports)
    for name in names:
        hosts.load(name, copies[name])
    return ids
