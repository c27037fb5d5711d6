//! Cuts, kills and changes at random.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::endurance::setting;

fn random_file(rng: &mut Rng) -> String {
    let mut fields = json!({"instances": instances(&["a", "b"], &[])});
    if rng.u8(..4) == 0 {
        fields["instances"][rng.usize(..2)]["address"] = json!("192.0.2.33");
    }
    if rng.bool() {
        fields["additional_vips"] = json!([{"ip_address": "192.0.2.9"}]);
    }
    if rng.bool() {
        fields["listeners"] =
            json!([listener("HTTP", 80, "web", json!({"timeout_client_data": rng.u32(10_000..20_000)}))]);
    }
    web(&[], fields)
}

#[test]
fn random_changes_and_kills_and_cuts_end_with_exactly_one_active_side() {
    isolated(|host| {
        let (_members, all) = (members(host), nodes::<2>(""));
        let seed = setting("ENDURANCE_SEED", 1);
        let mut rng = Rng::with_seed(seed);
        serve(&all.each_ref(), &web(&["a", "b"], json!({})));
        for round in 0..setting("ENDURANCE_ROUNDS", 3) {
            for _ in 0..12 {
                let (node, action) = (&all[rng.usize(..2)], rng.u8(..9));
                println!("seed {seed}, round {round}: action {action} on {}", node.name);
                match action {
                    0 => node.cut("br-lb"),
                    1 => node.heal("br-lb"),
                    2 => kill_all(node, "keepalived"),
                    3 => kill_all(node, "haproxy"),
                    4 => drop(node.agent.cli(&["drain", "--timeout", "0"])),
                    5 => {
                        node.agent.kill();
                        node.agent.launch();
                    }
                    _ => node.agent.write(WEB, &random_file(&mut rng)),
                }
                // This chooses the moment of the next; nothing depends on what is done by then.
                sleep(Duration::from_millis(2u64.pow(rng.u32(..11))));
            }
            let last = random_file(&mut rng);
            for node in &all {
                node.heal("br-lb");
                node.agent.cli(&["drain", "--cancel"]).ok().unwrap();
                node.agent.write(WEB, &last);
            }
            all.iter().for_each(|node| drop(node.agent.wait_until_applied(WEB)));
            let active = settled(WEB, &all.each_ref());
            wait_for_holder(host, &all[active], &[&all[1 - active]]);
            for node in &all {
                let counts = || ["keepalived", "haproxy"].map(|name| node.inside(WEB).processes(name).len());
                wait_for_eq("its processes", counts, [2, 1]);
            }
        }
    });
}
