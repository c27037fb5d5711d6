use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::BadCertificate::*;
use super::pki::Pki;
use super::*;

const FROM_CA: &str = "-CA ca.crt -CAkey ca.key";

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_chain_in_any_order_comes_out_leaf_first_without_strangers() {
    let pki = Pki::new();
    pki.create("middle", &format!("{FROM_CA} -subj /CN=middle -addext basicConstraints=critical,CA:true"));
    pki.create("leaf", "-CA middle.crt -CAkey middle.key -subj /CN=leaf.example");
    pki.create("stranger", "-subj /CN=stranger");
    pki.openssl("pkcs12 -export -in leaf.pem -certfile middle.crt -passout pass: -out short.p12");

    for files in [
        "leaf.crt middle.crt ca.crt leaf.key",
        "leaf.key ca.crt middle.crt leaf.crt",
        "middle.crt stranger.crt leaf.pem ca.crt middle.crt leaf.pem",
    ] {
        let found = identity(&pki.read(files), None).unwrap();
        assert_eq!(found.chain_pem, text(pki.read("leaf.crt middle.crt ca.crt")), "{files}");
        assert_eq!(found.key_pem.0, text(pki.read("leaf.key")));
        assert_eq!(found.subject.as_str(), "leaf.example");
    }
    assert_eq!(identity(&pki.read("short.p12"), None), identity(&pki.read("leaf.pem middle.crt"), None));

    let clean = text(pki.read("leaf.pem"));
    let as_saved = format!("\u{feff}Bag Attributes\n  name: x\n{clean}").replace('\n', "\r\n").replace("-\r\n-", "--");
    assert_eq!(identity(as_saved.as_bytes(), None).unwrap(), identity(clean.as_bytes(), None).unwrap());
}

#[test]
fn each_kind_of_key_is_matched_to_its_certificate() {
    let pki = Pki::new();
    for (name, key) in [
        ("rsa", "rsa:2048"),
        ("p384", "ec -pkeyopt ec_paramgen_curve:P-384"),
        ("p521", "ec -pkeyopt ec_paramgen_curve:P-521"),
        ("ed", "ed25519"),
    ] {
        pki.create(name, &format!("-newkey {key} {FROM_CA} -subj /O=Shop -addext subjectAltName=DNS:{name}.example"));
        let found = identity(&pki.read(&format!("ca.crt {name}.pem")), None).unwrap();
        assert_eq!(found.subject.as_str(), format!("{name}.example"), "without a common name");
        assert_eq!(identity(&pki.read(&format!("ca.crt {name}.key")), None), Err(KeyMismatch), "{name}");
    }
    pki.openssl("ec -in p384.key -no_public -out bare.key");
    pki.openssl("rsa -in rsa.key -traditional -out pkcs1.key");
    assert!(identity(&pki.read("p384.crt bare.key"), None).is_ok());
    assert!(identity(&pki.read("rsa.crt pkcs1.key"), None).is_ok());
    assert_eq!(identity(&pki.read("ca.crt bare.key"), None), Err(KeyMismatch));
}

#[test]
fn an_encrypted_key_needs_its_passphrase() {
    let pki = Pki::new();
    pki.issue("shop");
    let public_key = |file: &str| pki.openssl(&format!("pkey -pubout -in {file}"));
    for command in [
        "pkcs8 -topk8 -v2 aes-256-cbc -in shop.key",
        "pkcs8 -topk8 -v2 des3 -v2prf hmacWithSHA1 -in shop.key",
        "ec -aes128 -in shop.key",
        "ec -aes192 -in shop.key",
        "ec -aes256 -in shop.key",
        "ec -des3 -in shop.key",
        "pkcs12 -export -in shop.pem",
        "pkcs12 -export -legacy -in shop.pem",
    ] {
        let mut bytes = pki.openssl(&format!("{command} -passout pass:sesame"));
        if pem::is_pem(&bytes) {
            bytes.extend(pki.read("shop.crt"));
        }
        assert_eq!(identity(&bytes, None), Err(NoPassphrase), "{command}");
        assert_eq!(identity(&bytes, Some(b"barley")), Err(WrongPassphrase), "{command}");
        let found = identity(&bytes, Some(b"sesame\n")).unwrap_or_else(|error| panic!("{command}: {error}"));
        std::fs::write(pki.path("found.key"), found.key_pem.0).unwrap();
        assert_eq!(public_key("found.key"), public_key("shop.key"), "{command}");
    }
}

#[test]
fn what_haproxy_could_not_load_is_refused_with_its_cause() {
    let pki = Pki::new();
    pki.issue("shop");
    pki.create("small", "-newkey rsa:1024 -subj /CN=small");
    pki.create("sha1", &format!("{FROM_CA} -sha1 -subj /CN=sha1"));
    pki.openssl("pkcs8 -topk8 -iter 1000001 -in shop.key -passout pass:x -out slow.key");
    let whole = pki.read("shop.pem");
    for (bytes, expected) in [
        (pki.read("shop.crt"), NoKey),
        (pki.read("shop.key"), NoCertificate),
        (pki.read("shop.pem ca.key"), SeveralKeys),
        (pki.read("small.pem"), SmallKey { bits: 1024, least: 2048 }),
        (pki.read("sha1.pem"), WeakSignature),
        (pki.read("shop.crt slow.key"), CostlyEncryption),
        (whole[..whole.len() - 40].to_vec(), DamagedPem),
        (Vec::new(), UnknownFormat),
        (b"<html>".to_vec(), UnknownFormat),
        (vec![b'-'; MAX_BYTES + 1], TooLarge { limit: MAX_BYTES }),
    ] {
        assert_eq!(identity(&bytes, Some(b"x")), Err(expected));
    }
}

#[test]
fn authorities_and_revocations_are_read_from_pem_or_der_and_carry_no_key() {
    let pki = Pki::new();
    pki.issue("shop");
    pki.revoke("shop");
    let (ca, crl) = (text(pki.read("ca.crt")), text(pki.read("ca.crl")));
    assert_eq!(authorities(&pki.read("ca.pem ca.crl")).unwrap(), ca);
    assert_eq!(authorities(&pki.openssl("x509 -in ca.crt -outform der")).unwrap(), ca);
    assert_eq!(revocations(&pki.read("ca.pem ca.crl")).unwrap(), crl);
    assert_eq!(revocations(&pki.openssl("crl -in ca.crl -outform der")).unwrap(), crl);
    assert_eq!(authorities(crl.as_bytes()), Err(NoCertificate));
    assert_eq!(revocations(ca.as_bytes()), Err(NoRevocationList));
}

#[test]
fn a_damaged_key_or_certificate_gives_an_error_or_a_chain_but_no_panic() {
    let pki = Pki::new();
    pki.issue("shop");
    let blocks = pem::decode(&pki.read("shop.pem")).unwrap();
    let config = Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() };
    proptest!(config, |(which in 0..2_usize, place: prop::sample::Index, byte: u8)| {
        let mut parts: Vec<_> = blocks.iter().map(|block| block.der.clone()).collect();
        *place.get_mut(&mut parts[which]) = byte;
        let damaged: String = blocks.iter().zip(&parts).map(|(block, der)| pem::encode(&block.label, der)).collect();
        if let Ok(found) = identity(damaged.as_bytes(), None) {
            prop_assert_eq!(found.chain_pem, pem::encode("CERTIFICATE", &parts[0]));
        }
    });
}
