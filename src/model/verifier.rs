//! Asks OpenSSL's verifier, set up as haproxy sets it up, what it would say to a peer of an authority's.
//!
//! The peer's certificate is made up, so its signature is wrong. The verifier looks at that last.

use std::ffi::c_int;

use foreign_types::ForeignType;
use openssl::asn1::Asn1Object;
use openssl::pkey::Id;
use openssl::stack::Stack;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use openssl::x509::verify::{X509VerifyFlags, X509VerifyParam};
use openssl::x509::{X509, X509Crl, X509PurposeId, X509StoreContext, X509VerifyResult};
use openssl_sys as ffi;

use super::der::{self, BIT_STRING, FIRST_FIELD, INTEGER, OCTET_STRING, OID, SEQUENCE};

/// Longer chains are not judged, which bounds the work that a file can cause.
const DEEPEST: c_int = 8;

// The `openssl` crate lacks these. They are declared as in OpenSSL's `x509.h` and `x509_vfy.h`.
unsafe extern "C" {
    fn X509_add1_trust_object(certificate: *mut ffi::X509, purpose: *const ffi::ASN1_OBJECT) -> c_int;
    fn X509_STORE_add_crl(store: *mut ffi::X509_STORE, list: *mut ffi::X509_CRL) -> c_int;
}

pub struct Verifier(X509Store);

pub struct Objection {
    pub error: X509VerifyResult,
    /// Whether it is about the peer's own certificate.
    pub is_about_peer: bool,
    pub chain: Vec<X509>,
}

impl Verifier {
    /// Each authority comes with whether it stands in for a root.
    pub fn new<'a>(
        authorities: impl Iterator<Item = (&'a X509, bool)>,
        lists: impl Iterator<Item = &'a X509Crl>,
        purpose: X509PurposeId,
        now: i64,
    ) -> Option<Self> {
        let (mut store, mut rules) = (X509StoreBuilder::new().ok()?, X509VerifyParam::new().ok()?);
        let any_use = Asn1Object::from_str("anyExtendedKeyUsage").ok()?;
        for (certificate, is_anchor) in authorities {
            let mut certificate = certificate.clone();
            if is_anchor {
                certificate = X509::from_der(&certificate.to_der().ok()?).ok()?;
                // SAFETY: nothing else has this copy of the certificate, and OpenSSL copies the purpose.
                unsafe { X509_add1_trust_object(certificate.as_ptr(), any_use.as_ptr()) };
            }
            store.add_cert(certificate).ok()?;
        }
        for list in lists {
            // SAFETY: both outlive the call, and the store takes a reference of its own.
            unsafe { X509_STORE_add_crl(store.as_ptr(), list.as_ptr()) };
            rules.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL).ok()?;
        }
        rules.set_time(now as _);
        rules.set_depth(DEEPEST);
        rules.set_purpose(purpose).and_then(|()| store.set_param(&rules)).ok()?;
        Some(Self(store.build()))
    }

    pub fn objection(&self, authority: &X509) -> Option<Objection> {
        let (peer, sent) = (made_up_peer(authority)?, Stack::new().ok()?);
        let objection = X509StoreContext::new().ok()?.init(&self.0, &peer, &sent, |context| {
            context.verify_cert()?;
            let chain = context.chain().into_iter().flatten().skip(1).map(ToOwned::to_owned).collect();
            Ok(Objection { error: context.error(), is_about_peer: context.error_depth() == 0, chain })
        });
        objection.ok().filter(|it| match it.error.as_raw() {
            ffi::X509_V_OK | ffi::X509_V_ERR_CERT_CHAIN_TOO_LONG => false,
            ffi::X509_V_ERR_CERT_SIGNATURE_FAILURE => !it.is_about_peer,
            // With no issuer found, the fault is in how the peer was made up.
            _ => !it.chain.is_empty(),
        })
    }
}

/// Written by hand, because OpenSSL would want a new key of the authority's type to sign with.
fn made_up_peer(authority: &X509) -> Option<X509> {
    const UTC_TIME: u8 = 0x17;
    const GENERALIZED_TIME: u8 = 0x18;
    const EXTENSIONS: u8 = 0xa3;
    const KEY_ID: u8 = 0x80;
    const AUTHORITY_KEY_ID: &[u8] = &[0x55, 0x1d, 0x23];
    let key = authority.public_key().ok()?;
    let public = key.public_key_to_der().ok()?;
    let algorithm = match key.id() {
        Id::RSA => asn1::oid!(1, 2, 840, 113549, 1, 1, 11),
        Id::EC => asn1::oid!(1, 2, 840, 10045, 4, 3, 2),
        _ => der::at(asn1::parse_single(&public).ok()?, &[0, 0])?,
    };
    let algorithm = der::write(SEQUENCE, &[&asn1::write_single(&algorithm).ok()?])?;
    let always = [der::write(UTC_TIME, &[b"700101000000Z"])?, der::write(GENERALIZED_TIME, &[b"99991231235959Z"])?];
    let extensions = authority.subject_key_id().and_then(|id| {
        let value = der::write(SEQUENCE, &[&der::write(KEY_ID, &[id.as_slice()])?])?;
        let parts = [der::write(OID, &[AUTHORITY_KEY_ID])?, der::write(OCTET_STRING, &[&value])?];
        der::write(EXTENSIONS, &[&der::write(SEQUENCE, &[&der::write(SEQUENCE, &[&parts.concat()])?])?])
    });
    let content = [
        der::write(FIRST_FIELD, &[&[INTEGER, 1, 2]])?,
        // A serial number that no list will have.
        der::write(INTEGER, &[&[0x55; 20]])?,
        algorithm.clone(),
        authority.subject_name().to_der().ok()?,
        der::write(SEQUENCE, &[&always.concat()])?,
        der::write(SEQUENCE, &[])?,
        public,
        extensions.unwrap_or_default(),
    ];
    let content = der::write(SEQUENCE, &[&content.concat()])?;
    X509::from_der(&der::write(SEQUENCE, &[&content, &algorithm, &[BIT_STRING, 2, 0, 0]])?).ok()
}
