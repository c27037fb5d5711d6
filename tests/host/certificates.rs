//! Certificates as people really have them.

use std::process::Command;

use serde_json::{Value, json};

use crate::provider;
use crate::support::*;
use crate::tls::{Lab, WEB};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// How far off a test puts an instant that it will wait for.
const SOON: i64 = 4;
const RSA: &str = "-newkey rsa:2048";
const ONLY_RSA: &str = "-sigalgs rsa_pss_rsae_sha256:rsa_pkcs1_sha256";

on_each_haproxy!(
    every_form_is_served_with_its_chain_and_a_bad_file_is_blamed,
    a_name_gets_the_certificate_that_the_manual_says,
    only_a_valid_certificate_replaces_a_valid_one,
    certificates_take_over_by_themselves_when_their_time_comes,
    a_trust_that_would_lock_everyone_out_works_or_is_named,
    nobody_whom_any_list_revokes_is_served,
    what_openssl_would_reject_is_named,
    a_listener_needs_a_cipher_for_its_key,
);

impl Lab<'_> {
    /// Its subject is `O=label`, so that a client can tell which one it got.
    fn issue(&self, label: &str, issuer: &str, names: &str, more: &str) {
        let names = names.split(' ').map(|name| format!("DNS:{name}")).collect::<Vec<_>>().join(",");
        let signer = format!("-CA {issuer}.crt -CAkey {issuer}.key");
        self.pki.create(label, &format!("{signer} -subj /O={label} -addext subjectAltName={names} {more}"));
    }

    /// The path of a new file that holds these.
    fn joined(&self, files: &str) -> Value {
        let name = files.replace(' ', "+");
        self.pki.replace(&name, &self.pki.read(files));
        json!(self.pki.path(&name))
    }

    fn serving(&self, port: u16, default: &str, sni: &[&str]) -> Value {
        let path = |label: &str| self.pki.path(&format!("{label}.pem"));
        let sni: Vec<_> = sni.iter().map(|label| path(label)).collect();
        let certificates = json!({"default_tls_container_ref": path(default), "sni_container_refs": sni});
        listener("TERMINATED_HTTPS", port, "web", certificates)
    }

    /// Whether a client that trusts only `ca` gets the member's answer from `shop.example`.
    fn answers(&self, port: u16, options: &str) -> bool {
        self.status(port, "/", options) == Some(200)
    }

    /// The label of the certificate for `name`, which other options of `s_client` may follow.
    fn served(&self, port: u16, name: &str) -> String {
        let mut openssl = self.host.client.command("openssl");
        openssl.args(["s_client", "-brief", "-connect", &vip(port), "-servername"]).args(name.split(' '));
        let report = run(&mut openssl).stderr;
        let label = report.lines().find_map(|line| line.strip_prefix("Peer certificate")?.rsplit('=').next());
        label.unwrap_or(&report).trim().to_owned()
    }

    /// A listener that demands a certificate from these authorities.
    fn asking(&self, port: u16, authorities: &str, lists: &str) -> Value {
        let lists = if lists.is_empty() { json!({}) } else { json!({"client_crl_container_ref": self.joined(lists)}) };
        let trust =
            json!({"client_authentication": "MANDATORY", "client_ca_tls_container_ref": self.joined(authorities)});
        merged(self.serving(port, "shop.example", &[]), merged(trust, lists))
    }

    /// Leaves the agent nothing but its state. `edit` can make the record one that only an older release would write.
    fn reboot(&self, edit: impl FnOnce(String) -> String) {
        self.agent.stop();
        let record = self.agent.state.join("v2/lb/record.json");
        std::fs::write(&record, edit(std::fs::read_to_string(&record).unwrap())).unwrap();
        haproxy_pids("lb").into_iter().for_each(|pid| signal(pid, nix::sys::signal::Signal::SIGKILL));
        wait_for("haproxy to end", || haproxy_pids("lb").is_empty());
        sh("ip netns del qlbaas-lb");
        self.agent.launch();
    }

    fn validate(&self) -> Finished {
        run(Command::new(BINARY).arg("validate").arg(self.agent.file("lb")))
    }

    #[track_caller]
    fn wait_for_text(&self, key: &str, text: &str) {
        self.agent.wait_for_status("lb", text, |status| status[key].as_str().is_some_and(|it| it.contains(text)));
    }
}

