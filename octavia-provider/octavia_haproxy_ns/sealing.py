"""Encrypts a snapshot's secrets for one host, with HPKE (RFC 9180) in its base mode."""

import base64
import json

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from . import Json

SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
# The library puts the encapsulated key in front of the ciphertext.
SENDER_BYTES = 32


def seal(secrets: Json, host_key: str, id: str, version: int) -> Json:
    """The result opens only with the host's private key, and only as part of this version of this load balancer."""
    recipient = X25519PublicKey.from_public_bytes(base64.b64decode(host_key))
    sealed = SUITE.encrypt(json.dumps(secrets).encode(), recipient, info=f"haproxy_ns secrets {id} {version}".encode())
    sender, data = sealed[:SENDER_BYTES], sealed[SENDER_BYTES:]
    return {"sender": base64.b64encode(sender).decode(), "data": base64.b64encode(data).decode()}
