"""Certificates and keys as text, from Octavia's certificate manager."""

import base64
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from cryptography.hazmat.primitives import serialization
from oslo_config import cfg
from oslo_context import context
from stevedore import driver

from . import Json
from .tree import Node

LOG = logging.getLogger(__name__)

IDENTITY_FIELDS = ("default_tls_container_ref", "tls_container_ref")
TRUST_FIELDS = ("client_ca_tls_container_ref", "client_crl_container_ref", "ca_tls_container_ref", "crl_container_ref")


class Reference(NamedTuple):
    # "identities" are certificates with their keys; "trust" is CAs and revocation lists.
    section: str
    ref: str


def references(fields: Json) -> Iterator[Reference]:
    identities = [*map(fields.get, IDENTITY_FIELDS), *fields.get("sni_container_refs", [])]
    yield from (Reference("identities", ref) for ref in identities if ref)
    yield from (Reference("trust", ref) for ref in map(fields.get, TRUST_FIELDS) if ref)


def needed_by(description: Json) -> set[Reference]:
    return {reference for each in description["listeners"] + description["pools"] for reference in references(each)}


class Secrets:
    """One load balancer's, kept in memory so that a failover does not wait for the store or need it."""

    def __init__(self) -> None:
        self._known: dict[Reference, str] = {}
        # Those that have been asked for since they last could have changed.
        self._tried: set[Reference] = set()
        self.missing: set[Reference] = set()

    def outdate(self, fields: Json) -> None:
        self._tried -= set(references(fields))

    def try_again(self) -> None:
        self._tried -= self.missing

    def keep_only(self, used: set[Reference]) -> None:
        self._known = {reference: pem for reference, pem in self._known.items() if reference in used}
        self._tried &= used
        self.missing &= used

    def collect(self, wanted: set[Reference], tree: Node) -> Json:
        """What has never been fetched is left out; the host then keeps what it serves and refuses the object."""
        for reference in wanted - self._tried:
            try:
                self._known[reference] = _fetch(reference, tree.fields["project_id"])
            except Exception as error:
                # Only the type, because a parser's message can quote what it read.
                LOG.warning("Load balancer %s: cannot fetch %r: %s", tree.id, reference.ref, type(error).__name__)
            self._tried.add(reference)
        self.missing = self._tried - self._known.keys()
        sections: Json = {}
        for reference in wanted & self._known.keys():
            sections.setdefault(reference.section, {})[reference.ref] = self._known[reference]
        return sections


@functools.cache
def _manager() -> Any:
    name = cfg.CONF.certificates.cert_manager
    return driver.DriverManager(namespace="octavia.cert_manager", name=name, invoke_on_load=True).driver


def _fetch(reference: Reference, project_id: str) -> str:
    request = context.RequestContext(project_id=project_id, overwrite=False)
    if reference.section == "trust":
        parts = [_manager().get_secret(request, reference.ref)]
    else:
        found = _manager().get_cert(request, reference.ref, check_only=True)
        key = _unlocked(found.get_private_key(), found.get_private_key_passphrase())
        chain = found.get_intermediates() or []
        parts = [found.get_certificate(), *(chain if isinstance(chain, list) else [chain]), key]
    return "\n".join(map(_as_text, parts)) + "\n"


def _unlocked(key: str | bytes, passphrase: str | bytes | None) -> str | bytes:
    """Hosts get no passphrases. They read a key that has none in whatever form it is."""
    if not passphrase:
        return key
    data, password = (part.encode() if isinstance(part, str) else part for part in (key, passphrase))
    load = serialization.load_pem_private_key if b"-----BEGIN " in data else serialization.load_der_private_key
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return load(data, password).private_bytes(pem, pkcs8, serialization.NoEncryption())


def _as_text(secret: str | bytes) -> str:
    """What is not plain PEM, such as DER or UTF-16, goes whole into a block that the host opens."""
    if isinstance(secret, str):
        return secret
    if secret.isascii() and b"-----BEGIN " in secret:
        return secret.decode()
    return f"-----BEGIN ENCLOSED FILE-----\n{base64.encodebytes(secret).decode()}-----END ENCLOSED FILE-----"
