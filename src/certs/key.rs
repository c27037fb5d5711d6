//! A private key in the clear.

use openssl::ec::EcKey;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;

use super::BadCertificate::{self, DamagedKey, NoPassphrase, UnknownKeyType, WrongPassphrase};
use super::pem::{self, Block};
use super::{decrypt, der};

pub const PKCS8: &str = "PRIVATE KEY";
pub const ENCRYPTED_PKCS8: &str = "ENCRYPTED PRIVATE KEY";
pub const PKCS1: &str = "RSA PRIVATE KEY";
pub const SEC1: &str = "EC PRIVATE KEY";
/// RSA, RSA-PSS, ECDSA and Ed25519. Merely loading a huge DSA or DH key would take OpenSSL hours.
const ALGORITHMS: [&str; 4] = ["1.2.840.113549.1.1.1", "1.2.840.113549.1.1.10", "1.2.840.10045.2.1", "1.3.101.112"];

pub struct Key {
    pub parsed: PKey<Private>,
    pub pem: String,
}

impl Key {
    pub fn from_block(block: &Block, passphrase: Option<&[u8]>) -> Result<Key, BadCertificate> {
        if block.label != ENCRYPTED_PKCS8 && block.encryption.is_none() {
            return Key::new(&block.label, &block.der);
        }
        let passphrase = passphrase.ok_or(NoPassphrase)?;
        let key = match &block.encryption {
            Some(header) => Key::new(&block.label, &decrypt::traditional(header, &block.der, passphrase)?),
            None => {
                let encrypted = asn1::parse_single(&block.der).map_err(|_| DamagedKey)?;
                Key::new(PKCS8, &decrypt::open(encrypted, 0, Some(passphrase))?)
            }
        };
        // One wrong passphrase in 256 leaves valid padding.
        key.map_err(|error| if error == DamagedKey { WrongPassphrase } else { error })
    }

    fn new(label: &str, der: &[u8]) -> Result<Key, BadCertificate> {
        let algorithm = || der::oid(asn1::parse_single(der).ok()?, &[1, 0]);
        let parsed = match label {
            PKCS1 => Rsa::private_key_from_der(der).and_then(PKey::from_rsa),
            SEC1 => EcKey::private_key_from_der(der).and_then(PKey::from_ec_key),
            PKCS8 if ALGORITHMS.contains(&&*algorithm().ok_or(DamagedKey)?) => PKey::private_key_from_pkcs8(der),
            _ => return Err(UnknownKeyType),
        };
        Ok(Key { parsed: parsed.map_err(|_| DamagedKey)?, pem: pem::encode(label, der) })
    }
}
