//! The ways in which members read one path, as haproxy's samples.
//!
//! Members agree on a plain path. Any other is judged by its usual reading, and then by each of the others.

use serde::Serialize;

use super::quote::{self, regsub};

/// Stands for `%2F` in the reading where that does not end a segment. It is no longer, so no buffer can overflow.
pub const ESCAPED_SLASH: &str = "%01";

/// How far one run of `..` is followed. A path that climbs further is refused.
const DEEPEST_CLIMB: usize = 4;

#[derive(Serialize)]
pub struct Reading {
    decoded: String,
    /// The same, with the escapes left in that cannot change the path's structure or spell a plain character.
    escaped: String,
    /// It may choose a pool for a request that the readings before it left to the fallback.
    may_choose: bool,
    /// It may lead to the fallback although a reading before it chose a pool. Any may if the path has no parameter.
    may_abstain: bool,
}

/// The usual reading first. `minds_parameters` says that a rule looks for a `;`.
pub fn all(minds_parameters: bool) -> Vec<Reading> {
    let climb = regsub(r"/(?!\.\./)[^/]++/\.\.(?=/)", "", "g");
    let resolve = format!("{},{}", regsub(r"/(?:\.?/)++", "/", "g"), vec![climb; DEEPEST_CLIMB].join(","));
    let backslashes = regsub(r"\\", "/", "g");
    // No path with a `#` of its own gets this far.
    let hide = regsub("%(?!2[d-f]|3[0-9]|[46][1-9a-f]|[57][0-9a]|5[cf]|7e)", "#", "gi");
    let decode_plain = format!("{hide},url_dec,{}", regsub("#", "%", "g"));
    let reading = |before: &str, after: &str| Reading {
        decoded: quote::word(&format!("{before},url_dec,{after}")),
        escaped: quote::word(&format!("{before},{decode_plain},{after}")),
        may_choose: true,
        may_abstain: true,
    };
    let as_written = quote::word(&format!("path,{},url_dec", regsub("%2f", ESCAPED_SLASH, "gi")));
    let without_parameters = format!("path,{}", regsub(";[^/]*+", "", "g"));
    let trim = regsub(r"(?<![.\s])[.\s]++\z", "", "");
    let without_host = format!("path,{}", regsub(r"^[/\\]{2,}+[^/\\]++(?=[/\\].)", "", ""));
    vec![
        // nginx and most other servers.
        reading("path", &resolve),
        // Frameworks that route by the segments as they are written.
        Reading { decoded: as_written, escaped: "path".to_owned(), may_choose: true, may_abstain: true },
        // Java's servlet containers, to which `/admin;.png` is no picture.
        Reading { may_abstain: minds_parameters, ..reading(&without_parameters, &resolve) },
        // Servers on Windows, and in part caddy.
        reading("path", &format!("{backslashes},{resolve},{trim}")),
        // Programs that parse the target as a URL, in which `//a/b` has the host `a`.
        Reading { may_choose: false, ..reading(&without_host, &format!("{backslashes},{resolve}")) },
    ]
}
