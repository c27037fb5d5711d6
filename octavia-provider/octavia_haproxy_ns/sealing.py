"""Encrypts a snapshot's secrets for one host: X25519 with a fresh key, HKDF-SHA256 and ChaCha20-Poly1305."""

import base64
import json

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from . import Json

PURPOSE = b"haproxy_ns sealed secrets 1"
# Each key encrypts one message.
NONCE = bytes(12)


def seal(secrets: Json, host_key: str, id: str, version: int, own_key: X25519PrivateKey | None = None) -> Json:
    """The result opens only with the host's private key, and only as part of this version of this load balancer."""
    own_key = own_key or X25519PrivateKey.generate()
    sender, recipient = own_key.public_key().public_bytes_raw(), base64.b64decode(host_key)
    shared = own_key.exchange(X25519PublicKey.from_public_bytes(recipient))
    key = HKDF(SHA256(), length=32, salt=sender + recipient, info=PURPOSE).derive(shared)
    data = ChaCha20Poly1305(key).encrypt(NONCE, json.dumps(secrets).encode(), f"{id} {version}".encode())
    return {"sender": base64.b64encode(sender).decode(), "data": base64.b64encode(data).decode()}
