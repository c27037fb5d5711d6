use openssl::error::ErrorStack;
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
        ("pss", "rsa-pss"),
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
        "pkcs8 -topk8 -scrypt -in shop.key",
        "pkcs8 -topk8 -v1 PBE-SHA1-3DES -in shop.key",
        "ec -aes128 -in shop.key",
        "ec -aes192 -in shop.key",
        "ec -aes256 -in shop.key",
        "ec -des3 -in shop.key",
        "ec -camellia128 -in shop.key",
        "ec -aria256 -in shop.key",
        "ec -aes-256-cfb -in shop.key",
        "ec -des -provider legacy -provider default -in shop.key",
        "ec -bf -provider legacy -provider default -in shop.key",
        "pkcs12 -export -in shop.pem",
        "pkcs12 -export -legacy -in shop.pem",
        "pkcs12 -export -legacy -descert -nomaciter -in shop.pem",
        "pkcs12 -export -nomac -certpbe aes-128-cbc -in shop.pem",
        "pkcs12 -export -keypbe NONE -certpbe NONE -in shop.pem",
    ] {
        let mut bytes = pki.openssl(&format!("{command} -passout pass:sesame"));
        if bytes.starts_with(b"-----") {
            bytes.extend(pki.read("shop.crt"));
        }
        assert_eq!(identity(&bytes, None), Err(NoPassphrase), "{command}");
        assert_eq!(identity(&bytes, Some(b"barley")), Err(WrongPassphrase), "{command}");
        for odd in [&b""[..], b"ses\0ame", b"\xff", &[b'x'; 5000]] {
            assert_eq!(identity(&bytes, Some(odd)), Err(WrongPassphrase), "{command}");
        }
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
    for curve in ["secp256k1", "prime192v1", "brainpoolP256r1"] {
        pki.create(curve, &format!("-newkey ec -pkeyopt ec_paramgen_curve:{curve} -subj /CN=odd"));
    }
    pki.create("explicit", "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:explicit -subj /CN=odd");
    pki.create("ed448", "-newkey ed448 -subj /CN=odd");
    pki.create("small-pss", "-newkey rsa-pss -pkeyopt rsa_keygen_bits:1024 -subj /CN=small");
    pki.openssl("genpkey -algorithm DH -pkeyopt group:ffdhe2048 -out dh.key");
    let odd_key = text(pki.openssl("ec -aes128 -in shop.key -passout pass:x")).replace("AES-128", "ROT-13");
    let (der, archive) = ("x509 -in ca.crt -outform der", "pkcs12 -export -in shop.pem -passout pass:x");
    let whole = pki.read("shop.pem");
    for (bytes, expected) in [
        (pki.read("shop.crt"), NoKey),
        (pki.read("shop.key"), NoCertificate),
        (pki.read("shop.pem ca.key"), SeveralKeys),
        (pki.read("small.pem"), SmallKey { bits: 1024 }),
        (pki.read("sha1.pem"), WeakSignature),
        (pki.read("shop.crt slow.key"), CostlyEncryption),
        (pki.read("secp256k1.pem"), UnusableCurve),
        (pki.read("prime192v1.pem"), UnusableCurve),
        (pki.read("brainpoolP256r1.pem"), UnusableCurve),
        (pki.read("explicit.pem"), UnusableCurve),
        (pki.read("ed448.pem"), UnknownKeyType),
        (pki.read("small-pss.pem"), SmallKey { bits: 1024 }),
        (pki.read("shop.pem small.crt"), Unrelated),
        (pki.read("shop.crt dh.key"), UnknownKeyType),
        ([pki.read("shop.crt"), odd_key.into()].concat(), UnknownEncryption),
        ([&whole, &pki.openssl(der)[..200]].concat(), DamagedDer),
        (pki.openssl(archive).repeat(2), Pkcs12("there is more than one".to_owned())),
        ([0x30, 0x80].repeat(MAX_BYTES / 2), DamagedDer),
        (pki.read("shop.crt").repeat(1001), TooManyCertificates { limit: 1000 }),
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
    let both = pki.openssl("crl2pkcs7 -in ca.crl -certfile ca.crt -outform der");
    assert_eq!((authorities(&both).unwrap(), revocations(&both).unwrap()), (ca.clone(), crl.clone()));
    assert_eq!(authorities(&pki.openssl("x509 -in ca.crt -addtrust clientAuth")).unwrap(), ca);
    for setting in ["-addreject clientAuth", "-addtrust emailProtection"] {
        assert_eq!(authorities(&pki.openssl(&format!("x509 -in ca.crt {setting}"))), Err(Distrusted));
    }
    pki.authority("middle", "ca");
    pki.publish_list("middle", 0, 60);
    let lists = ["ca", "middle"].map(|name| pki.openssl(&format!("crl -in {name}.crl -outform der"))).concat();
    assert_eq!(revocations(&lists).unwrap(), text(pki.read("ca.crl middle.crl")));
    assert_eq!(authorities(crl.as_bytes()), Err(NoCertificate));
    assert_eq!(revocations(ca.as_bytes()), Err(NoRevocationList));
}

#[test]
fn every_form_of_chain_and_key_gives_the_same_identity() {
    let pki = Pki::new();
    pki.authority("middle", "ca");
    pki.create("leaf", "-newkey rsa:2048 -CA middle.crt -CAkey middle.key -subj /CN=leaf");
    let der = |name: &str| pki.openssl(&format!("x509 -in {name}.crt -outform der"));
    let pkcs7 =
        |form: &str| pki.openssl(&format!("crl2pkcs7 -nocrl -certfile middle.crt -certfile ca.crt -outform {form}"));
    let trusted =
        |form: &str| pki.openssl(&format!("x509 -in middle.crt -addtrust serverAuth -setalias m -outform {form}"));
    let utf16 = format!("\u{feff}{}", text(pki.read("middle.crt ca.crt")));
    let streamed = "cms -sign -stream -nodetach -in ca.crt -signer middle.pem -certfile ca.crt -outform der";
    pki.replace("both.crt", &pki.read("middle.crt ca.crt"));
    let netscape = pki.openssl("nseq -toseq -in both.crt");
    let chains = [
        pem::take(&mut &netscape[..]).unwrap().der,
        netscape,
        [der("middle"), der("ca")].concat(),
        [pki.read("ca.crt"), der("middle"), b"\n".to_vec()].concat(),
        [trusted("pem"), der("ca")].concat(),
        [trusted("der"), der("ca")].concat(),
        pkcs7("pem"),
        pkcs7("der"),
        text(pkcs7("pem")).replace("PKCS7", "CERTIFICATE").into(),
        pki.openssl(streamed),
        pki.openssl("pkcs12 -export -nokeys -in middle.crt -certfile ca.crt -passout pass:"),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        pem::encode("ENCLOSED FILE", &pkcs7("der")).into(),
    ];
    let keys = [
        "pkcs8 -topk8 -nocrypt -outform der -in leaf.key",
        "pkcs8 -topk8 -passout pass:x -outform der -in leaf.key",
        "rsa -traditional -outform der -in leaf.key",
        "pkcs12 -export -nocerts -passout pass:x -inkey leaf.key",
    ];
    for (place, (chain, key)) in chains.into_iter().zip(keys.iter().cycle()).enumerate() {
        let (key, passphrase) = (Some(pki.openssl(key)), Some(b"x".to_vec()));
        let found = Parts { certificate: der("leaf"), key, intermediates: Some(chain), passphrase }.identity();
        assert_eq!(found.map(|it| it.chain_pem), Ok(text(pki.read("leaf.crt middle.crt ca.crt"))), "{place}");
    }
    for (form, options) in [("PVK", "-pvk-none"), ("MSBLOB", "")] {
        let key = pki.openssl(&format!("rsa -in leaf.key -outform {form} {options}"));
        assert_eq!(identity(&key, None), Err(MicrosoftKey(form)));
        pki.replace("microsoft", &key);
        assert!(
            identity(&[der("leaf"), pki.openssl(&format!("rsa -inform {form} -in microsoft"))].concat(), None).is_ok()
        );
    }
    let sec1 = [der("middle"), pki.openssl("ec -in middle.key -outform der")].concat();
    assert_eq!(identity(&sec1, None).unwrap().chain_pem, text(pki.read("middle.crt")));
}

#[test]
fn pkcs12_without_lengths_opens() {
    /// Also cuts each octet string in two, but leaves the certificate, whose signature covers its encoding.
    fn as_ber(value: asn1::Tlv) -> Vec<u8> {
        let halves = |data: &[u8]| data.chunks(data.len().div_ceil(2).max(1)).flat_map(|it| tagged(4, &[it])).collect();
        let (tag, content): (u8, Vec<u8>) = match (der::tag(value), asn1::parse_single(value.data())) {
            (4, Ok(inner)) if scan::label_of(inner).is_none() => (0x24, halves(&as_ber(inner))),
            (tag @ (4 | 0x80), _) => (tag | 0x20, halves(value.data())),
            (tag @ (0x30 | 0xa0), _) => (tag, der::children(value).flat_map(as_ber).collect()),
            _ => return value.full_data().to_vec(),
        };
        [&[tag, 0x80], &content[..], &[0, 0]].concat()
    }
    let pki = Pki::new();
    pki.issue("shop");
    let whole = pki.openssl("pkcs12 -export -nomac -certpbe aes-128-cbc -in shop.pem -passout pass:x");
    std::fs::write(pki.path("ber.p12"), as_ber(asn1::parse_single(&whole).unwrap())).unwrap();
    pki.openssl("pkcs12 -in ber.p12 -nomacver -noout -passin pass:x");
    assert_eq!(identity(&pki.read("ber.p12"), Some(b"x")).unwrap(), identity(&whole, Some(b"x")).unwrap());
}

#[test]
fn the_part_at_fault_is_blamed() {
    let pki = Pki::new();
    pki.authority("middle", "ca");
    pki.create("namesake", "-subj /CN=middle -addext basicConstraints=critical,CA:true");
    pki.openssl(&format!(
        "req -config openssl.cnf -x509 -key middle.key {FROM_CA} -subj /CN=middle -sha1 -out sha1.crt"
    ));
    pki.create("leaf", "-CA middle.crt -CAkey middle.key -subj /CN=leaf");
    for (files, expected) in [
        (["leaf.key", "leaf.key", "middle.crt"], (Part::Certificate, NoCertificate)),
        (["leaf.crt", "leaf.crt", "middle.crt"], (Part::Key, NoKey)),
        (["leaf.crt", "ca.key", "middle.crt"], (Part::Key, KeyMismatch)),
        (["leaf.crt", "middle.key", "middle.crt"], (Part::Key, KeyMismatch)),
        (["leaf.crt", "openssl.cnf", "middle.crt"], (Part::Key, UnknownFormat)),
        (["leaf.crt", "leaf.key", "openssl.cnf"], (Part::Intermediates, UnknownFormat)),
        (["leaf.crt", "leaf.key", "middle.key"], (Part::Intermediates, NoCertificate)),
        (["leaf.crt", "leaf.key", "ca.crt"], (Part::Intermediates, Unrelated)),
        (["leaf.crt", "leaf.key", "leaf.crt"], (Part::Intermediates, Unrelated)),
        (["leaf.crt", "leaf.key", "namesake.crt"], (Part::Intermediates, Unrelated)),
        (["leaf.crt", "leaf.key", "sha1.crt"], (Part::Intermediates, WeakSignature)),
    ] {
        let [certificate, key, intermediates] = files.map(|file| pki.read(file));
        let parts = Parts { certificate, key: Some(key), intermediates: Some(intermediates), passphrase: None };
        assert_eq!(parts.identity(), Err(expected), "{files:?}");
    }
}

#[test]
fn a_damaged_key_or_certificate_gives_an_error_or_a_chain_but_no_panic() {
    let pki = Pki::new();
    pki.issue("shop");
    let blocks = scan::blocks(&pki.read("shop.pem")).unwrap();
    let config = Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() };
    proptest!(config, |(which in 0..2_usize, place: prop::sample::Index, byte: u8)| {
        let mut parts: Vec<_> = blocks.iter().map(|block| block.der.clone()).collect();
        *place.get_mut(&mut parts[which]) = byte;
        let damaged: String = blocks.iter().zip(&parts).map(|(block, der)| pem::encode(&block.label, der)).collect();
        if let Ok(found) = identity(damaged.as_bytes(), None) {
            prop_assert_eq!(found.chain_pem, pem::encode("CERTIFICATE", &parts[0]));
        }
        prop_assert_eq!(ErrorStack::get().errors().len(), 0);
    });
}