fn every_form_is_served_with_its_chain_and_a_bad_file_is_blamed(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let pki = &lab.pki;
    for (label, key) in [("ec", ""), ("rsa", RSA), ("pss", "-newkey rsa-pss"), ("ed25519", "-newkey ed25519")] {
        lab.issue(label, "middle", "shop.example", key);
    }
    lab.issue("k1", "middle", "shop.example", "-newkey ec -pkeyopt ec_paramgen_curve:secp256k1");
    for command in [
        "x509 -in middle.crt -outform der -out middle.cer",
        "x509 -in middle.crt -addtrust serverAuth -out middle.trusted",
        "crl2pkcs7 -nocrl -certfile middle.crt -outform der -out middle.p7b",
        "x509 -in ec.crt -outform der -out ec.cer",
        "ec -in ec.key -camellia256 -passout pass:sesame -out ec.camellia",
        "rsa -in rsa.key -traditional -outform der -out rsa.der",
        "pkcs8 -topk8 -in pss.key -passout pass:sesame -outform der -out pss.p8",
        "pkcs12 -export -in ed25519.pem -passout pass:sesame -out ed25519.p12",
    ] {
        pki.openssl(command);
    }
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    pki.replace("middle.txt", &utf16(std::str::from_utf8(&pki.read("middle.crt")).unwrap()));
    pki.replace("passphrase", &utf16("sesame\r\n"));
    pki.replace("middle.cut", &pki.read("middle.cer")[..200]);
    let listener = |port, [certificate, key, chain]: [&str; 3]| {
        let parts = json!({
            "certificate": pki.path(certificate), "private_key": pki.path(key), "intermediates": pki.path(chain),
            "passphrase_file": pki.path("passphrase"),
        });
        listener("TERMINATED_HTTPS", port, "web", json!({"default_tls_container_ref": parts}))
    };
    let listeners = [
        listener(1, ["ec.cer", "ec.camellia", "middle.cer"]),
        listener(2, ["rsa.crt", "rsa.der", "middle.p7b"]),
        listener(3, ["pss.crt", "pss.p8", "middle.trusted"]),
        listener(4, ["ed25519.p12", "ed25519.p12", "middle.txt"]),
        merged(lab.serving(5, "ec", &[]), json!({"default_tls_container_ref": lab.joined("ec.pem middle.cer")})),
    ];
    lab.agent.apply("lb", &lab.file(&listeners));
    assert_eq!([1, 2, 3, 4, 5].map(|port| lab.answers(port, "")), [true; 5]);

    for (files, blame) in [
        (["ec.crt", "ec.key", "middle.cut"], "middle.cut\": its binary part is damaged"),
        (["ec.crt", "ec.key", "ca.crt"], "ca.crt\": the issuer of the certificate is not among"),
        (["ec.crt", "rsa.der", "middle.cer"], "rsa.der\": the private key does not match"),
        (["k1.crt", "k1.key", "middle.cer"], "k1.crt\": the certificate does not name the curve"),
    ] {
        let reason = lab.agent.refuse("lb", &lab.file(&[listener(1, files)]));
        assert!(reason.contains(blame), "{reason}");
    }
    assert!(lab.answers(1, ""));
}

