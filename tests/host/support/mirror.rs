//! A member that speaks TLS, HTTP/2 and the PROXY protocol, and tells how it was reached. It is a haproxy.

use std::fs;

use super::{Machine, SCRATCH, run};

const REPORT: &str = "client=%[src] version=%[ssl_fc_protocol] cipher=%[ssl_fc_cipher] alpn=%[ssl_fc_alpn] \
                      sni=%[ssl_fc_sni] certificate=%[ssl_c_s_dn(cn)] ";

/// Listens at 192.0.2.30 until the test ends, on each port with its options for `bind`.
pub fn start_mirror(machine: &Machine, ports: &[(u16, String)]) {
    machine.add_address("192.0.2.30/24");
    let binds: String = ports.iter().map(|(port, options)| format!("bind 192.0.2.30:{port} {options}\n")).collect();
    let path = format!("{SCRATCH}/mirror.cfg");
    let config = format!(
        "global\nmaxconn 100\nnbthread 1\nfrontend mirror\nmode http\ntimeout client 60s\n{binds}\
         http-request return status 200 content-type text/plain lf-string '{REPORT}'\n"
    );
    fs::write(&path, config).unwrap();
    run(machine.command("haproxy").args(["-D", "-f", &path])).ok().unwrap();
}
