//! Decryption with a passphrase. The file's owner chooses what deriving the key costs, and OpenSSL sets no limit.

use std::ffi::{c_char, c_int, c_long};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use asn1::Tlv;
use foreign_types::ForeignType;
use openssl::cipher::Cipher;
use openssl::cipher_ctx::CipherCtx;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::lib_ctx::LibCtx;
use openssl::pkcs5::bytes_to_key;
use openssl::pkcs12::Pkcs12;
use openssl::provider::Provider;
use openssl::symm;
use openssl::x509::X509Algorithm;
use openssl_sys::{OPENSSL_free, OSSL_LIB_CTX, PKCS12, X509_ALGOR};

use super::BadCertificate::{self, CostlyEncryption, DamagedPem, UnknownEncryption, WrongPassphrase};
use super::der::{at, octets, oid};

const MAX_ITERATIONS: u64 = 1_000_000;
/// N × r × p, which is four times OpenSSL's default. OpenSSL itself allows scrypt no more than 32 MiB.
const MAX_SCRYPT_COST: u64 = 1 << 19;
/// This bounds the salt, which scrypt hashes once for each 32 bytes of its state.
const MAX_ALGORITHM_BYTES: usize = 512;

const PBES2: &str = "1.2.840.113549.1.5.13";
const SCRYPT: &str = "1.3.6.1.4.1.11591.4.11";
const PKCS12_R_PKCS12_CIPHERFINAL_ERROR: c_int = 116;

// The `openssl` crate lacks these. They are declared as in OpenSSL 3's `x509.h` and `pkcs12.h`.
unsafe extern "C" {
    fn d2i_X509_ALGOR(reuse: *mut *mut X509_ALGOR, der: *mut *const u8, length: c_long) -> *mut X509_ALGOR;
    fn PKCS12_verify_mac(archive: *mut PKCS12, passphrase: *const c_char, length: c_int) -> c_int;
    fn PKCS12_pbe_crypt_ex(
        algorithm: *const X509_ALGOR,
        passphrase: *const c_char,
        passphrase_length: c_int,
        input: *const u8,
        input_length: c_int,
        output: *mut *mut u8,
        output_length: *mut c_int,
        encrypt: c_int,
        library: *mut OSSL_LIB_CTX,
        properties: *const c_char,
    ) -> *mut u8;
}

/// Older files need RC2 or DES, from the legacy provider. A context of its own keeps that provider out of TLS.
static LIBRARY: LazyLock<Option<(LibCtx, Vec<Provider>)>> = LazyLock::new(|| {
    let library = LibCtx::new().ok()?;
    let providers = ["default", "legacy"].iter().flat_map(|name| Provider::load(Some(&library), name)).collect();
    Some((library, providers))
});

/// Opens a PKCS#8 key or a part of a PKCS#12 file. `encrypted` holds the algorithm at `index`, and then the data.
pub fn open(encrypted: Tlv, index: usize, passphrase: Option<&[u8]>) -> Result<Vec<u8>, BadCertificate> {
    let (algorithm, data): (Tlv, Tlv) =
        at(encrypted, &[index]).zip(at(encrypted, &[index + 1])).ok_or(UnknownEncryption)?;
    if !is_affordable(algorithm).ok_or(UnknownEncryption)? {
        return Err(CostlyEncryption);
    }
    let (library, _) = LIBRARY.as_ref().ok_or(UnknownEncryption)?;
    let data = octets(data);
    let (der, (phrase, phrase_length), (input, input_length)) =
        (algorithm.full_data(), for_c(passphrase), for_c(Some(&data)));
    // SAFETY: each pointer goes with its slice's length, or a shorter one. Both results are checked for null, and each
    // is ours to free once. On success `output` holds `length` bytes.
    unsafe {
        let algorithm = d2i_X509_ALGOR(null_mut(), &mut der.as_ptr(), der.len() as c_long);
        let algorithm = (!algorithm.is_null()).then(|| X509Algorithm::from_ptr(algorithm)).ok_or(UnknownEncryption)?;
        let (mut output, mut length) = (null_mut(), 0);
        let (algorithm, library, input) = (algorithm.as_ptr(), library.as_ptr(), input.cast());
        #[rustfmt::skip]
        let result = PKCS12_pbe_crypt_ex(
            algorithm, phrase, phrase_length, input, input_length, &mut output, &mut length, 0, library, null(),
        );
        if result.is_null() {
            let reason = ErrorStack::get().errors().last().map(|error| error.reason_code());
            let is_padding = reason == Some(PKCS12_R_PKCS12_CIPHERFINAL_ERROR);
            return Err(if is_padding { WrongPassphrase } else { UnknownEncryption });
        }
        let plain = std::slice::from_raw_parts(output, length as usize).to_vec();
        OPENSSL_free(output.cast());
        Ok(plain)
    }
}

