import base64
import ssl
from types import SimpleNamespace

import pytest
import trees
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from octavia_haproxy_ns import certificates
from octavia_haproxy_ns.certificates import Reference

SITE = (trees.FIXTURES / "site.pem").read_text()
PEM = SITE[SITE.index("-----BEGIN CERTIFICATE") :]
DER = ssl.PEM_cert_to_DER_cert(PEM)


def fetch(monkeypatch, section, **manager):
    monkeypatch.setattr(certificates, "_manager", lambda: SimpleNamespace(**manager))
    return certificates._fetch(Reference(section, "ref"), "project")


def enclosed(text):
    return base64.b64decode(text.split("-----BEGIN ENCLOSED FILE-----")[1].split("-----END ENCLOSED FILE-----")[0])


@pytest.mark.parametrize("secret", [PEM, PEM.encode()])
def test_text_is_sent_as_it_is(monkeypatch, secret):
    assert fetch(monkeypatch, "trust", get_secret=lambda *_: secret) == PEM + "\n"


@pytest.mark.parametrize("secret", [DER, PEM.encode("utf-16")])
def test_any_other_secret_reaches_the_host_byte_for_byte(monkeypatch, secret):
    assert enclosed(fetch(monkeypatch, "trust", get_secret=lambda *_: secret)) == secret


@pytest.mark.parametrize("encoding", [serialization.Encoding.PEM, serialization.Encoding.DER])
def test_an_encrypted_key_is_opened_whatever_its_form(monkeypatch, encoding):
    key, pkcs8 = Ed25519PrivateKey.generate(), serialization.PrivateFormat.PKCS8
    found = SimpleNamespace(
        get_certificate=lambda: PEM,
        get_intermediates=lambda: DER,
        get_private_key=lambda: key.private_bytes(encoding, pkcs8, serialization.BestAvailableEncryption(b"sesame")),
        get_private_key_passphrase=lambda: "sesame",
    )
    text = fetch(monkeypatch, "identities", get_cert=lambda *_, **__: found)
    assert enclosed(text) == DER
    assert key.private_bytes(serialization.Encoding.PEM, pkcs8, serialization.NoEncryption()).decode() in text
