//! The ClientHello of a TLS-HELLO check (RFC 8446, section 4.1.2). haproxy's own offers only SSLv3.

/// TLS 1.3's; ECDHE, DHE and RSA with AEAD; and with CBC, for servers that know only TLS 1.0 or 1.1.
const CIPHERS: [u16; 21] = [
    0x1301, 0x1302, 0x1303, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8, 0x009e, 0x009f, 0x009c, 0x009d, 0xc027,
    0xc028, 0xc009, 0xc013, 0xc00a, 0xc014, 0x002f, 0x0035,
];
/// X25519 and NIST's three curves.
const GROUPS: [u16; 4] = [29, 23, 24, 25];
/// ECDSA, EdDSA, RSA-PSS and RSA.
const SIGNATURES: [u16; 14] =
    [0x0403, 0x0503, 0x0603, 0x0807, 0x0808, 0x0804, 0x0805, 0x0806, 0x0809, 0x080a, 0x080b, 0x0401, 0x0501, 0x0601];
const VERSIONS: [u16; 4] = [0x0304, 0x0303, 0x0302, 0x0301];

/// As hexadecimal digits. The handshake is never finished, so nothing in it has to be random or secret.
pub fn client_hello() -> String {
    let list = |numbers: &[u16]| numbers.iter().flat_map(|number| number.to_be_bytes()).collect::<Vec<u8>>();
    let extension = |kind: u16, data: Vec<u8>| [list(&[kind]), sized(2, &data)].concat();
    let extensions = [
        extension(10, sized(2, &list(&GROUPS))),
        // Uncompressed points.
        extension(11, sized(1, &[0])),
        extension(13, sized(2, &list(&SIGNATURES))),
        // The extended master secret, and safe renegotiation, on which strict servers insist.
        extension(23, Vec::new()),
        extension(0xff01, sized(1, &[])),
        extension(43, sized(1, &list(&VERSIONS))),
        // With no key share, a TLS 1.3 server asks for one, and is spared a signature.
        extension(51, sized(2, &[])),
    ];
    let (random, session, compression) = (vec![0x2a; 32], sized(1, &[]), sized(1, &[0]));
    let hello =
        [list(&[0x0303]), random, session, sized(2, &list(&CIPHERS)), compression, sized(2, &extensions.concat())];
    let handshake = [vec![1], sized(3, &hello.concat())].concat();
    hex::encode([vec![0x16, 3, 1], sized(2, &handshake)].concat())
}

/// The data, after its length in so many bytes.
fn sized(bytes: usize, data: &[u8]) -> Vec<u8> {
    [&(data.len() as u64).to_be_bytes()[8 - bytes..], data].concat()
}
