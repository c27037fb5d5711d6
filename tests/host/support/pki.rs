//! Keys, certificates and revocation lists from the `openssl` program. The unit tests use this file too.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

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
