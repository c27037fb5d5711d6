//! How long an idle flow is kept.
//!
//! Each flow holds one of the 64,512 source ports towards its member, and a place in a table whose size only the host
//! can set. The kernel's idle times use those up at 2,000 new flows a second, so a busy listener's flows get shorter
//! ones. A flow's idle time can be chosen only at its first packet.
//!
//! Once a flow has ended, its port may go to another client, who would get a late answer to the first. So each time is
//! as long as the ports allow, and none is shorter than a DNS client waits: beyond that, new flows are dropped instead.

use serde_json::{Value, json};

use super::Ruleset;
use super::json::{Family, ct, goto, is, leave, remember};
use crate::udp::inventory::TABLE;

/// Above so many new flows a second, they are kept for so many seconds. The busiest comes first. 10,000 a second hold
/// 50,000 ports. To leave those for a surge, no step has more than about 12,000 flows that are older than 5 s.
const STEPS: [(u32, u32); 5] = [(6000, 5), (4000, 7), (2000, 8), (1200, 11), (BUSY_RATE, 15)];
const BUSY_RATE: u32 = 500;
/// So many flows may come at once without making a listener busy.
const BURST: u32 = 2000;
/// A busy listener shortens all of its flows, not just the excess: clients that reuse their ports would renew the
/// long ones without end.
const BUSY_SECONDS: u32 = 2;
/// A client that has opened no flow for this long is not what makes a listener busy, and keeps the kernel's times.
const QUIET_SECONDS: u32 = 3;
/// Bounds the flows that are spared in that way.
const SPARED_CLIENTS: u32 = 512;

fn policy(seconds: u32) -> String {
    format!("idle_{seconds}")
}

pub fn policies() -> impl Iterator<Item = String> {
    STEPS.into_iter().map(|(_, seconds)| policy(seconds))
}

/// Makes the policies. It is in nft's own language, because nft 1.0 loses their times when it reads JSON.
pub fn script() -> String {
    let add = |(_, seconds)| {
        let times = format!("policy = {{ unreplied: {seconds}, replied: {seconds} }}");
        format!("add ct timeout inet {TABLE} {} {{ protocol udp; {times}; }}\n", policy(seconds))
    };
    format!("add table inet {TABLE}\n{}", STEPS.map(add).concat())
}

impl Ruleset {
    /// The chain for the first packet of each of a listener's flows.
    pub(super) fn lifetime(&mut self, port: u16, families: &[Family]) -> String {
        let (mut gauges, mut choices) = (Vec::new(), Vec::new());
        for (rate, seconds) in STEPS {
            let busy = self.listeners_above(rate);
            let is_over = json!({ "limit": { "rate": rate, "per": "second", "burst": BURST, "inv": true } });
            gauges.push(vec![is_over, remember(&busy, ct("mark"), BUSY_SECONDS)]);
            let shorten = self.shortening(json!({ "ct timeout": policy(seconds) }), families);
            choices.push(vec![is(ct("mark"), busy), goto(&shorten)]);
        }
        self.chain(&format!("lifetime_{port}"), [gauges, choices].concat())
    }

    /// The set of the listeners that are at any of the steps.
    pub(super) fn busy_listeners(&mut self) -> String {
        self.listeners_above(BUSY_RATE)
    }

    fn listeners_above(&mut self, rate: u32) -> String {
        self.set(&format!("busy_{rate}"), json!({ "type": "mark" }))
    }

    fn shortening(&mut self, shorten: Value, families: &[Family]) -> String {
        let mut rules = Vec::new();
        for family in families {
            // An expired client takes up room until it is collected.
            let shape = json!({ "type": family.address_type(), "size": SPARED_CLIENTS, "gc-interval": QUIET_SECONDS });
            let recent = self.set(&format!("recent_{}", family.protocol()), shape);
            let note = || remember(&recent, family.field("saddr"), QUIET_SECONDS);
            rules.push(vec![is(family.field("saddr"), &recent), note(), shorten.clone(), leave()]);
            // Noting a client fails, and ends the rule, while the set is full.
            rules.push(vec![note(), leave()]);
        }
        rules.push(vec![shorten]);
        self.chain("shorten", rules)
    }
}
