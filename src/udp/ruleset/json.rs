//! The words of libnftables' JSON.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::udp::inventory::TABLE;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn protocol(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    pub fn address_type(self) -> &'static str {
        if self == Self::V4 { "ipv4_addr" } else { "ipv6_addr" }
    }

    pub fn field(self, field: &str) -> Value {
        payload(self.protocol(), field)
    }
}

pub fn command(verb: &str, kind: &str, mut object: Value) -> String {
    object["family"] = "inet".into();
    object["table"] = TABLE.into();
    json!({ verb: { kind: object } }).to_string()
}

pub fn table_command(verb: &str) -> String {
    json!({ verb: { "table": { "family": "inet", "name": TABLE } } }).to_string()
}

/// `statements` is a JSON array.
pub fn add_rule(chain: &str, statements: &str) -> String {
    format!(r#"{{"add":{{"rule":{{"family":"inet","table":"{TABLE}","chain":"{chain}","expr":{statements}}}}}}}"#)
}

pub fn payload(protocol: &str, field: &str) -> Value {
    json!({ "payload": { "protocol": protocol, "field": field } })
}

pub fn ct(key: &str) -> Value {
    json!({ "ct": { "key": key } })
}

pub fn meta(key: &str) -> Value {
    json!({ "meta": { "key": key } })
}

pub fn is(left: Value, right: impl serde::Serialize) -> Value {
    json!({ "match": { "op": "==", "left": left, "right": right } })
}

pub fn is_among(left: Value, elements: Vec<Value>) -> Value {
    let mut condition = is(left, json!({}));
    // The macro would copy them.
    condition["match"]["right"]["set"] = Value::Array(elements);
    condition
}

/// Without a seed the kernel would pick a new one, and so give other results, whenever the rule is written.
pub fn hash(of: Value, modulus: u32) -> Value {
    json!({ "jhash": { "mod": modulus, "seed": 1, "expr": of } })
}

/// A whole rule, as text: a large pool has thousands, and their trees would take most of a change's time.
pub fn translation(member: SocketAddr) -> String {
    const IS_UDP: &str = r#"{"match":{"left":{"meta":{"key":"l4proto"}},"op":"==","right":"udp"}}"#;
    let (address, family, port) = (member.ip(), Family::of(member.ip()).protocol(), member.port());
    format!(r#"[{IS_UDP},{{"dnat":{{"addr":"{address}","family":"{family}","port":{port}}}}}]"#)
}

/// Another such rule. It counts the datagrams from these senders, and drops them.
pub fn drop_from(senders: &[SocketAddr], family: Family, counter: Value) -> String {
    let source = json!({ "concat": [family.field("saddr"), payload("udp", "sport")] });
    let keys: Vec<_> = senders.iter().map(|it| format!(r#"{{"concat":["{}",{}]}}"#, it.ip(), it.port())).collect();
    let keys = keys.join(",");
    format!(r#"[{{"match":{{"left":{source},"op":"==","right":{{"set":[{keys}]}}}}}},{counter},{{"drop":null}}]"#)
}

pub fn assign(key: Value, value: impl serde::Serialize) -> Value {
    json!({ "mangle": { "key": key, "value": value } })
}

pub fn goto(chain: &str) -> Value {
    json!({ "goto": { "target": chain } })
}

pub fn jump(chain: &str) -> Value {
    json!({ "jump": { "target": chain } })
}

pub fn leave() -> Value {
    json!({ "return": null })
}

/// Puts a key in a set, or renews it there.
pub fn remember(set: &str, key: Value, seconds: u32) -> Value {
    json!({ "set": { "op": "update", "elem": { "elem": { "val": key, "timeout": seconds } }, "set": set } })
}

pub fn verdict_map(key: Value, entries: Vec<Value>) -> Value {
    let mut map = json!({ "vmap": { "key": key } });
    // The macro would copy them.
    map["vmap"]["data"]["set"] = Value::Array(entries);
    map
}

/// The same on every host and in every release.
pub fn digest(content: &str) -> u64 {
    let digest = crate::digest::sha256(content.as_bytes());
    digest.iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub fn digest_name(role: &str, content: &str) -> String {
    format!("{role}_{:016x}", digest(content))
}