#[test]
fn a_damaged_pkcs12_file_gives_no_panic() {
    let pki = Pki::new();
    pki.issue("shop");
    // Without a MAC, the damage reaches every part.
    let whole = pki.openssl("pkcs12 -export -nomac -iter 1 -certpbe aes-128-cbc -in shop.pem -passout pass:x");
    assert!(identity(&whole, Some(b"x")).is_ok());
    for place in 0..whole.len() {
        for change in [0x01, 0x80] {
            let mut damaged = whole.clone();
            damaged[place] ^= change;
            drop(identity(&damaged, Some(b"x")));
            assert_eq!(ErrorStack::get().errors().len(), 0);
        }
    }
}

#[test]
fn a_key_comes_out_as_it_was_written_and_the_latest_certificate_for_it_is_used() {
    let pki = Pki::new();
    pki.issue("shop");
    pki.openssl("ec -in shop.key -no_public -out bare.key");
    pki.openssl("ec -in bare.key -no_public -aes128 -passout pass:x -out sealed.key");
    for file in ["bare.key", "sealed.key"] {
        let found = identity(&pki.read(&format!("shop.crt {file}")), Some(b"x")).unwrap();
        assert_eq!(found.key_pem.0, text(pki.read("bare.key")), "{file}");
    }
    // Windows adds an attribute to the key, which OpenSSL would drop.
    let windows = pki.openssl("pkcs12 -export -keyex -in shop.pem -passout pass:");
    assert!(identity(&windows, None).unwrap().key_pem.0.len() > pki.read("shop.key").len());

    pki.openssl("req -config openssl.cnf -x509 -key shop.key -days 20000 -subj /CN=renewed -out renewed.crt");
    let found = identity(&pki.read("renewed.crt shop.pem"), None).unwrap();
    assert_eq!(found.chain_pem, text(pki.read("renewed.crt")));
    pki.redate("shop", "ca", 3600, 30_000 * 86_400);
    assert_eq!(identity(&pki.read("renewed.crt shop.pem"), None).unwrap(), found, "the latest is not valid yet");
    assert!((found.not_after - jiff::Timestamp::now().as_second() - 20_000 * 86_400).abs() < 3600);
}