fn a_name_gets_the_certificate_that_the_manual_says(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let many: Vec<_> = (0..2100).map(|number| format!("n{number}.many")).collect();
    let certificates = [
        ("default", "renewed.example", "", -DAY, DAY),
        ("renewal", "Renewed.Example", "", -DAY, 2 * DAY),
        ("too-early", "renewed.example", "", DAY, 9 * DAY),
        ("wild-ec", "*.example", "", -DAY, 8 * DAY),
        ("wild-rsa", "*.example", RSA, -DAY, 8 * DAY),
        ("exact-rsa", "rsa.example both.example", RSA, -DAY, DAY),
        ("exact-ec", "ec.example both.example", "", -DAY, DAY),
        ("exact-ed", "ed.example", "-newkey ed25519", -DAY, DAY),
        ("expired", "old.example old.test", "", -2 * DAY, -DAY),
        ("many", &many.join(" "), "", -DAY, DAY),
    ];
    for (label, names, key, from, until) in certificates {
        lab.issue(label, "ca", names, key);
        lab.pki.redate(label, "ca", from, until);
    }
    lab.pki.create("by-cn", "-CA ca.crt -CAkey ca.key -subj /CN=cn.test/O=by-cn");
    lab.issue("cn-ignored", "ca", "other.test", "-subj /CN=cn.test/O=cn-ignored -days 90");
    let sni: Vec<_> = certificates[1..].iter().map(|it| it.0).chain(["by-cn", "cn-ignored"]).collect();
    lab.agent.apply("lb", &lab.file(&[lab.serving(443, "default", &sni)]));

    for (name, client, expected) in [
        ("renewed.example", "", "renewal"),
        ("any.example", "", "wild-ec"),
        ("any.example", ONLY_RSA, "wild-rsa"),
        ("rsa.example", "", "exact-rsa"),
        ("ed.example", "", "exact-ed"),
        ("ec.example", "", "exact-ec"),
        ("ec.example", ONLY_RSA, "wild-rsa"),
        ("BOTH.example", "", "exact-ec"),
        ("both.example", "-tls1_2", "exact-ec"),
        ("both.example", ONLY_RSA, "exact-rsa"),
        ("old.example", "", "wild-ec"),
        ("old.test", "", "expired"),
        ("cn.test", "", "by-cn"),
        ("n0.many", "", "many"),
        ("n999.many", "", "many"),
        ("too.deep.example", "", "default"),
    ] {
        assert_eq!(lab.served(443, format!("{name} {client}").trim()), expected, "{name} {client}");
    }
}

fn only_a_valid_certificate_replaces_a_valid_one(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    for (label, names) in [("shop", "shop.example"), ("admin", "admin.example"), ("stale", "*.example")] {
        lab.issue(label, "ca", names, "");
    }
    pki.redate("stale", "ca", -2 * DAY, -DAY);
    lab.issue("early", "ca", "shop.example", "");
    pki.redate("early", "ca", DAY, 2 * DAY);
    lab.issue("chained", "middle", "shop.example", "");
    pki.redate("middle", "ca", -2 * DAY, -DAY);
    pki.replace("chained.pem", &pki.read("chained.pem middle.crt"));
    let file = |default, sni: &[&str], client: &str, name: &str| {
        let tls = json!({"tls_enabled": true, "tls_container_ref": pki.path(&format!("{client}.pem"))});
        let pools = [pool("web", "HTTP", &[WEB], json!({})), pool("inner", "HTTP", &[WEB], tls)];
        let listeners = [lab.serving(443, default, sni), lab.serving(444, "stale", &[])];
        balancer(json!({"name": name, "listeners": listeners, "pools": pools}))
    };

    // A first certificate serves as it is.
    let status = agent.apply("lb", &file("shop", &["admin"], "shop", ""));
    let named = "listener terminated_https_444: default_tls_container_ref: the certificate \"*.example\" expired at";
    assert!(status["warning"].to_string().contains(&named.replace('"', "\\\"")), "{status}");
    assert!(lab.validate().stderr.contains(named));
    assert_eq!(lab.served(444, "shop.example"), "stale");

    for (text, cause) in [
        (file("stale", &["admin"], "shop", ""), "default_tls_container_ref: the certificate \"*.example\" expired"),
        (file("early", &["admin"], "shop", ""), "\"shop.example\" is not valid before"),
        (file("chained", &["admin"], "shop", ""), "the intermediate \"middle\" of \"shop.example\" expired"),
        (file("shop", &["stale"], "shop", ""), "sni_container_refs: the certificate \"*.example\" expired"),
        (file("shop", &["admin"], "stale", ""), "pool inner: tls_container_ref: the certificate"),
    ] {
        let reason = agent.refuse("lb", &text);
        let plan = agent.cli(&["plan", agent.file("lb").to_str().unwrap()]);
        assert!(reason.contains(cause) && plan.code != Some(0) && plan.stderr.contains(&reason), "{reason} {plan:?}");
        assert!(lab.answers(443, "") && lab.served(443, "admin.example") == "admin");
    }

    agent.refuse("lb", &file("stale", &["admin"], "shop", ""));
    lab.reboot(|record| record);
    wait_for("the valid certificate to serve again", || lab.answers(443, ""));

    // Neither the one in service nor those that hide nothing hold up a change.
    agent.apply("lb", &file("shop", &["admin", "early", "stale"], "shop", "renamed"));
    assert!(lab.answers(443, "") && lab.served(443, "admin.example") == "admin");
}

