//! What haproxy prints, and its configuration read back. Every parser gets each input.
#![no_main]

#[path = "../../src/haproxy/capabilities.rs"]
mod capabilities;
#[path = "../../src/haproxy/carry.rs"]
mod carry;
#[path = "../../src/haproxy/layout.rs"]
mod layout;
#[path = "../../src/haproxy/runtime.rs"]
mod runtime;
#[path = "../../src/haproxy/stats.rs"]
mod stats;
#[path = "../../src/store/socket.rs"]
mod store;

use carry::StickTable;
use layout::Layout;
use model::{Member, Persistence, Pool, PoolProtocol};

/// Stand-ins for the little that the parsers use of the model.
mod model {
    pub type Id = String;

    pub enum PerRequest {
        Neither,
        Data,
        Both,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Counters {
        pub active_connections: u64,
        pub total_connections: u64,
        pub bytes_in: u64,
        pub bytes_out: u64,
        pub request_errors: u64,
    }

    pub struct Pool {
        pub protocol: PoolProtocol,
        pub persistence: Option<Persistence>,
        pub members: Vec<Member>,
    }

    pub struct Member {
        pub id: Id,
    }

    #[derive(PartialEq)]
    pub enum PoolProtocol {
        Http,
        Udp,
    }

    pub enum Persistence {
        SourceIp {},
        AppCookie(()),
    }
}

/// The same for the renderer.
mod config {
    pub mod names {
        pub const AGENT_SOCKET: &str = "";
        pub const STATS_SOCKET: &str = "";

        pub fn pool_of(backend: &str) -> &str {
            backend
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    capabilities::Capabilities::from_build_report(text);
    let _ = runtime::Info::parse(text);

    // Clients choose a table's keys, which must add no word or line to a map or to a command.
    let table = StickTable::parse(text);
    for persistence in [Persistence::SourceIp {}, Persistence::AppCookie(())] {
        let members = vec![Member { id: "m1".into() }];
        let pool = Pool { protocol: PoolProtocol::Http, persistence: Some(persistence), members };
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || ".:".contains(c));
        let has_words = |line: &str, count| line.split(' ').all(is_word) && line.split(' ').count() == count;
        assert!(table.map(text, &pool).lines().all(|line| has_words(line, 2)));
        assert!(table.amendments("file", text, &pool).iter().all(|command| has_words(command, 5)));
    }

    // Statistics and a configuration meet in the state file, so an input may hold both.
    let (stats, layout) = (stats::Stats::parse(text), Layout::parse(text));
    assert!(layout.resembles(&layout));
    layout.global("maxconn");
    let states = carry::server_states(&layout, Some(&stats.servers), |_| false, &Default::default());
    assert!(states.file.lines().count() <= 1 + layout.servers.len());
});
