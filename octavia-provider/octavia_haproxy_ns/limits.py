"""The fields that hosts serve, and the values that they cannot, so that the API call is refused with the reason.

Hosts check every snapshot again, and tests/fixtures/octavia/limits.json holds the two to the same rules. What depends
on a host, such as its haproxy's version or its libraries, ends in ERROR instead.
"""

import ipaddress
import re
import unicodedata

from . import Json
from .circles import Paths, canonical

# Octavia's columns under their names in the API; "name=column" where the two differ.
FIELDS = {
    "loadbalancers": "name admin_state_up=enabled project_id",
    "listeners": """name admin_state_up=enabled protocol protocol_port connection_limit default_pool_id insert_headers
        timeout_client_data timeout_member_connect timeout_member_data timeout_tcp_inspect
        default_tls_container_ref=tls_certificate_id client_authentication
        client_ca_tls_container_ref=client_ca_tls_certificate_id client_crl_container_ref=client_crl_container_id
        tls_ciphers tls_versions alpn_protocols hsts_max_age hsts_include_subdomains hsts_preload""",
    "l7policies": """name admin_state_up=enabled action redirect_pool_id redirect_url redirect_prefix
        redirect_http_code""",
    "l7rules": "admin_state_up=enabled type compare_type key value invert",
    "pools": """name admin_state_up=enabled protocol lb_algorithm tls_enabled tls_container_ref=tls_certificate_id
        ca_tls_container_ref=ca_tls_certificate_id crl_container_ref=crl_container_id
        tls_ciphers tls_versions alpn_protocols""",
    "members": """name admin_state_up=enabled address=ip_address protocol_port subnet_id weight backup
        monitor_address monitor_port""",
    "healthmonitors": """admin_state_up=enabled type delay timeout max_retries=rise_threshold
        max_retries_down=fall_threshold http_method http_version url_path domain_name expected_codes""",
}
PERSISTENCE = ("type", "cookie_name", "persistence_timeout", "persistence_granularity")

TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+\-.^_`|~]+")
CIPHERS = re.compile(r"[A-Za-z0-9\-_:+!@=.]+")
TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
# haproxy keeps times as milliseconds in 31 bits.
LONGEST_MILLISECONDS = 2**31 - 1
LONGEST_TEXT = 2048
NO_SCTP = "SCTP is not supported, because haproxy cannot proxy it and the hosts do not forward it"

FLAVOR = {
    "loadbalancer_topology": "SINGLE or ACTIVE_STANDBY (a pair on two hosts).",
    "threads": "The number of haproxy threads, from 1 to 64.",
    "max_connections": "The most connections that all listeners together accept.",
    "memory_mib": "The most memory that haproxy may use, in MiB; at least 16.",
    "size": "How much of a host's capacity each instance takes. By default, as much as it has threads.",
    "access_log": "Whether the host logs each request or connection; true or false.",
}
FLAVOR_RANGES = {
    "threads": (1, 64),
    "max_connections": (1, 2**31 - 1),
    "memory_mib": (16, 2**31 - 1),
    "size": (1, 1_000_000),
}
ZONE = {
    "compute_zone": "The availability_zone of the hosts to use.",
    "valid_vip_networks": "The ids of the networks on which a VIP is allowed.",
}


class Unsupported(Exception):
    """The message is for the user."""


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


def _known(metadata: Json, known: dict[str, str], what: str) -> None:
    for key in metadata:
        _require(key in known, f"{key!r} is not a {what} setting; use {', '.join(known)}")


def _token(value: str | None, name: str) -> None:
    reason = f"{name} must be an HTTP token: ASCII letters, digits and !#$%&'*+-.^_`|~"
    _require(not value or TOKEN.fullmatch(value), reason)


def _printable(fields: Json, *names: str) -> None:
    def steers(character: str) -> bool:
        is_mark = "\u2028" <= character <= "\u202e" or "\u2066" <= character <= "\u2069"
        return is_mark or unicodedata.category(character) == "Cc"

    for name in names:
        _require(not any(map(steers, fields.get(name) or "")), f"{name} may not hold a control character")
        _require(len((fields.get(name) or "").encode()) <= LONGEST_TEXT, f"{name} is longer than {LONGEST_TEXT} bytes")