fn certificates_take_over_by_themselves_when_their_time_comes(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    for (label, names) in [("shop", "shop.example"), ("next", "shop.example"), ("wild", "*.example")] {
        lab.issue(label, "ca", names, "");
    }
    agent.apply("lb", &lab.file(&[lab.serving(443, "shop", &[])]));
    pki.redate("next", "ca", SOON, DAY);
    // The client would reject the certificate if this returned before its time.
    agent.apply("lb", &lab.file(&[lab.serving(443, "next", &[])]));
    assert!(lab.answers(443, ""));
    assert_eq!(lab.served(443, "shop.example"), "next");

    pki.redate("shop", "ca", -DAY, SOON);
    pki.publish_list("ca", -DAY, SOON);
    let trust = json!({
        "client_authentication": "OPTIONAL", "client_ca_tls_container_ref": pki.path("ca.crt"),
        "client_crl_container_ref": pki.path("ca.crl"),
    });
    lab.issue("client", "middle", "client.example", "");
    pki.redate("middle", "ca", -DAY, SOON + 1);
    let rootless = json!({"client_authentication": "MANDATORY", "client_ca_tls_container_ref": pki.path("middle.crt")});
    let listeners =
        [merged(lab.serving(444, "shop", &["wild"]), trust), merged(lab.serving(445, "next", &[]), rootless)];
    agent.apply("lb", &lab.file(&listeners));
    // Time passes for the last good version of a refused file too.
    pki.redate("next", "ca", -DAY, -HOUR);
    lab.wait_for_text("error", "does not replace");
    wait_for_eq("the certificate", || lab.served(444, "shop.example"), "wild");
    lab.wait_for_text("warning", "the certificate \"shop.example\" expired");
    lab.wait_for_text("warning", "the revocation list of \"ca\" expired");
    lab.wait_for_text("warning", "the authority \"middle\" expired");
    wait_for("the intermediate to be trusted no more", || !lab.answers(445, "--cert client.pem"));
}