#[test]
fn pkcs12_with_no_passphrase_at_all_opens_like_one_with_an_empty_passphrase() {
    use foreign_types::ForeignType;
    use std::ptr::{null, null_mut};
    let pki = Pki::new();
    pki.issue("shop");
    let plain = pki.openssl("pkcs12 -export -keypbe NONE -certpbe NONE -in shop.pem -passout pass:");
    let archive = openssl::pkcs12::Pkcs12::from_der(&plain).unwrap();
    // SAFETY: the archive is alive, and the passphrase, the salt and the digest may each be null.
    assert_eq!(unsafe { openssl_sys::PKCS12_set_mac(archive.as_ptr(), null(), 0, null_mut(), 0, 1, null()) }, 1);
    assert_eq!(identity(&archive.to_der().unwrap(), None).unwrap(), identity(&plain, None).unwrap());
}

fn tagged(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let mut der = asn1::write_single(&content.as_slice()).unwrap();
    der[0] = tag;
    der
}

fn sequence(parts: &[&[u8]]) -> Vec<u8> {
    tagged(0x30, parts)
}

fn oid(dotted: &str) -> Vec<u8> {
    asn1::write_single(&asn1::ObjectIdentifier::from_string(dotted).unwrap()).unwrap()
}

/// The shape of PKCS#12's safes and bags.
fn labelled(kind: &str, value: &[u8]) -> Vec<u8> {
    sequence(&[&oid(kind), &tagged(0xa0, &[value])])
}

