//! oslo.messaging's requests and replies.
#![no_main]

#[path = "../../src/oslo/envelope.rs"]
mod envelope;

use std::collections::BTreeMap;

use envelope::{RemoteError, Reply, Request};
use serde_json::{Value, json};

// Stand-ins for what envelope.rs uses of its parent.
struct Target {
    version: &'static str,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Remote(RemoteError),
    #[error("{0}")]
    Malformed(String),
}

/// Errors are logged and shown, and the sender chose what caused them.
fn check<T>(result: Result<T, Error>) -> Option<T> {
    if let Err(error) = &result {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
    if let Err(Error::Malformed(text)) = &result {
        assert!(text.len() <= 2000 && !text.contains("hunter"), "the message is quoted: {text}");
    }
    result.ok()
}

fn decode(body: Vec<u8>) {
    if let Some(Reply { outcome: Some(outcome), .. }) = check(Reply::decode(body.clone())) {
        check(outcome.and_then(|result| envelope::parse::<Vec<String>>(result.get())));
    }
    let Some(request) = check(Request::decode(body)) else { return };
    check(request.arguments::<Value>());
    check(request.arguments::<BTreeMap<String, Option<u16>>>());
    assert!(request.request_id.iter().all(|id| !id.contains(char::is_control)));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    decode(bytes.to_vec());
    // Few mutations of a whole body leave its envelope intact, so the input is tried as the message inside one too.
    if let Ok(message) = str::from_utf8(bytes) {
        decode(json!({"oslo.version": "2.0", "oslo.message": message}).to_string().into_bytes());
    }
});
