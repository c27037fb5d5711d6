//! The stream from ovsdb-server, against serde_json's reading of the same bytes in one piece.
#![no_main]

#[path = "../../src/net/ovs/framing.rs"]
mod framing;

use framing::Framer;
use serde_json::{Deserializer, Value};

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let read = |size: usize| {
        let mut framer = Framer::default();
        let parts = stream.chunks(size).map(|part| framer.feed(part).ok());
        parts.collect::<Option<Vec<_>>>().map(|parts| parts.concat())
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(1));
    assert_eq!(whole, read(7));
    assert!(whole.iter().flatten().all(Value::is_object));

    let objects = Deserializer::from_slice(stream).into_iter::<Value>().collect::<Result<Vec<_>, _>>();
    if let Some(objects) = objects.ok().filter(|values| values.iter().all(Value::is_object)) {
        assert_eq!(whole, Some(objects));
    }
});