fn a_trust_that_would_lock_everyone_out_works_or_is_named(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    pki.authority("sibling", "ca");
    for (label, issuer) in [("shop", "ca"), ("peer", "middle"), ("cousin", "sibling")] {
        lab.issue(label, issuer, "shop.example", "");
    }
    pki.replace("cousin.pem", &pki.read("cousin.pem sibling.crt ca.crt"));
    pki.create("impostor", "-subj /CN=middle -addext basicConstraints=critical,CA:true");
    for (name, from, until) in [("expired", -DAY, -HOUR), ("early", HOUR, DAY), ("middle", -HOUR, DAY)] {
        pki.publish_list("middle", from, until);
        pki.replace(&format!("{name}.crl"), &pki.read("middle.crl"));
    }
    pki.revoke("middle");
    pki.replace("revoking.crl", &pki.read("ca.crl"));
    ["ca", "impostor"].into_iter().for_each(|name| pki.publish_list(name, -HOUR, DAY));
    pki.openssl("crl -in middle.crl -outform der -out middle.der");
    pki.openssl("crl2pkcs7 -nocrl -certfile middle.crt -certfile ca.crt -outform der -out both.p7b");
    for (copy, original) in [("lapsed", "ca"), ("stale", "middle")] {
        pki.replace(&format!("{copy}.crt"), &pki.read(&format!("{original}.crt")));
        pki.replace(&format!("{copy}.key"), &pki.read(&format!("{original}.key")));
        pki.redate(copy, "ca", -DAY, -HOUR);
    }
    let cases = [
        ("middle.crt", "", ""),
        ("both.p7b", "ca.crl middle.der", ""),
        ("both.p7b lapsed.crt peer.crt", "ca.crl expired.crl middle.crl", ""),
        ("middle.crt lapsed.crt", "", "the authority \"ca\" expired"),
        ("stale.crt", "", "the authority \"middle\" expired"),
        ("peer.crt", "", "\"shop.example\" is not an authority"),
        ("middle.crt", "middle.crl", "revocation lists need the whole chain"),
        ("both.p7b", "middle.crl", "there is none from \"ca\""),
        ("both.p7b", "ca.crl impostor.crl", "there is none from \"middle\""),
        ("both.p7b", "ca.crl expired.crl", "the revocation list of \"middle\" expired"),
        ("both.p7b", "ca.crl early.crl", "the revocation list of \"middle\" is not valid before"),
        ("both.p7b", "revoking.crl middle.crl", "the authority \"middle\" is revoked"),
    ];
    let serving = |file| format!("ssl crt {}", pki.path(file).display());
    start_mirror(&host.servers, &[(1, serving("peer.pem")), (2, serving("cousin.pem"))]);

    // Each case is the trust of a listener, and of the pool behind the listener 100 ports above it.
    let (mut listeners, mut pools) = (Vec::new(), vec![pool("web", "HTTP", &[WEB], json!({}))]);
    let mut add = |port: u16, authorities, lists: &str, member| {
        let trust = |[ca, crl]: [&str; 2]| {
            let lists = if lists.is_empty() { json!({}) } else { json!({crl: lab.joined(lists)}) };
            merged(lists, json!({ca: lab.joined(authorities)}))
        };
        let asking = merged(lab.serving(port, "shop", &[]), json!({"client_authentication": "MANDATORY"}));
        listeners.push(merged(asking, trust(["client_ca_tls_container_ref", "client_crl_container_ref"])));
        listeners.push(listener("HTTP", 100 + port, &format!("p{port}"), json!({})));
        let verifying = merged(trust(["ca_tls_container_ref", "crl_container_ref"]), json!({"tls_enabled": true}));
        pools.push(pool(&format!("p{port}"), "HTTP", &[member], verifying));
    };
    cases.iter().zip(1..).for_each(|(case, port)| add(port, case.0, case.1, "192.0.2.30:1"));
    add(99, "middle.crt", "", "192.0.2.30:2");
    let status = agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));
    let (warnings, validated) = (status["warning"].as_str().unwrap(), lab.validate());
    assert_eq!(validated.stdout, "No faults in 1 file, but 18 warnings.\n", "{validated:?}");

    // haproxy tries a member that fails four times, a second apart, so all cases are asked at once.
    std::thread::scope(|scope| {
        for (case, port) in cases.iter().zip(1..) {
            let (lab, validated, works) = (&lab, &validated, case.2.is_empty());
            scope.spawn(move || {
                assert_eq!(lab.answers(port, "--cert peer.pem"), works, "{case:?}");
                assert_eq!(host.client.get(&vip(100 + port), "/").status == 200, works, "{case:?}");
                for object in [format!("listener terminated_https_{port}:"), format!("pool p{port}:")] {
                    let warning = warnings.split("; ").find(|warning| warning.starts_with(&object));
                    let is_named = warning.map(|it| it.contains(case.2) && validated.stderr.contains(it));
                    assert_eq!(is_named, (!works).then_some(true), "{case:?}: {warning:?}");
                }
            });
        }
        // An intermediate that stands in for a root vouches for no other intermediate.
        assert!(!lab.answers(99, "--cert cousin.pem"));
        assert_eq!(host.client.get(&vip(199), "/").status, 503);
    });
}

const AUTHORITY: &str = "-addext basicConstraints=critical,CA:true";
const KEY_ID: &str = "authorityKeyIdentifier = keyid:always";

fn limited(to: &str) -> String {
    format!("issuingDistributionPoint = critical, {to}")
}

