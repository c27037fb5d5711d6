//! A configuration file, from its bytes to typed settings.
#![no_main]

#[path = "../../src/settings/mod.rs"]
mod settings;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use nix::sys::memfd::{MFdFlags, memfd_create};
use settings::{Flags, Mode, Settings};

static FILE: LazyLock<File> = LazyLock::new(|| memfd_create("conf", MFdFlags::empty()).unwrap().into());

fn load(bytes: &[u8]) -> Result<Settings, String> {
    let path = format!("/proc/self/fd/{}", FILE.as_raw_fd());
    std::fs::write(&path, bytes).unwrap();
    Settings::load(&Flags { config: vec![path.into()], ..Flags::default() }, Mode::Neutron).map_err(|e| e.to_string())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let loaded = load(bytes);
    let messages = loaded.as_ref().map_or_else(std::slice::from_ref, |settings| &settings.warnings);
    for message in messages {
        // A default that refers to other options can exceed a limit, and is in no file.
        let is_limit = message.contains("form a cycle") || message.contains("is longer than");
        assert!(message.starts_with("/proc/self/fd/") || is_limit, "no file is named: {message:?}");
        assert!(!message.contains(char::is_control), "{message:?}");
    }
    if let Ok(Settings { agent, haproxy, .. }) = &loaded {
        for value in haproxy.user_group.iter().chain([&agent.availability_zone]) {
            assert!(!value.contains(['\n', char::REPLACEMENT_CHARACTER]), "a damaged value: {value:?}");
        }
    }

    // The same file as Windows saves it.
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains(['\r', '\u{feff}'])) {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(format!("{:?}", load(&saved)), format!("{loaded:?}"));
    }
});
