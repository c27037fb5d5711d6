//! Digests, for names that stay the same and for telling versions apart.

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    // OpenSSL's one-call form looks the algorithm up each time, and does not report a failure.
    let mut hasher = openssl::sha::Sha256::new();
    hasher.update(bytes);
    hasher.finish()
}