def _tls(fields: Json) -> None:
    _require(
        "SSLv3" not in (fields.get("tls_versions") or []), "SSLv3 is not supported, because OpenSSL has dropped it"
    )
    places = [place for place, version in enumerate(TLS_VERSIONS) if version in (fields.get("tls_versions") or [])]
    _require(not places or len(places) == places[-1] - places[0] + 1, "tls_versions may not skip a version")
    ciphers = fields.get("tls_ciphers")
    _require(not ciphers or CIPHERS.fullmatch(ciphers), "tls_ciphers must be OpenSSL's names, separated by ':'")


def flavor(metadata: Json) -> None:
    _known(metadata, FLAVOR, "flavor")
    topology = metadata.get("loadbalancer_topology", "SINGLE")
    _require(topology in ("SINGLE", "ACTIVE_STANDBY"), "loadbalancer_topology must be SINGLE or ACTIVE_STANDBY")
    for key, (least, most) in FLAVOR_RANGES.items():
        value = metadata.get(key, least)
        _require(type(value) is int and least <= value <= most, f"{key} must be a number from {least} to {most}")
    _require(isinstance(metadata.get("access_log", False), bool), "access_log must be true or false")


def size_of(flavor: Json) -> int:
    return int(flavor.get("size") or flavor.get("threads") or 1)


def zone(metadata: Json) -> None:
    _known(metadata, ZONE, "zone")
    _require(isinstance(metadata.get("compute_zone", ""), str), "compute_zone must be a string")
    networks = metadata.get("valid_vip_networks", [])
    is_list = isinstance(networks, list) and all(isinstance(network, str) for network in networks)
    _require(is_list, "valid_vip_networks must be a list of network ids")


def load_balancer(fields: Json) -> None:
    vips = [fields["vip_address"], *(vip["ip_address"] for vip in fields.get("additional_vips") or [])]
    paths = Paths(vips)
    for each in fields.get("listeners") or []:
        listener(each)
        id = each.get("listener_id") or each["id"]
        paths.set_listener(id, each)
        for child in each.get("l7policies") or []:
            paths.set_policy(child.get("l7policy_id") or child["id"], id, child)
    for each in fields.get("pools") or []:
        pool(each)
        for child in each.get("members") or []:
            member(child, each["protocol"], vips)
        if each.get("healthmonitor"):
            monitor(each["healthmonitor"])
        paths.add_members(each.get("pool_id") or each["id"], each.get("members") or [])
    circles(paths.circles())


def circles(found: set[tuple[str, int]]) -> None:
    for pool_id, port in sorted(found):
        reason = f"the member at port {port} of the VIP is a listener that leads back to its own pool {pool_id}"
        raise Unsupported(f"{reason}, so traffic would loop")


def listener(fields: Json) -> None:
    _require(fields["protocol"] != "SCTP", NO_SCTP)
    _tls(fields)
    for name in ("timeout_client_data", "timeout_member_connect", "timeout_member_data", "timeout_tcp_inspect"):
        _require((fields.get(name) or 0) <= LONGEST_MILLISECONDS, f"{name} must be at most {LONGEST_MILLISECONDS}")
    for each in fields.get("l7policies") or []:
        policy(each, fields["protocol"])


def protections(fields: Json) -> None:
    """Octavia checks these itself when it creates a listener, but lets an update break them."""
    has_certificate = fields.get("default_tls_container_ref") or fields.get("sni_container_refs")
    authenticates = (fields.get("client_authentication") or "NONE") != "NONE"
    if fields["protocol"] == "TERMINATED_HTTPS":
        _require(has_certificate, "a TERMINATED_HTTPS listener needs a certificate")
    elif fields["protocol"] == "PROMETHEUS":
        reason = "client_authentication has no effect without default_tls_container_ref"
        _require(has_certificate or not authenticates, reason)
    else:
        reason = "a certificate or client_authentication has no effect without protocol TERMINATED_HTTPS"
        _require(not has_certificate and not authenticates, reason)
    _require(fields.get("client_ca_tls_container_ref") or not authenticates, "client_ca_tls_container_ref is missing")


