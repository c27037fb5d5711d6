//! What a Mitaka server and its Python agent were seen to exchange.

use serde_json::Value;

/// The request, and for a call then its reply, each with its `exchange`, `routing_key` and `message`.
pub fn captured(name: &str) -> Value {
    let path = format!("{}/tests/fixtures/wire-v1/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(&path).unwrap_or_else(|_| panic!("no capture of {name}"))).unwrap()
}

pub fn patched(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

/// The agent's message must be the Python agent's: a call or a cast, of its version, with the same arguments. Within
/// an argument it may leave out what the server does not read.
pub fn assert_like_the_python_agents(message: &Value) {
    let (method, arguments) = (message["method"].as_str().unwrap(), &message["args"]);
    let capture = captured(&match method {
        "report_state" => "cast-report_state".to_owned(),
        "update_status" => format!("call-update_status-{}", arguments["obj_type"].as_str().unwrap()),
        _ => format!("call-{method}"),
    });
    let theirs = &capture[0]["message"];
    let outline = |message: &Value| {
        let names: Vec<_> = message["args"].as_object().unwrap().keys().cloned().collect();
        (message["version"].clone(), message["_reply_q"].is_string(), std::collections::BTreeSet::from_iter(names))
    };
    assert_eq!(outline(message), outline(theirs), "{method}");
    assert_types(arguments, &theirs["args"], method);
}

fn assert_types(ours: &Value, theirs: &Value, place: &str) {
    assert_eq!(std::mem::discriminant(ours), std::mem::discriminant(theirs), "{place}: {ours} for {theirs}");
    for (key, value) in ours.as_object().into_iter().flatten() {
        let is_keyed_by_id = place == "members";
        let twin = if is_keyed_by_id { theirs.as_object().unwrap().values().next().unwrap() } else { &theirs[key] };
        assert_types(value, twin, key);
    }
}
