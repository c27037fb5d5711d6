//! PEM as people save it: text around the blocks, any line width or ending, and the headers of encrypted keys.
//!
//! OpenSSL's own reader loses a block that starts in the middle of a line, as it does after `cat a.crt b.crt`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub use crate::model::x509::pem as encode;

pub const CERTIFICATE: &str = "CERTIFICATE";
pub const TRUSTED_CERTIFICATE: &str = "TRUSTED CERTIFICATE";
pub const CRL: &str = "X509 CRL";
pub const PKCS7: &str = "PKCS7";
pub const PKCS12: &str = "PKCS12";

pub const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";

pub struct Block {
    pub label: String,
    /// The `DEK-Info` header of a key that is encrypted in OpenSSL's traditional way.
    pub encryption: Option<String>,
    pub der: Vec<u8>,
}

impl Block {
    pub fn plain(label: &str, der: &[u8]) -> Block {
        Block { label: label.to_owned(), encryption: None, der: der.to_vec() }
    }
}

/// Takes a block off input that starts with `BEGIN`.
pub fn take(input: &mut &[u8]) -> Option<Block> {
    take_until(input, BEGIN)?;
    let label = &take_until(input, DASHES)?;
    let body = take_until(input, END)?;
    *input = input.strip_prefix(format!("{label}{DASHES}").as_bytes()).filter(|_| !body.contains(BEGIN))?;
    let (headers, data): (Vec<&str>, Vec<&str>) = body.split(['\r', '\n']).partition(|line| line.contains(':'));
    let encryption = headers.iter().find_map(|line| line.trim().strip_prefix("DEK-Info:"));
    let data: String = data.iter().flat_map(|line| line.split_whitespace()).collect();
    Some(Block {
        label: label.to_owned(),
        encryption: encryption.map(|value| value.trim().to_owned()),
        der: STANDARD.decode(data).ok()?,
    })
}

/// The text before the marker. The input goes on after it.
fn take_until(input: &mut &[u8], marker: &str) -> Option<String> {
    let place = input.windows(marker.len()).position(|window| window == marker.as_bytes())?;
    let text = String::from_utf8_lossy(&input[..place]).into_owned();
    *input = &input[place + marker.len()..];
    Some(text)
}