fn nobody_whom_any_list_revokes_is_served(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    pki.create("rekeyed", &format!("-subj /CN=ca {AUTHORITY}"));
    for (label, issuer) in [("good", "ca"), ("first", "ca"), ("second", "ca"), ("third", "rekeyed")] {
        lab.issue(label, issuer, "client.example", "");
    }
    let delta = "2.5.29.27 = critical, DER:02:01:01";
    for (name, period, revoked, extensions) in [
        ("base", [-2 * HOUR, DAY], "first", KEY_ID),
        ("empty-delta", [-HOUR, DAY], "", delta),
        ("delta", [-HOUR, DAY], "second", delta),
        ("newer-empty", [-HOUR, DAY], "", ""),
        ("newer-other", [-HOUR, DAY], "second", ""),
        ("newer-both", [-HOUR, DAY], "first second", ""),
        ("early-both", [HOUR, DAY], "first second", ""),
        ("peers", [-HOUR, DAY], "first", &limited("onlyuser:TRUE")),
        ("authorities", [-HOUR, DAY], "middle", &limited("onlyCA:TRUE")),
        ("reasons", [-HOUR, DAY], "second", &limited("onlysomereasons:keyCompromise")),
        ("part", [-HOUR, DAY], "second", &limited("fullname:URI:http://ca.example/2.crl")),
        ("indirect", [-HOUR, DAY], "second", &limited("indirectCRL:TRUE")),
        ("number-127", [-DAY, -HOUR], "first", "2.5.29.20 = DER:02:01:7F"),
        ("number-128", [-HOUR, DAY], "second", "2.5.29.20 = DER:02:02:00:80"),
        ("delta-129", [-HOUR, DAY], "first", &format!("{delta}\n2.5.29.20 = DER:02:02:00:81")),
    ] {
        pki.write_list(name, "ca", period, revoked, extensions);
    }
    pki.write_list("rekeyed", "rekeyed", [-HOUR, DAY], "third", KEY_ID);

    // Whether `good`, `first` and `second` are served.
    let cases = [
        ("ca.crt", "base.crl empty-delta.crl", [true, false, true]),
        ("ca.crt", "newer-empty.crl base.crl", [true, false, true]),
        ("ca.crt", "base.crl delta.crl newer-both.crl", [true, false, false]),
        ("ca.crt", "peers.crl authorities.crl", [true, false, true]),
        ("ca.crt rekeyed.crt", "base.crl rekeyed.crl", [true, false, true]),
        ("ca.crt", "base.crl early-both.crl", [false; 3]),
        ("ca.crt", "number-127.crl number-128.crl", [true, true, false]),
    ];
    let listeners: Vec<_> = cases.iter().zip(1..).map(|(case, port)| lab.asking(port, case.0, case.1)).collect();
    let warning = agent.apply("lb", &lab.file(&listeners))["warning"].to_string();
    assert!(warning.contains("_6: ") && warning.matches("listener ").count() == 1, "{warning}");
    let served = |port| ["good", "first", "second"].map(|it| lab.answers(port, &format!("--cert {it}.pem")));
    cases.iter().zip(1..).for_each(|(case, port)| assert_eq!(served(port), case.2, "{case:?}"));
    assert!(!lab.answers(5, "--cert third.pem"));

    for (lists, cause) in [
        ("base.crl newer-other.crl", "none holds all that they revoke"),
        ("base.crl reasons.crl", "none holds all that they revoke"),
        ("base.crl part.crl", "none holds all that they revoke"),
        ("base.crl indirect.crl", "ignores the indirect list of \"ca\""),
        ("empty-delta.crl", "cannot add the delta list of \"ca\""),
        ("number-128.crl delta-129.crl", "cannot add the delta list of \"ca\""),
        ("delta.crl base.crl", "cannot add the delta list of \"ca\""),
    ] {
        let reason = agent.refuse("lb", &lab.file(&[lab.asking(1, "ca.crt", lists)]));
        assert!(reason.contains(cause) && reason.contains("give one full"), "{lists}: {reason}");
    }
    assert!(lab.validate().stderr.contains("cannot add the delta list"));

    // A record that already has such lists serves by the full one, and says so.
    let escaped = |file| String::from_utf8(pki.read(file)).unwrap().replace('\n', "\\n");
    lab.reboot(|record| record.replace(&escaped("empty-delta.crl"), &escaped("delta.crl")));
    lab.wait_for_text("warning", "cannot add the delta list");
    wait_for("the record to serve", || lab.answers(1, "--cert good.pem"));
    assert!(!lab.answers(1, "--cert first.pem"));
}

