"""Encrypts a snapshot's secrets for one host, with HPKE (RFC 9180) in its base mode.

The suite is X25519, HKDF-SHA256 and ChaCha20-Poly1305. `cryptography` has HPKE from version 47, but OpenStack pins 43,
so this puts it together from that version's parts. The tests open the result with the library's own.
"""

import base64
import hmac
import json

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from . import Json

_KEM = b"KEM\x00\x20"
_SUITE = b"HPKE\x00\x20\x00\x01\x00\x03"
_BASE_MODE = b"\x00"


def seal(secrets: Json, host_key: str, id: str, version: int) -> Json:
    """The result opens only with the host's private key, and only as part of this version of this load balancer."""
    sender, shared = _encapsulate(base64.b64decode(host_key))
    key, nonce = _key_and_nonce(shared, f"haproxy_ns secrets {id} {version}".encode())
    data = ChaCha20Poly1305(key).encrypt(nonce, json.dumps(secrets).encode(), None)
    return {"sender": base64.b64encode(sender).decode(), "data": base64.b64encode(data).decode()}


def _encapsulate(recipient: bytes) -> tuple[bytes, bytes]:
    """Section 4.1: a public key that is used once, and the secret that it shares with the recipient."""
    ephemeral = X25519PrivateKey.generate()
    sender = ephemeral.public_key().public_bytes_raw()
    agreed = _extract(_KEM, b"", b"eae_prk", ephemeral.exchange(X25519PublicKey.from_public_bytes(recipient)))
    return sender, _expand(_KEM, agreed, b"shared_secret", sender + recipient, 32)


def _key_and_nonce(shared: bytes, info: bytes) -> tuple[bytes, bytes]:
    """Section 5.1, with no pre-shared key. The first message's nonce is the base nonce."""
    context = _BASE_MODE + _extract(_SUITE, b"", b"psk_id_hash", b"") + _extract(_SUITE, b"", b"info_hash", info)
    secret = _extract(_SUITE, shared, b"secret", b"")
    return _expand(_SUITE, secret, b"key", context, 32), _expand(_SUITE, secret, b"base_nonce", context, 12)


def _extract(suite: bytes, salt: bytes, label: bytes, material: bytes) -> bytes:
    return hmac.digest(salt, b"HPKE-v1" + suite + label + material, "sha256")


def _expand(suite: bytes, key: bytes, label: bytes, info: bytes, length: int) -> bytes:
    return HKDFExpand(SHA256(), length, length.to_bytes(2, "big") + b"HPKE-v1" + suite + label + info).derive(key)