def policy(fields: Json, listener_protocol: str) -> None:
    is_http = listener_protocol in ("HTTP", "TERMINATED_HTTPS")
    _require(is_http, f"a {listener_protocol} listener cannot have L7 policies, because it does not read requests")
    _printable(fields, "redirect_url", "redirect_prefix")
    for each in fields.get("rules") or []:
        rule(each)


def rule(fields: Json) -> None:
    _printable(fields, "value")
    if fields["type"] in ("HEADER", "COOKIE", "SSL_DN_FIELD"):
        _token(fields.get("key"), "key")
    if fields["type"] == "SSL_VERIFY_RESULT":
        number = re.fullmatch("[0-9]{1,9}", fields["value"])
        _require(number, "value must be OpenSSL's result as a number; 0 is success")
    if fields["type"] == "HOST_NAME" or (fields["type"] == "HEADER" and str(fields.get("key")).lower() == "host"):
        labels = fields["value"].split(".")
        partial = {"REGEX": fields["value"], "STARTS_WITH": labels[-1], "CONTAINS": labels[0] + labels[-1]}
        reason = "value cannot match, as clients send such a name in its xn-- form; write that"
        _require(partial.get(fields["compare_type"], "").isascii(), reason)


def pool(fields: Json) -> None:
    _require(fields["protocol"] != "SCTP", NO_SCTP)
    _tls(fields)
    persistence = fields.get("session_persistence") or {}
    _token(persistence.get("cookie_name"), "cookie_name")
    if fields["protocol"] != "UDP":
        return
    reason = "LEAST_CONNECTIONS cannot balance UDP, because nftables cannot compare members' flows; use ROUND_ROBIN"
    _require(fields["lb_algorithm"] != "LEAST_CONNECTIONS", reason)
    _require(not fields.get("tls_enabled"), "a UDP pool cannot use TLS")
    _require(persistence.get("persistence_timeout") != 0, "persistence_timeout must be at least 1")
    if granularity := persistence.get("persistence_granularity"):
        mask = ipaddress.ip_address(granularity)
        is_netmask = "01" not in f"{int(mask):0{mask.max_prefixlen}b}"
        _require(is_netmask, "persistence_granularity must be a netmask such as 255.255.255.0")


def member(fields: Json, pool_protocol: str, vips: list[str]) -> None:
    for name in ("address", "monitor_address"):
        if fields.get(name):
            address = canonical(fields[name])
            is_many = address.is_unspecified or address.is_multicast or str(address) == "255.255.255.255"
            _require(not is_many, f"{name} must be the address of one host")
    if pool_protocol == "UDP":
        families = {ipaddress.ip_address(vip).version for vip in vips}
        reason = "UDP cannot be forwarded between IPv4 and IPv6, and no VIP is of this member's family"
        _require(ipaddress.ip_address(fields["address"]).version in families, reason)
        _require(not ipaddress.ip_address(fields["address"]).is_loopback, "the kernel does not forward UDP to loopback")
        reason = "address is this load balancer's own, and the kernel forwards a datagram only once"
        _require(canonical(fields["address"]) not in map(canonical, vips), reason)


def monitor(fields: Json) -> None:
    _require(fields["type"] != "SCTP", NO_SCTP)
    _printable(fields, "url_path")
    for codes in (fields.get("expected_codes") or "200").split(","):
        match = re.fullmatch(r"\s*([1-9][0-9]{2})\s*(?:-\s*([0-9]{3})\s*)?", codes)
        is_valid = match and match[1] <= (match[2] or match[1])
        _require(is_valid, "expected_codes must be a list of HTTP statuses such as 200,202 or 200-204")
    longest = LONGEST_MILLISECONDS // 1000
    for name in ("delay", "timeout"):
        _require(1 <= fields[name] <= longest, f"{name} must be from 1 to {longest} seconds")