fn what_openssl_would_reject_is_named(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    let unknown = "1.2.3.4=critical,DER:05:00";
    pki.create("rekeyed", &format!("-subj /CN=ca {AUTHORITY}"));
    pki.create("odd", &format!("-subj /CN=odd {AUTHORITY} -addext {unknown} {RSA}"));
    pki.create("short", &format!("-subj /CN=short {AUTHORITY},pathlen:0 -newkey ed25519"));
    pki.authority("deep", "short");
    for issuer in ["ca", "middle", "rekeyed", "odd", "short", "deep"] {
        lab.issue(&format!("of-{issuer}"), issuer, "client.example", "");
    }
    for (name, issuer, period, extensions) in [
        ("ca", "ca", [-HOUR, DAY], KEY_ID),
        ("middle", "middle", [-HOUR, DAY], ""),
        ("rekeyed", "rekeyed", [-HOUR, DAY], KEY_ID),
        ("expired", "rekeyed", [-DAY, -HOUR], KEY_ID),
        ("keyless", "ca", [-60, DAY], ""),
        ("peers", "ca", [-HOUR, DAY], &limited("onlyuser:TRUE")),
        ("authorities", "ca", [-HOUR, DAY], &limited("onlyCA:TRUE")),
        ("part", "ca", [-HOUR, DAY], &limited("fullname:URI:http://ca.example/1.crl")),
        ("indirect", "ca", [-HOUR, DAY], &limited("indirectCRL:TRUE")),
        ("odd", "ca", [-HOUR, DAY], unknown),
    ] {
        pki.write_list(name, issuer, period, "", extensions);
    }
    pki.replace("crowd.crt", &pki.crowd(900));
    let cases = [
        ("ca.crt rekeyed.crt", "ca.crl rekeyed.crl", "rekeyed", ""),
        ("ca.crt rekeyed.crt", "ca.crl", "rekeyed", "there is none from \"ca\" with serial number"),
        ("ca.crt rekeyed.crt", "ca.crl expired.crl", "rekeyed", "expired at"),
        ("ca.crt rekeyed.crt", "keyless.crl rekeyed.crl", "rekeyed", "CRL signature failure"),
        ("ca.crt", "part.crl", "ca", "CRL scope"),
        ("ca.crt", "authorities.crl", "ca", "CRL scope"),
        ("ca.crt middle.crt", "authorities.crl middle.crl", "middle", ""),
        ("ca.crt middle.crt", "peers.crl middle.crl", "middle", "CRL scope"),
        ("ca.crt", "indirect.crl", "ca", "a list is indirect"),
        ("ca.crt", "odd.crl", "ca", "unhandled critical CRL extension"),
        ("odd.crt", "", "odd", "unhandled critical extension"),
        ("short.crt", "", "short", ""),
        ("short.crt deep.crt", "", "deep", "path length constraint exceeded"),
        ("crowd.crt ca.crt", "", "ca", ""),
    ];
    let listeners: Vec<_> = cases.iter().zip(1..).map(|(case, port)| lab.asking(port, case.0, case.1)).collect();
    let status = agent.apply("lb", &lab.file(&listeners));
    let (warnings, validated) = (status["warning"].as_str().unwrap(), lab.validate());
    for (case @ &(_, _, issuer, cause), port) in cases.iter().zip(1..) {
        assert_eq!(lab.answers(port, &format!("--cert of-{issuer}.pem")), cause.is_empty(), "{case:?}");
        let warning = warnings.split("; ").find(|it| it.starts_with(&format!("listener terminated_https_{port}:")));
        let is_named = warning.map(|it| it.contains(cause) && validated.stderr.contains(it));
        assert_eq!(is_named, (!cause.is_empty()).then_some(true), "{case:?}: {warning:?}");
    }
}

