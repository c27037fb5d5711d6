//! A private key in the clear, and whether a certificate belongs to it.

use pkcs8::PrivateKeyInfoRef;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair};
use x509_parser::asn1_rs::{Any, Class, FromDer, Tag};
use x509_parser::x509::SubjectPublicKeyInfo;

use super::pem::{self, Block};
use super::{BadCertificate, decrypt};

const PKCS8: &str = "PRIVATE KEY";
const ENCRYPTED_PKCS8: &str = "ENCRYPTED PRIVATE KEY";
const PKCS1: &str = "RSA PRIVATE KEY";
const SEC1: &str = "EC PRIVATE KEY";

/// OpenSSL, at the security level that distributions set, loads nothing smaller.
const MIN_RSA_BITS: usize = 2048;

pub struct Key {
    label: &'static str,
    der: Vec<u8>,
    numbers: Numbers,
}

enum Numbers {
    Rsa { modulus: Vec<u8>, exponent: Vec<u8> },
    Elliptic { secret: Vec<u8>, point: Option<Vec<u8>> },
    Ed25519 { seed: Vec<u8> },
}

impl Key {
    pub fn from_block(block: &Block, passphrase: Option<&[u8]>) -> Result<Key, BadCertificate> {
        if block.label != ENCRYPTED_PKCS8 && block.encryption.is_none() {
            return Key::new(&block.label, block.der.clone());
        }
        let passphrase = passphrase.ok_or(BadCertificate::NoPassphrase)?;
        match &block.encryption {
            None => Key::from_pkcs8(decrypt::pkcs8(&block.der, passphrase)?),
            // One wrong passphrase in 256 leaves valid padding.
            Some(header) => match Key::new(&block.label, decrypt::traditional(header, &block.der, passphrase)?) {
                Err(BadCertificate::DamagedKey) => Err(BadCertificate::WrongPassphrase),
                other => other,
            },
        }
    }

    pub fn from_pkcs8(der: Vec<u8>) -> Result<Key, BadCertificate> {
        Key::new(PKCS8, der)
    }

    fn new(label: &str, der: Vec<u8>) -> Result<Key, BadCertificate> {
        let (label, numbers) = match label {
            PKCS1 => (PKCS1, rsa(&der)),
            SEC1 => (SEC1, elliptic(&der)),
            PKCS8 => {
                let info = PrivateKeyInfoRef::try_from(der.as_slice()).map_err(|_| BadCertificate::DamagedKey)?;
                let inner = info.private_key.as_bytes();
                let numbers = match info.algorithm.oid.to_string().as_str() {
                    "1.2.840.113549.1.1.1" => rsa(inner),
                    "1.2.840.10045.2.1" => elliptic(inner),
                    "1.3.101.112" => ed25519(inner),
                    _ => return Err(BadCertificate::UnknownKeyType),
                };
                (PKCS8, numbers)
            }
            _ => return Err(BadCertificate::UnknownKeyType),
        };
        let numbers = numbers.ok_or(BadCertificate::DamagedKey)?;
        if let Numbers::Rsa { modulus, .. } = &numbers {
            let bits = modulus.len() * 8 - leading_zero_bits(modulus);
            if bits < MIN_RSA_BITS {
                return Err(BadCertificate::SmallKey { bits, least: MIN_RSA_BITS });
            }
        }
        Ok(Key { label, der, numbers })
    }

    pub fn matches(&self, public: &SubjectPublicKeyInfo) -> bool {
        let public = public.subject_public_key.data.as_ref();
        match &self.numbers {
            Numbers::Rsa { modulus, exponent } => fields(public)
                .is_some_and(|fields| matches!(&fields[..], [n, e] if n.data == modulus && e.data == exponent)),
            Numbers::Elliptic { point: Some(point), .. } => point == public,
            Numbers::Elliptic { secret, point: None } => {
                [&ECDSA_P256_SHA256_ASN1_SIGNING, &ECDSA_P384_SHA384_ASN1_SIGNING].into_iter().any(|curve| {
                    EcdsaKeyPair::from_private_key_and_public_key(curve, secret, public, &SystemRandom::new()).is_ok()
                })
            }
            Numbers::Ed25519 { seed } => Ed25519KeyPair::from_seed_and_public_key(seed, public).is_ok(),
        }
    }

    pub fn to_pem(&self) -> String {
        pem::encode(self.label, &self.der)
    }
}

fn rsa(der: &[u8]) -> Option<Numbers> {
    let fields = fields(der)?;
    let [_version, modulus, exponent, _, _, _, _, _, _, ..] = &fields[..] else { return None };
    Some(Numbers::Rsa { modulus: modulus.data.to_vec(), exponent: exponent.data.to_vec() })
}

fn elliptic(der: &[u8]) -> Option<Numbers> {
    let fields = fields(der)?;
    let secret = fields.get(1).filter(|field| field.tag() == Tag::OctetString)?.data.to_vec();
    let point = match fields.iter().find(|field| field.class() == Class::ContextSpecific && field.tag() == Tag(1)) {
        // A bit string, whose first byte counts its unused bits.
        Some(field) => Some(Any::from_der(field.data).ok()?.1.data.get(1..)?.to_vec()),
        None => None,
    };
    Some(Numbers::Elliptic { secret, point })
}

fn ed25519(der: &[u8]) -> Option<Numbers> {
    Some(Numbers::Ed25519 { seed: Any::from_der(der).ok()?.1.data.to_vec() })
}

/// The elements of a DER sequence.
fn fields(der: &[u8]) -> Option<Vec<Any<'_>>> {
    let (_, sequence) = Any::from_der(der).ok().filter(|(_, any)| any.tag() == Tag::Sequence)?;
    let mut rest = sequence.data;
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (tail, field) = Any::from_der(rest).ok()?;
        fields.push(field);
        rest = tail;
    }
    Some(fields)
}

fn leading_zero_bits(number: &[u8]) -> usize {
    let zero_bytes = number.iter().take_while(|&&byte| byte == 0).count();
    zero_bytes * 8 + number.get(zero_bytes).map_or(0, |byte| byte.leading_zeros() as usize)
}
