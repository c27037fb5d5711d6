//! oslo's `transport_url`.
#![no_main]

#[path = "../../src/settings/mod.rs"]
mod settings;
#[path = "../../src/oslo/url.rs"]
mod transport_url;

use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use settings::{Flags, Mode, Settings};
use transport_url::{Broker, TransportUrl};

static DEFAULTS: LazyLock<Settings> = LazyLock::new(|| Settings::load(&Flags::default(), Mode::Neutron).unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let url = match TransportUrl::parse(text) {
        Ok(url) => url,
        Err(error) => return assert!(!format!("{error:#}").contains("hunter"), "a password is quoted: {error:#}"),
    };
    let _ = url.override_settings(&mut DEFAULTS.messaging.clone());
    assert!(!url.brokers.is_empty());
    assert!(url.vhost.len() <= 255, "AMQP cannot carry this vhost");
    // A broker's address is shown by `doctor` and in the log.
    assert!(url.brokers.iter().all(|broker| !broker.to_string().contains(char::is_control)));

    // What was read, written out again, reads the same.
    let escape = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let write = |broker: &Broker| format!("{}:{}@{broker}", escape(&broker.user), escape(&broker.password));
    let hosts: Vec<_> = url.brokers.iter().map(write).collect();
    let again = TransportUrl::parse(&format!("rabbit://{}/{}", hosts.join(","), escape(&url.vhost))).unwrap();
    assert!(again.brokers == url.brokers && again.vhost == url.vhost);
});