fn a_listener_needs_a_cipher_for_its_key(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    for (label, key) in [("ec", ""), ("rsa", RSA), ("pss", "-newkey rsa-pss"), ("ed", "-newkey ed25519")] {
        lab.issue(label, "ca", "shop.example", key);
    }
    let (for_rsa, for_ec) = ("ECDHE-RSA-AES128-GCM-SHA256", "ECDHE-ECDSA-AES128-GCM-SHA256");
    let listener = |port, default, sni: &[&str], version: &str, ciphers: &str| {
        merged(lab.serving(port, default, sni), json!({"tls_versions": [version], "tls_ciphers": ciphers}))
    };
    let cause = "no cipher can use the ECDSA key";
    let reason = lab.agent.refuse("lb", &lab.file(&[listener(1, "ec", &[], "TLSv1.2", for_rsa)]));
    assert!(reason.contains(cause) && lab.validate().stderr.contains(cause), "{reason}");
    let listeners = [
        listener(1, "ec", &[], "TLSv1.2", for_ec),
        listener(2, "ed", &[], "TLSv1.2", for_ec),
        listener(3, "pss", &[], "TLSv1.2", for_rsa),
        listener(4, "rsa", &["ec"], "TLSv1.2", for_rsa),
        merged(listener(5, "ec", &[], "", for_rsa), json!({"tls_versions": ["TLSv1.2", "TLSv1.3"]})),
    ];
    let warning = lab.agent.apply("lb", &lab.file(&listeners))["warning"].to_string();
    assert!(warning.contains("_4: sni_container_refs: no cipher can use the ECDSA key"), "{warning}");
    for (default, version, ciphers, cause) in [
        ("ec", "TLSv1.2", for_rsa, "no cipher can use the ECDSA key"),
        ("rsa", "TLSv1.2", for_ec, "no cipher can use the RSA key"),
        ("pss", "TLSv1.2", "AES128-SHA", "no cipher can use the RSA-PSS key"),
        ("ec", "TLSv1.1", &format!("AES128-SHA:{for_ec}"), "such as ECDHE-ECDSA-AES128-SHA "),
        ("ed", "TLSv1.1", "HIGH", "TLSv1.1 cannot use the Ed25519 key"),
    ] {
        let reason = lab.agent.refuse("lb", &lab.file(&[listener(1, default, &[], version, ciphers)]));
        assert!(reason.contains(cause), "{reason}");
    }
    assert_eq!([1, 2, 3, 4, 5].map(|port| lab.answers(port, "")), [true; 5]);

    // A record that already has such a listener serves its others, and says so.
    lab.reboot(|record| record.replace(for_ec, for_rsa));
    lab.wait_for_text("warning", "_1: default_tls_container_ref: no cipher can use the ECDSA key");
    wait_for("the record to serve", || lab.answers(3, ""));
}

#[test]
fn under_octavia_only_the_listener_is_refused_and_only_until_its_certificate_is_valid() {
    isolated(|host| {
        let (_broker, plugin) = (Broker::start(Broker::ACCOUNT), Plugin::as_provider());
        let lab = Lab::new(host, provider::start("host", "interface_driver = linuxbridge"));
        let pki = &lab.pki;
        ["shop", "next"].into_iter().for_each(|label| lab.issue(label, "ca", "shop.example", ""));
        // As the provider does, this sends a snapshot until a report has its digest.
        let deliver = |version: u64, label: &str, plain_port: u16| {
            let secrets =
                json!({"identities": {"site": String::from_utf8(pki.read(&format!("{label}.pem"))).unwrap()}});
            let member = json!({"id": "member", "address": "192.0.2.21", "protocol_port": 8000});
            let pools = json!([{"id": "web", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "members": [member]}]);
            let listeners = json!([
                {"id": "plain", "protocol": "HTTP", "protocol_port": plain_port, "default_pool_id": "web"},
                {"id": "secure", "protocol": "TERMINATED_HTTPS", "protocol_port": 443, "default_pool_id": "web",
                 "default_tls_container_ref": "site"},
            ]);
            let mut snapshot = provider::snapshot("lb", version, 10, listeners, pools);
            let (digest, mut last_clock) = (format!("{label}{plain_port}"), Value::Null);
            eventually("a report", || {
                let report = provider::last_from(&plugin, "host", "report").unwrap_or_default();
                if report["digest"] == digest {
                    return Ok(report["refusals"].clone());
                }
                let beat = provider::last_from(&plugin, "host", "heartbeat")?;
                if std::mem::replace(&mut last_clock, beat["clock"].clone()) != beat["clock"] {
                    snapshot["digest"] = digest.clone().into();
                    provider::seal_into(&mut snapshot, &secrets, &beat);
                    provider::send(&plugin, &beat, &snapshot);
                }
                Err(report.to_string())
            })
        };
        assert_eq!(deliver(1, "shop", 80), json!({}));
        sh("ip link set taplb-port master br-lb");
        host.client.wait_for_member(&vip(80), "web");

        pki.redate("next", "ca", -2 * DAY, -DAY);
        let refusals = deliver(2, "next", 81);
        assert!(refusals["secure"].as_str().unwrap().contains("expired at") && refusals["plain"].is_null());
        assert!(lab.answers(443, "") && host.client.get(&vip(81), "/").status == 200);

        pki.redate("next", "ca", SOON, DAY);
        wait_for("the refusal to end", || {
            assert!(lab.answers(443, ""));
            deliver(3, "next", 82) == json!({})
        });
        assert_eq!(lab.served(443, "shop.example"), "next");
    });
}