const DATA: &str = "1.2.840.113549.1.7.1";
const PBKDF2: &str = "1.2.840.113549.1.5.12";
const SCRYPT: &str = "1.3.6.1.4.1.11591.4.11";

/// Parameters that `openssl` would take too long to use. The cipher is AES-128-CBC, with an IV of zeros.
fn pbes2(derivation: &str, salt: &[u8], numbers: &[u64]) -> Vec<u8> {
    let numbers: Vec<u8> = numbers.iter().flat_map(|number| asn1::write_single(number).unwrap()).collect();
    let derivation = sequence(&[&oid(derivation), &sequence(&[&tagged(4, &[salt]), &numbers])]);
    let cipher = sequence(&[&oid("2.16.840.1.101.3.4.1.2"), &tagged(4, &[&[0; 16]])]);
    sequence(&[&oid("1.2.840.113549.1.5.13"), &sequence(&[&derivation, &cipher])])
}

/// A safe that is quick to open with the passphrase `x`.
fn encrypted_safe(bags: &[&[u8]]) -> Vec<u8> {
    let mut key = [0; 16];
    openssl::pkcs5::pbkdf2_hmac(b"x", b"salt", 1, openssl::hash::MessageDigest::sha1(), &mut key).unwrap();
    let data = openssl::symm::encrypt(openssl::symm::Cipher::aes_128_cbc(), &key, Some(&[0; 16]), &sequence(bags));
    let content = sequence(&[&oid(DATA), &pbes2(PBKDF2, b"salt", &[1]), &tagged(0x80, &[&data.unwrap()])]);
    labelled("1.2.840.113549.1.7.6", &sequence(&[&[2, 1, 0], &content]))
}

