//! The two ways in which a PEM key is encrypted.

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use md5::{Digest, Md5};
use pkcs8::EncryptedPrivateKeyInfoRef;
use pkcs8::pkcs5::pbes2::Kdf;

use super::BadCertificate;

/// The key's owner chooses the cost of deriving it, and the agent pays.
const MAX_ITERATIONS: u32 = 1_000_000;
/// In units of 128 bytes: 64 MiB, four times OpenSSL's default.
const MAX_SCRYPT_COST: u64 = 1 << 19;

pub fn pkcs8(der: &[u8], passphrase: &[u8]) -> Result<Vec<u8>, BadCertificate> {
    let key = EncryptedPrivateKeyInfoRef::try_from(der).map_err(|_| BadCertificate::UnknownEncryption)?;
    let scheme = key.encryption_algorithm.pbes2().ok_or(BadCertificate::UnknownEncryption)?;
    let affordable = match &scheme.kdf {
        Kdf::Pbkdf2(kdf) => kdf.iteration_count <= MAX_ITERATIONS,
        Kdf::Scrypt(kdf) => {
            kdf.cost_parameter.saturating_mul(u64::from(kdf.block_size) * u64::from(kdf.parallelization))
                <= MAX_SCRYPT_COST
        }
        _ => return Err(BadCertificate::UnknownEncryption),
    };
    if !affordable {
        return Err(BadCertificate::CostlyEncryption);
    }
    let plain = key.decrypt(passphrase).map_err(|_| BadCertificate::WrongPassphrase)?;
    Ok(plain.as_bytes().to_vec())
}

/// `header` is the value of `DEK-Info`: a cipher's name, a comma, and the IV in hexadecimal.
pub fn traditional(header: &str, data: &[u8], passphrase: &[u8]) -> Result<Vec<u8>, BadCertificate> {
    let (cipher, iv) = header.split_once(',').ok_or(BadCertificate::DamagedPem)?;
    let iv = from_hex(iv.trim()).ok_or(BadCertificate::DamagedPem)?;
    match cipher {
        "AES-128-CBC" => decrypt::<cbc::Decryptor<aes::Aes128>>(&iv, data, passphrase),
        "AES-192-CBC" => decrypt::<cbc::Decryptor<aes::Aes192>>(&iv, data, passphrase),
        "AES-256-CBC" => decrypt::<cbc::Decryptor<aes::Aes256>>(&iv, data, passphrase),
        "DES-EDE3-CBC" => decrypt::<cbc::Decryptor<des::TdesEde3>>(&iv, data, passphrase),
        _ => Err(BadCertificate::UnknownEncryption),
    }
}

fn decrypt<Mode: KeyIvInit + BlockModeDecrypt>(
    iv: &[u8],
    data: &[u8],
    passphrase: &[u8],
) -> Result<Vec<u8>, BadCertificate> {
    let salt = iv.get(..8).ok_or(BadCertificate::DamagedPem)?;
    // OpenSSL's EVP_BytesToKey, with MD5 and one round.
    let first = Md5::digest([passphrase, salt].concat());
    let second = Md5::digest([first.as_slice(), passphrase, salt].concat());
    let key = [first.as_slice(), second.as_slice()].concat();

    let mode = Mode::new_from_slices(&key[..Mode::key_size()], iv).map_err(|_| BadCertificate::DamagedPem)?;
    let mut buffer = data.to_vec();
    let plain = mode.decrypt_padded::<Pkcs7>(&mut buffer).map_err(|_| BadCertificate::WrongPassphrase)?;
    Ok(plain.to_vec())
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}
