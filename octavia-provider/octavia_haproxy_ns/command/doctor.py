"""`doctor`"""

import argparse
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import metadata

import sqlalchemy as sa
from octavia.common import keystone
from octavia.db import api
from oslo_config import cfg

from .. import PROVIDER, Json, database, groups, neutron, options, release
from ..leadership import Lock
from ..survey import L2_AGENTS
from .base import Table
from .line import Line

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"
Findings = Iterator[tuple[str, str]]

ROLES = {"admin": "bind ports to hosts", "service": "write a port's profile"}
EXTENSIONS = (
    "agent",
    "allowed-address-pairs",
    "binding",
    "port-security",
    "security-group",
    "standard-attr-description",
    "standard-attr-revisions",
    "standard-attr-tag",
    "standard-attr-timestamp",
)
# What must be free for the two shared groups to be made, and for a pair with a member network to be made and moved.
NEEDED = {"security_group": 2, "security_group_rule": 10, "port": 6}
LEADER_PATIENCE = 12.0


class Doctor(Table):
    """Check what the provider needs of Octavia, Keystone, Neutron, the lock and the broker"""

    COLUMNS = ("check", "result", "detail")
    _line: Line | None = None
    _fleet: Json | None = None

    def is_failure(self, row: Json) -> bool:
        return bool(row["result"] == FAILED)

    def rows(self, options: argparse.Namespace) -> Iterator[Json]:
        checks: dict[str, Callable[[], Findings]] = {
            "octavia": _version,
            "settings": _settings,
            "roles": _roles,
            "extensions": _extensions,
            "quotas": _quotas,
            "broker": self._broker,
            "leader": self._leader,
            "coordination": self._coordination,
            "hosts": self._hosts,
        }
        for name, check in checks.items():
            try:
                findings = list(check())
            except Exception as error:
                findings = [(FAILED, str(error).partition("\n")[0] or repr(error))]
            yield from ({"check": name, "result": result, "detail": detail} for result, detail in findings)

    def _broker(self) -> Findings:
        self._line = Line()
        yield OK, "it takes the login and a queue"

    def _leader(self) -> Findings:
        if not self._line:
            yield SKIPPED, "it is asked through the broker"
            return
        self._fleet = self._line.ask("hosts", LEADER_PATIENCE)
        yield OK, f"{self._line.leader} leads; controllers: {len(self._line.controllers)}"
        if len(versions := {*self._line.controllers.values(), metadata.version("octavia-haproxy-ns")}) > 1:
            yield WARNING, f"controllers differ in version: {', '.join(sorted(map(str, versions)))}"

    def _coordination(self) -> Findings:
        url = options.load().coordination_url
        lock, place = (
            Lock(url, database.url(), f"doctor-{uuid.uuid4().hex}"),
            url.partition(":")[0] if url else "the database",
        )
        if is_free := lock.acquire():
            lock.release()
        if is_free and self._fleet:
            yield (
                FAILED,
                f"the lock in {place} is free although a controller leads: not all of them use the same server",
            )
        else:
            yield OK, f"the lock in {place} is {'free' if is_free else 'held'}"
        if not url and _is_galera():
            yield WARNING, "Galera's nodes do not share locks: send all connections to one, or set coordination_url"

    def _hosts(self) -> Findings:
        if not self._fleet:
            yield SKIPPED, "only the leader knows them"
            return
        agents = neutron.connect().find("agent")
        yield from of_hosts(self._fleet, {agent["host"] for agent in agents if agent["agent_type"] in L2_AGENTS})


def _version() -> Findings:
    yield OK, release.check()


def _settings() -> Findings:
    drivers, agents = cfg.CONF.api_settings.enabled_provider_drivers, cfg.CONF.driver_agent.enabled_provider_agents
    lists = {"[api_settings] enabled_provider_drivers": drivers, "[driver_agent] enabled_provider_agents": agents}
    missing = [name for name, enabled in lists.items() if PROVIDER not in (enabled or ())]
    yield (FAILED, f"{PROVIDER} is not in {' or '.join(missing)}") if missing else (OK, f"{PROVIDER} is enabled")


def _roles() -> Findings:
    session = keystone.KeystoneSession("neutron").get_session()
    session.timeout = neutron.TIMEOUT
    access = session.auth.get_access(session)
    who = f"user {access.username} in project {access.project_name}"
    missing = [role for role in ROLES if role not in map(str.lower, access.role_names)]
    for role in missing:
        yield FAILED, f"{who} lacks the role {role}, which it needs to {ROLES[role]}"
    if not missing:
        yield OK, f"{who} has {' and '.join(ROLES)}"


def _extensions() -> Findings:
    present = {each["alias"] for each in neutron.connect().request("GET", "extensions")["extensions"]}
    missing = [name for name in EXTENSIONS if name not in present]
    yield (FAILED, f"Neutron lacks {', '.join(missing)}") if missing else (OK, "Neutron has all that are needed")


def _quotas() -> Findings:
    client = neutron.connect()
    quotas = client.request("GET", f"quotas/{client.project_id}/details")["quota"]
    deployment = database.deployment()
    names = [groups.shared_name(kind, deployment) for kind in groups.RULES]
    has_groups = len(client.find("security_group", name=names, project_id=client.project_id, fields=["id"])) >= 2
    for kind in ["port"] if has_groups else NEEDED:
        limit, used = quotas[kind]["limit"], quotas[kind]["used"]
        usage = f"{kind}s: {used} of {'any number' if limit < 0 else limit}"
        flag = {"port": "ports", "security_group": "secgroups", "security_group_rule": "secgroup-rules"}[kind]
        remedy = f"run `openstack quota set --{flag} -1 {client.project_id}`"
        if 0 <= limit < used + NEEDED[kind]:
            yield FAILED, f"{usage}; {remedy}"
        elif kind == "port" and limit >= 0:
            yield WARNING, f"{usage}, and a failover needs new ones before it frees the old; {remedy}"
        else:
            yield OK, usage


def _is_galera() -> bool:
    with api.get_engine().connect() as connection:
        return any(value == "ON" for _, value in connection.execute(sa.text("SHOW VARIABLES LIKE 'wsrep_on'")))


def of_hosts(fleet: Json, known_to_neutron: set[str]) -> Findings:
    hosts = fleet["hosts"]
    able = [host for host in hosts if host["state"] == "up" and not host["draining"]]
    yield (OK if able else FAILED), f"{len(able)} of {len(hosts)} take instances"
    if fleet["is_capped"]:
        yield FAILED, "more hosts have failed than max_evacuated_percent allows, so none is evacuated"
    zones = defaultdict(list)
    for host in hosts:
        name = host["name"]
        if name not in known_to_neutron:
            yield FAILED, f"Neutron has no L2 agent on {name}: set `host` there to the name in `network agent list`"
        elif host["state"] != "up" and (host["instances"] or not host["draining"]):
            yield (FAILED if host["instances"] else WARNING), f"{name} is {host['state']}: {host['reason']}"
        if host["capacity"] and host["load"] > host["capacity"]:
            yield WARNING, f"{name} has a load of {host['load']}, over its capacity of {host['capacity']}"
    for host in able:
        zones[host["zone"]].append(host)
    for zone, members in sorted(zones.items()):
        for host in members:
            others = [other for other in members if other is not host]
            room = sum(max(0, (it["capacity"] or float("inf")) - it["load"]) for it in others)
            if host["load"] > room:
                yield WARNING, f"if {host['name']} fails, there is no room for all its instances within zone {zone}"
                break