fn archive(safes: &[u8], mac: &[u8]) -> Vec<u8> {
    sequence(&[&[2, 1, 3], &labelled(DATA, &tagged(4, &[&sequence(&[safes])])), mac])
}

#[test]
fn no_file_can_make_the_agent_derive_keys_for_long() {
    let pki = Pki::new();
    let read = |bytes: &[u8]| identity(bytes, Some(b"x"));
    let endless = 1 << 30;
    let triple_des = sequence(&[&tagged(4, &[b"salt"]), &asn1::write_single(&endless).unwrap()]);
    for algorithm in [
        pbes2(PBKDF2, b"salt", &[endless]),
        pbes2(SCRYPT, b"salt", &[1 << 20, 8, 1]),
        pbes2(SCRYPT, b"salt", &[1 << 14, 8, 1 << 14]),
        pbes2(SCRYPT, b"salt", &[1 << 32, 1 << 32, 1]),
        pbes2(SCRYPT, &[0; 100_000], &[2, 1, 1 << 17]),
        sequence(&[&oid("1.2.840.113549.1.12.1.3"), &triple_des]),
    ] {
        let key = sequence(&[&algorithm, &tagged(4, &[&[0; 16]])]);
        let as_pem = text(pki.read("ca.crt")) + &pem::encode("ENCRYPTED PRIVATE KEY", &key);
        assert_eq!(read(as_pem.as_bytes()), Err(CostlyEncryption));
        let hidden = encrypted_safe(&[&labelled("1.2.840.113549.1.12.10.1.2", &key)]);
        assert_eq!(read(&archive(&hidden, &[])), Err(CostlyEncryption));
    }

    assert_eq!(read(&archive(&encrypted_safe(&[]).repeat(8), &[])), Err(NoCertificate));
    assert_eq!(read(&archive(&encrypted_safe(&[]).repeat(9), &[])), Err(CostlyEncryption));

    let mac = |algorithm: &[u8], iterations: u64| {
        let digest = sequence(&[algorithm, &tagged(4, &[&[0; 20]])]);
        archive(&[], &sequence(&[&digest, &tagged(4, &[b"salt"]), &asn1::write_single(&iterations).unwrap()]))
    };
    let sha1 = sequence(&[&oid("1.3.14.3.2.26")]);
    assert_eq!(read(&mac(&sha1, 2)), Err(WrongPassphrase));
    assert_eq!(read(&mac(&sha1, endless)), Err(CostlyEncryption));
    assert_eq!(read(&mac(&pbes2(PBKDF2, b"salt", &[endless]), 1)), Err(UnknownEncryption));
}
