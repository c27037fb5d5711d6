//! Splits a stream into JSON-RPC messages, which follow each other with nothing between them. Pure.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const LONGEST_MESSAGE: usize = 16 << 20;

#[derive(Default)]
pub struct Framer {
    partial: Vec<u8>,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Framer {
    /// The messages that these bytes complete. Each byte is scanned once, however the stream is cut.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Vec<Value>> {
        let mut messages = Vec::new();
        for &byte in bytes {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'"' if self.depth > 0 => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => {}
                b'{' => self.depth += 1,
                _ if self.depth == 0 && byte.is_ascii_whitespace() => continue,
                _ if self.depth == 0 => bail!("it does not speak JSON-RPC"),
                b'}' => self.depth -= 1,
                _ => {}
            }
            self.partial.push(byte);
            if self.depth == 0 {
                let message = std::mem::take(&mut self.partial);
                messages.push(serde_json::from_slice(&message).context("it sent malformed JSON")?);
            }
        }
        ensure!(self.partial.len() <= LONGEST_MESSAGE, "it sent a message of more than {LONGEST_MESSAGE} bytes");
        Ok(messages)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn other_protocols_and_endless_messages_are_refused() {
        assert!(Framer::default().feed(b"HTTP/1.1 400").is_err());
        assert!(Framer::default().feed(b"{]}").is_err());
        let mut framer = Framer { partial: vec![b' '; LONGEST_MESSAGE], depth: 1, ..Framer::default() };
        assert!(framer.feed(b" ").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_cut(
            texts in prop::collection::vec(r#"[{}\[\]"\\ aé\n]{0,8}"#, 0..5),
            cut in 1..40usize,
        ) {
            let sent: Vec<Value> = texts.iter().map(|text| json!({ "id": text, "result": [{ text: {} }] })).collect();
            let stream: String = sent.iter().map(|message| format!("{message}{}", "\n".repeat(cut % 2))).collect();
            let mut framer = Framer::default();
            let received: Vec<_> = stream.as_bytes().chunks(cut).flat_map(|part| framer.feed(part).unwrap()).collect();
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn noise_gives_an_error_or_objects(noise in r#"[{}\[\]"\\:,1 ]{0,30}"#) {
            let messages = Framer::default().feed(noise.as_bytes()).unwrap_or_default();
            prop_assert!(messages.iter().all(Value::is_object));
        }
    }
}
