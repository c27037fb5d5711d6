//! PEM as people save it: text around the blocks, any line width or ending, and the headers of encrypted keys.
//!
//! OpenSSL's own reader loses a block that starts in the middle of a line, as it does after `cat a.crt b.crt`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::BadCertificate;

const BEGIN: &str = "-----BEGIN ";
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

pub fn is_pem(bytes: &[u8]) -> bool {
    bytes.windows(BEGIN.len()).any(|window| window == BEGIN.as_bytes())
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Block>, BadCertificate> {
    let text = String::from_utf8_lossy(bytes);
    text.split(BEGIN).skip(1).map(|text| decode_block(text).ok_or(BadCertificate::DamagedPem)).collect()
}

fn decode_block(text: &str) -> Option<Block> {
    let (label, rest) = text.split_once(DASHES)?;
    let (body, _) = rest.split_once(&format!("-----END {label}{DASHES}"))?;
    let (headers, data): (Vec<&str>, Vec<&str>) = body.lines().partition(|line| line.contains(':'));
    let encryption = headers.iter().find_map(|line| line.trim().strip_prefix("DEK-Info:"));
    let data: String = data.iter().flat_map(|line| line.split_whitespace()).collect();
    Some(Block {
        label: label.to_owned(),
        encryption: encryption.map(|value| value.trim().to_owned()),
        der: STANDARD.decode(data).ok()?,
    })
}

pub fn encode(label: &str, der: &[u8]) -> String {
    const BYTES_PER_LINE: usize = 48;
    let body: String = der.chunks(BYTES_PER_LINE).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("{BEGIN}{label}{DASHES}\n{body}-----END {label}{DASHES}\n")
}
