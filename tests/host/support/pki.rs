//! Keys, certificates and revocation lists from the `openssl` program. The unit tests use this file too.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};
use tempfile::TempDir;

const CONFIG: &str = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256\ndefault_crl_days = 30\n\
                      [req]\ndistinguished_name = empty\n[empty]\n";

/// A directory in which the certificate `NAME` is `NAME.crt`, its key `NAME.key`, and both together `NAME.pem`.
pub struct Pki(TempDir);

impl Pki {
    /// Starts with the authority `ca`.
    pub fn new() -> Pki {
        let pki = Pki(TempDir::new().unwrap());
        fs::write(pki.path("openssl.cnf"), CONFIG).unwrap();
        pki.create("ca", "-subj /CN=ca -addext basicConstraints=critical,CA:true");
        pki
    }

    /// A certificate from `ca`, with an elliptic key, whose common and alternative names are `name`.
    pub fn issue(&self, name: &str) {
        self.create(
            name,
            &format!("-CA ca.crt -CAkey ca.key -subj /O=Shop/CN={name} -addext subjectAltName=DNS:{name}"),
        );
    }

    /// An intermediate authority.
    pub fn authority(&self, name: &str, issuer: &str) {
        let signer = format!("-CA {issuer}.crt -CAkey {issuer}.key");
        self.create(name, &format!("{signer} -subj /CN={name} -addext basicConstraints=critical,CA:true"));
    }

    /// Signs the certificate again, to be valid between so many seconds from now. One without alternative names becomes
    /// an authority.
    pub fn redate(&self, name: &str, issuer: &str, from: i64, until: i64) {
        let old = X509::from_pem(&self.read(&format!("{name}.crt"))).unwrap();
        let mut new = X509::builder().unwrap();
        let time = |offset| Asn1Time::from_unix(jiff::Timestamp::now().as_second() + offset).unwrap();
        new.set_version(2).and(new.set_serial_number(old.serial_number())).unwrap();
        new.set_subject_name(old.subject_name()).and(new.set_issuer_name(old.issuer_name())).unwrap();
        new.set_not_before(&time(from)).and(new.set_not_after(&time(until))).unwrap();
        new.set_pubkey(&old.public_key().unwrap()).unwrap();
        let names = old.subject_alt_names();
        let extension = match &names {
            Some(names) => {
                let mut list = SubjectAlternativeName::new();
                names.iter().for_each(|name| _ = list.dns(name.dnsname().unwrap()));
                list.build(&new.x509v3_context(None, None))
            }
            None => BasicConstraints::new().critical().ca().build(),
        };
        new.append_extension(extension.unwrap()).unwrap();
        let key = PKey::private_key_from_pem(&self.read(&format!("{issuer}.key"))).unwrap();
        new.sign(&key, MessageDigest::sha256()).unwrap();
        self.replace(&format!("{name}.crt"), &new.build().to_pem().unwrap());
        self.replace(&format!("{name}.pem"), &self.read(&format!("{name}.crt {name}.key")));
    }

    /// Writes `NAME.crl` from the authority `NAME`, empty and current between so many seconds from now.
    pub fn publish_list(&self, name: &str, from: i64, until: i64) {
        self.write_list(name, name, [from, until], "", "");
    }

    /// Writes `NAME.crl`, which lists the certificates in `revoked`. `extensions` are lines of OpenSSL's configuration.
    pub fn write_list(&self, name: &str, issuer: &str, period: [i64; 2], revoked: &str, extensions: &str) {
        fs::write(self.path("index"), "").unwrap();
        fs::write(self.path("list.cnf"), format!("{CONFIG}[list]\n{extensions}\n")).unwrap();
        let [from, until] = period.map(|offset| {
            let instant = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + offset).unwrap();
            instant.strftime("%Y%m%d%H%M%SZ").to_string()
        });
        let authority = format!("ca -config list.cnf -cert {issuer}.crt -keyfile {issuer}.key");
        revoked.split_whitespace().for_each(|name| _ = self.openssl(&format!("{authority} -revoke {name}.crt")));
        let dates = format!("-crl_lastupdate {from} -crl_nextupdate {until}");
        self.replace(&format!("{name}.crl"), &self.openssl(&format!("{authority} -gencrl -crlexts list {dates}")));
    }

    /// That many roots with long names.
    #[allow(dead_code, reason = "the unit tests do not need it")]
    pub fn crowd(&self, count: usize) -> Vec<u8> {
        let key = PKey::generate_ed25519().unwrap();
        let root = |number| {
            let (mut name, mut root) = (X509Name::builder().unwrap(), X509::builder().unwrap());
            name.append_entry_by_text("CN", &format!("{number:064}")).unwrap();
            let (name, [from, until]) = (name.build(), [0, 30].map(|days| Asn1Time::days_from_now(days).unwrap()));
            root.set_subject_name(&name).and(root.set_issuer_name(&name)).and(root.set_pubkey(&key)).unwrap();
            root.set_not_before(&from).and(root.set_not_after(&until)).unwrap();
            root.sign(&key, MessageDigest::null()).unwrap();
            root.build().to_pem().unwrap()
        };
        (0..count).flat_map(root).collect()
    }

    /// In one step.
    pub fn replace(&self, file: &str, bytes: &[u8]) {
        fs::write(self.path("new"), bytes).unwrap();
        fs::rename(self.path("new"), self.path(file)).unwrap();
    }

    /// `options` are those of `openssl req -x509`.
    pub fn create(&self, name: &str, options: &str) {
        let key = if options.contains("-newkey") { "" } else { "-newkey ec -pkeyopt ec_paramgen_curve:P-256" };
        self.openssl(&format!(
            "req -config openssl.cnf -x509 -days 30 -nodes -keyout {name}.key -out {name}.crt {key} {options}"
        ));
        fs::write(self.path(&format!("{name}.pem")), self.read(&format!("{name}.crt {name}.key"))).unwrap();
    }

    /// Writes `ca.crl`, which lists that certificate.
    pub fn revoke(&self, name: &str) {
        fs::write(self.path("index"), "").unwrap();
        let authority = "ca -config openssl.cnf -cert ca.crt -keyfile ca.key";
        self.openssl(&format!("{authority} -revoke {name}.crt"));
        self.openssl(&format!("{authority} -gencrl -out ca.crl"));
    }

    /// Runs in the directory, and gives the output.
    pub fn openssl(&self, arguments: &str) -> Vec<u8> {
        let output = Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// The named files, one after another.
    pub fn read(&self, files: &str) -> Vec<u8> {
        files.split(' ').flat_map(|file| fs::read(self.path(file)).unwrap()).collect()
    }
}