fn is_affordable(algorithm: Tlv) -> Option<bool> {
    let derivation = if oid(algorithm, &[0])? == PBES2 { at(algorithm, &[1, 0])? } else { algorithm };
    // The parameters start with a salt. Then scrypt has N, r and p, and every other scheme a count of iterations.
    let number = |index| at::<u64>(derivation, &[1, index]);
    let is_quick = match oid(derivation, &[0])?.as_str() {
        SCRYPT => number(1)?.saturating_mul(number(2)?).saturating_mul(number(3)?) <= MAX_SCRYPT_COST,
        _ => number(1)? <= MAX_ITERATIONS,
    };
    Some(is_quick && algorithm.full_data().len() <= MAX_ALGORITHM_BYTES)
}

/// Checks the passphrase against a PKCS#12 file's MAC, if it has one.
pub fn verify(archive: Tlv, passphrase: Option<&[u8]>) -> Result<(), BadCertificate> {
    let parsed = Pkcs12::from_der(archive.full_data()).map_err(|_| BadCertificate::UnknownFormat)?;
    let Some(mac) = at::<Tlv>(archive, &[2]) else { return Ok(()) };
    // A plain digest has no parameters. PBMAC1 has, with a cost of its own.
    if at::<Tlv>(mac, &[0, 0, 1]).is_some_and(|parameters| !parameters.data().is_empty()) {
        return Err(UnknownEncryption);
    }
    if at::<Tlv>(mac, &[2]).is_some_and(|count| !matches!(count.parse::<u64>(), Ok(..=MAX_ITERATIONS))) {
        return Err(CostlyEncryption);
    }
    let (phrase, length) = for_c(passphrase);
    // SAFETY: `parsed` outlives the call, and `phrase` is null or holds `length` bytes.
    let is_right = unsafe { PKCS12_verify_mac(parsed.as_ptr(), phrase, length) } == 1;
    is_right.then_some(()).ok_or(WrongPassphrase)
}

fn for_c(bytes: Option<&[u8]>) -> (*const c_char, c_int) {
    bytes.map_or((null(), 0), |bytes| (bytes.as_ptr().cast(), bytes.len().try_into().unwrap_or(0)))
}

/// Opens a traditional PEM key. `header` is the value of `DEK-Info`: a cipher, a comma, and the IV in hexadecimal.
pub fn traditional(header: &str, data: &[u8], passphrase: &[u8]) -> Result<Vec<u8>, BadCertificate> {
    let (name, digits) = header.split_once(',').ok_or(DamagedPem)?;
    let name = name.trim().to_ascii_uppercase();
    let is_plain_mode = ["-CBC", "-CFB", "-CFB1", "-CFB8", "-OFB", "-CTR"].iter().any(|mode| name.ends_with(mode));
    let (library, _) = LIBRARY.as_ref().filter(|_| is_plain_mode && !name.contains('\0')).ok_or(UnknownEncryption)?;
    let cipher = Cipher::fetch(Some(library), &name, None).map_err(|_| UnknownEncryption)?;
    let iv = hex::decode(digits.trim()).ok().filter(|iv| iv.len() == cipher.iv_length()).ok_or(DamagedPem)?;
    // SAFETY: `cipher` outlives the copy of its pointer, which is used only on the next line.
    let borrowed = unsafe { symm::Cipher::from_ptr(cipher.as_ptr()) };
    let derived = bytes_to_key(borrowed, MessageDigest::md5(), passphrase, Some(iv.get(..8).ok_or(DamagedPem)?), 1);
    let key = derived.map_err(|_| UnknownEncryption)?.key;
    let decrypt = || {
        let (mut context, mut plain) = (CipherCtx::new()?, Vec::new());
        context.decrypt_init(Some(&cipher), Some(&key), Some(&iv))?;
        context.cipher_update_vec(data, &mut plain)?;
        context.cipher_final_vec(&mut plain).map(|_| plain)
    };
    decrypt().map_err(|_| WrongPassphrase)
}
