//! What the other tests take for granted about their surroundings.

use std::path::Path;

use crate::support::*;

#[test]
fn members_answer_until_stopped_and_orphans_are_reaped() {
    isolated(|host| {
        for (ip, port) in [("192.0.2.21", 8000), ("[2001:db8::21]", 8001)] {
            let address = &format!("{ip}:{port}");
            let http = host.http_member("a", address);
            let reply = host.client.try_get(address, "/x", &["X-Test: 1"]).unwrap();
            assert_eq!((reply.member(), reply.request().header("x-test")), ("a", Some("1")));
            http.set_healthy(false);
            assert_eq!(host.client.get(address, "/").status, 503);
            assert_eq!(http.take_requests().len(), 2);
            http.stop();
            assert!(host.client.connect(address).is_err());

            let _tcp = host.tcp_member("b", address);
            let mut connection = host.client.connect(address).unwrap();
            assert_eq!([connection.read_line().unwrap(), connection.echo("hello").unwrap()], ["b", "hello"]);

            let udp = host.udp_member("c", address);
            let flow = host.client.udp_flow(address);
            assert_eq!(eventually("an answer", || flow.ask()), "c");
            udp.stop();
            assert!(flow.ask().is_err());
        }

        let orphan = sh("sleep 600 >/dev/null 2>&1 & echo $!");
        signal(orphan.trim().parse().unwrap(), nix::sys::signal::SIGKILL);
        wait_for("the orphan to be reaped", || !Path::new("/proc").join(orphan.trim()).exists());
        assert!(Path::new("/sys/class/net/br-lb").exists());
    });
}
