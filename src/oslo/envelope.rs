//! The wire format: a JSON message, as a string inside a JSON envelope.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Error, Target};

/// RabbitMQ 3's own default limit.
const MAX_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 100;

/// A cast addressed to this process. No server calls an agent, so none is answered.
#[derive(Deserialize)]
pub struct Request {
    pub method: String,
    /// Ties log lines to the API request that caused the message.
    #[serde(rename = "_context_request_id")]
    pub request_id: Option<String>,
    args: Option<Box<RawValue>>,
}

/// Where the answer to a call goes.
pub struct Caller<'a> {
    pub queue: &'a str,
    pub call_id: &'a str,
}

impl Request {
    pub fn decode(body: Vec<u8>) -> Result<Self, Error> {
        let request: Self = open_envelope(body)?;
        let is_printable = |id: &String| id.len() <= 64 && id.bytes().all(|byte| byte.is_ascii_graphic());
        Ok(Self { request_id: request.request_id.filter(is_printable), ..request })
    }

    pub fn arguments<T: DeserializeOwned>(&self) -> Result<T, Error> {
        parse(self.args.as_deref().map_or("{}", RawValue::get))
    }
}

/// An exception raised by the other side.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("the server raised {}: {message:?}", class.escape_debug())]
pub struct RemoteError {
    pub class: String,
    #[serde(default)]
    pub message: String,
}

pub struct Reply {
    pub call_id: String,
    /// `None` when the server only says that it is still working.
    pub outcome: Option<Result<Box<RawValue>, Error>>,
}

impl Reply {
    pub fn decode(body: Vec<u8>) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Message {
            _msg_id: String,
            result: Option<Box<RawValue>>,
            failure: Option<String>,
            #[serde(default)]
            ending: bool,
        }
        let message: Message = open_envelope(body)?;
        let outcome = match (message.failure, message.result) {
            (Some(failure), _) => Some(Err(parse(&failure).map_or_else(|error| error, Error::Remote))),
            (None, Some(result)) => Some(Ok(result)),
            (None, None) => message.ending.then(|| Ok(RawValue::NULL.to_owned())),
        };
        Ok(Self { call_id: message._msg_id, outcome })
    }
}

pub fn encode_request(
    target: Target,
    method: &str,
    arguments: &impl Serialize,
    caller: Option<Caller>,
) -> Result<Vec<u8>, Error> {
    let mut message = json!({
        "method": method,
        "args": serde_json::to_value(arguments).map_err(malformed)?,
        "version": target.version,
        "_unique_id": unique_id(),
        "_context_is_admin": true,
        "_context_user_id": null,
        "_context_project_id": null,
        "_context_roles": [],
        "_context_request_id": format!("req-{}", uuid::Uuid::new_v4()),
    });
    if let Some(caller) = caller {
        message["_msg_id"] = json!(caller.call_id);
        message["_reply_q"] = json!(caller.queue);
    }
    Ok(wrap_in_envelope(&message))
}

pub fn unique_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(malformed)
}

fn wrap_in_envelope(message: &Value) -> Vec<u8> {
    json!({"oslo.version": "2.0", "oslo.message": message.to_string()}).to_string().into_bytes()
}

/// Takes the body by value, so that no more than two copies of a large message exist at once.
fn open_envelope<T: DeserializeOwned>(body: Vec<u8>) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Envelope {
        #[serde(rename = "oslo.version")]
        version: String,
        #[serde(rename = "oslo.message")]
        message: String,
    }
    if body.len() > MAX_BYTES {
        return Err(Error::Malformed(format!("{} bytes is over the limit of {} MiB", body.len(), MAX_BYTES >> 20)));
    }
    let envelope: Envelope = serde_json::from_slice(&body).map_err(malformed)?;
    drop(body);
    if !envelope.version.starts_with("2.") {
        return Err(Error::Malformed("its envelope is not version 2".into()));
    }
    if nests_too_deeply(&envelope.message) {
        return Err(Error::Malformed(format!("it nests deeper than the limit of {MAX_DEPTH}")));
    }
    parse(&envelope.message)
}

/// serde_json limits the nesting of values that it builds, but not of those that it skips or keeps as raw text.
fn nests_too_deeply(json: &str) -> bool {
    let (mut depth, mut in_string) = (0usize, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !in_string && depth == MAX_DEPTH => return true,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// serde quotes a value of the wrong type, which may be huge or secret, so that part is left out.
fn malformed(error: serde_json::Error) -> Error {
    let text = error.to_string();
    Error::Malformed(match (text.split_once(['"', '`']), text.rsplit_once(", expected ")) {
        (Some((problem, _)), Some((_, expected))) => format!("{}, expected {expected}", problem.trim_end()),
        _ => text.chars().take(200).collect::<String>().escape_debug().to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(body: Vec<u8>) -> String {
        Request::decode(body).err().expect("the message was accepted").to_string()
    }

    #[test]
    fn a_call_and_its_failure_survive_the_round_trip() {
        let target = Target { topic: "topic", version: "1.0" };
        let caller = Caller { queue: "reply_1", call_id: "7" };
        let body = encode_request(target, "greet", &json!({"name": "\"é\\"}), Some(caller)).unwrap();
        let sent: Value = open_envelope(body.clone()).unwrap();
        assert_eq!(sent["_reply_q"], "reply_1");
        let request = Request::decode(body).unwrap();
        assert_eq!(request.method, "greet");
        assert_eq!(request.arguments::<Value>().unwrap(), json!({"name": "\"é\\"}));

        let failure = json!({"class": "Rude", "message": "no", "tb": []}).to_string();
        let answer = json!({"_msg_id": sent["_msg_id"], "result": null, "failure": failure, "ending": true});
        let reply = Reply::decode(wrap_in_envelope(&answer)).unwrap();
        assert_eq!(reply.call_id, "7");
        assert!(matches!(reply.outcome, Some(Err(Error::Remote(error))) if error.class == "Rude"));
    }

    #[test]
    fn a_null_result_ends_a_call_but_a_sign_of_life_does_not() {
        let reply = |ending| {
            Reply::decode(wrap_in_envelope(&json!({"_msg_id": "7", "result": null, "ending": ending}))).unwrap()
        };
        assert_eq!(reply(true).outcome.unwrap().unwrap().get(), "null");
        assert!(reply(false).outcome.is_none());
    }

    #[test]
    fn limits_are_named_and_brackets_in_text_do_not_count() {
        assert!(refusal(vec![0; MAX_BYTES + 1]).contains("limit of 128 MiB"));
        let nested = |depth| {
            wrap_in_envelope(&json!({"method": "m", "args": (1..depth).fold(json!(0), |inner, _| json!([inner]))}))
        };
        assert!(Request::decode(nested(MAX_DEPTH)).is_ok());
        assert!(refusal(nested(MAX_DEPTH + 1)).contains("limit of 100"));
        assert!(Request::decode(wrap_in_envelope(&json!({"method": "m", "args": "\"[".repeat(500)}))).is_ok());
    }

    #[test]
    fn a_malformed_message_is_refused_without_being_quoted() {
        for body in [
            b"".to_vec(),
            b"\xff".to_vec(),
            b"\"hunter\"".to_vec(),
            wrap_in_envelope(&json!("hunter")),
            wrap_in_envelope(&json!({})),
        ] {
            let text = refusal(body);
            assert!(text.starts_with("malformed message") && !text.contains("hunter"), "{text}");
        }
    }
}
