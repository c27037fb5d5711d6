//! Messages captured from a real neutron-server, for unit tests.

use std::process::Command;

use serde_json::Value;

use super::cast::{Cast, Notice};
use super::{convert, wire};
use crate::model::{Draft, Plug};
use crate::oslo::Request;

fn body(name: &str) -> Vec<u8> {
    let path = format!("{}/tests/fixtures/wire/{name}.json.gz", env!("CARGO_MANIFEST_DIR"));
    let unpacked = Command::new("gzip").args(["-dc", &path]).output().unwrap();
    assert!(unpacked.status.success(), "cannot unpack {path}");
    unpacked.stdout
}

pub fn cast(method: &str) -> Request {
    Request::decode(body(method)).unwrap()
}

pub fn notice(method: &str) -> Notice {
    match Cast::read(&cast(method), Cast::of_v2).unwrap() {
        Cast::Notice(notice) => notice,
        _ => panic!("{method} changes no load balancer"),
    }
}

/// An answer to `get_loadbalancer`.
pub fn model(name: &str) -> wire::LoadBalancer {
    let envelope: Value = serde_json::from_slice(&body(&format!("get_loadbalancer.{name}"))).unwrap();
    let mut reply: Value = serde_json::from_str(envelope["oslo.message"].as_str().unwrap()).unwrap();
    serde_json::from_value(reply["result"].take()).unwrap()
}

pub fn draft(model: &wire::LoadBalancer) -> Draft {
    convert::draft(model, &Plug::LinuxBridge { bridge: None }, None).unwrap()
}
