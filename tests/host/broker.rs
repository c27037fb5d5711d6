//! The Neutron mode against a real RabbitMQ. `tests/neutron` has the real neutron-server.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::*;

const TOPIC: &str = "n-lbaasv2_agent";
const OWN_QUEUE: &str = "n-lbaasv2_agent.here";

/// One test, because the broker takes longer to start than any part takes to run.
#[test]
fn the_agent_works_through_every_kind_of_broker_and_outlasts_its_faults() {
    isolated(|_| {
        let pki = Pki::new();
        pki.create("broker", "-CA ca.crt -CAkey ca.key -subj /CN=broker -addext subjectAltName=IP:127.0.0.1");
        pki.create("stranger", "-subj /CN=stranger -addext basicConstraints=critical,CA:true");
        pki.issue("agent");
        let path = |file| pki.path(file).display().to_string();
        let broker = Broker::start(&format!(
            "{}listeners.ssl.1 = 0.0.0.0:5671\nssl_options.cacertfile = {}\nssl_options.certfile = {}\n\
             ssl_options.keyfile = {}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true",
            Broker::ACCOUNT,
            path("ca.crt"),
            path("broker.crt"),
            path("broker.key"),
        ));

        let agent = start(&["127.0.0.1:1", "127.0.0.1"], "");
        agent.wait_for_log("the broker has no queue for n-lbaasv2-plugin");
        let plugin = Plugin::start();
        every_queue_is_consumed_and_bad_messages_are_dropped(&agent, &plugin);
        deleted_queues_come_back(&agent, &broker, &plugin);
        a_blocked_broker_is_waited_for(&agent, &broker, &plugin);
        assert!(!agent.log().contains("hunter"));
        drop(agent);

        a_wrong_password_is_named_and_not_shown();
        tls_follows_the_options(&pki, &plugin);
        queue_kinds_follow_the_options(&broker, &plugin);
        the_nameless_exchange_serves(&plugin);
        a_silent_broker_is_left_for_the_next(&plugin);
    });
}

#[test]
fn the_defaults_work_on_a_broker_that_refuses_transient_queues() {
    isolated(|_| {
        let broker = Broker::start_newest(Broker::ACCOUNT);
        let plugin = Plugin::start();
        let agent = start(&["127.0.0.1"], "");
        every_queue_is_consumed_and_bad_messages_are_dropped(&agent, &plugin);
        assert!(!agent.log().contains("cannot use the broker"));
        assert!(queues(&broker).contains(&format!("{OWN_QUEUE}\tquorum\ttrue")));
        drop(agent);
        // Its second start finds its own queues, which is no cause for a warning.
        let agent = start_after_a_cast(&broker, &plugin, "");
        assert!(!agent.log().contains("WARN  using"));
        plugin.delete_queue(OWN_QUEUE);
        agent.wait_for_log(&format!("queue {OWN_QUEUE} was deleted"));
        assert_works(&agent, &plugin);
        drop(agent);

        for (options, expected) in [
            ("amqp_auto_delete = true\nrabbit_ha_queues = true", "classic\ttrue"),
            (UNLIMITED_QUORUM, r#"{"x-delivery-limit",-1}"#),
        ] {
            [OWN_QUEUE, TOPIC].into_iter().for_each(|queue| plugin.delete_queue(queue));
            let agent = start(&["127.0.0.1"], options);
            assert_works(&agent, &plugin);
            let queues = queues(&broker);
            assert!(queues.lines().any(|line| line.starts_with(OWN_QUEUE) && line.contains(expected)), "{queues}");
        }
    });
}

const UNLIMITED_QUORUM: &str = "rabbit_quorum_queue = true\nrabbit_transient_quorum_queue = true\n\
                                rabbit_quorum_delivery_limit = -1\nrabbit_quorum_max_memory_length = -1";

fn queues(broker: &Broker) -> String {
    broker.control("list_queues --vhost cloud/1 name type durable arguments")
}

/// Starts an agent, which must act on a cast that was sent while none ran.
fn start_after_a_cast(broker: &Broker, plugin: &Plugin, rabbit: &str) -> Agent {
    wait_for("the last agent to be gone", || !broker.control("list_consumers --vhost cloud/1").contains(OWN_QUEUE));
    let (id, cast) = new_cast();
    plugin.publish("neutron", OWN_QUEUE, &cast);
    let agent = start(&["127.0.0.1"], rabbit);
    wait_for("a fetch after the cast that waited", || has_fetched(plugin, &id));
    agent
}

/// A cast about a load balancer that no other names.
fn new_cast() -> (String, Vec<u8>) {
    static CASTS: AtomicUsize = AtomicUsize::new(0);
    let id = format!("lb{}", CASTS.fetch_add(1, Ordering::Relaxed));
    let cast = seal(&json!({"method": "update_loadbalancer", "args": {"loadbalancer": {"id": id}}}));
    (id, cast)
}

fn has_fetched(plugin: &Plugin, id: &str) -> bool {
    plugin.calls().iter().any(|call| call["args"]["loadbalancer_id"] == id)
}

/// `rabbit` is the text of `[oslo_messaging_rabbit]`.
fn start(addresses: &[&str], rabbit: &str) -> Agent {
    let hosts: Vec<_> = addresses.iter().map(|address| Broker::host(address)).collect();
    start_with(&format!("rabbit://{}/{}", hosts.join(","), Broker::VHOST), rabbit)
}

fn start_with(transport_url: &str, rabbit: &str) -> Agent {
    let agent = Agent::new(&format!(
        "host = here\ninterface_driver = linuxbridge\ndebug = true\ntransport_url = {transport_url}\n\
         rpc_response_timeout = 15\n\
         [oslo_messaging_rabbit]\nrabbit_retry_interval = 0.1\nrabbit_interval_max = 0.5\n{rabbit}"
    ));
    let mut command = Command::new(BINARY);
    command.arg("--config-file").arg(&agent.config).arg("--state-dir").arg(&agent.state);
    // The system trusts what a test puts there, and nothing else.
    command.env("SSL_CERT_FILE", system_authorities());
    agent.spawn(command);
    agent
}

fn system_authorities() -> String {
    format!("{SCRATCH}/authorities.pem")
}

/// A call of the agent's is answered, and a cast to it leads to a fetch.
#[track_caller]
fn assert_works(agent: &Agent, plugin: &Plugin) {
    eventually("a resync", || agent.cli(&["resync"]).ok());
    assert_hears(plugin, "neutron", OWN_QUEUE);
}

/// The cast is repeated, because one that is sent while the queue is missing is lost.
#[track_caller]
fn assert_hears(plugin: &Plugin, exchange: &str, routing_key: &str) {
    let (id, cast) = new_cast();
    wait_for(&format!("a fetch after a cast to {routing_key}"), || {
        plugin.publish(exchange, routing_key, &cast);
        has_fetched(plugin, &id)
    });
}

fn every_queue_is_consumed_and_bad_messages_are_dropped(agent: &Agent, plugin: &Plugin) {
    assert_works(agent, plugin);
    let deep = format!(r#"{{"oslo.version": "2.0", "oslo.message": "{}"}}"#, "[".repeat(100_000));
    for (body, complaint) in [
        (b"\xff".to_vec(), "dropped a malformed message"),
        (deep.into_bytes(), "nests deeper than the limit"),
        (seal(&json!({"method": "reboot"})), "there is no such method"),
    ] {
        plugin.publish("neutron", OWN_QUEUE, &body);
        agent.wait_for_log(complaint);
    }
    assert_hears(plugin, "neutron", TOPIC);
    assert_hears(plugin, &format!("{TOPIC}_fanout"), TOPIC);
}

fn deleted_queues_come_back(agent: &Agent, broker: &Broker, plugin: &Plugin) {
    let listings = || plugin.calls().iter().filter(|call| call["method"] == "get_ready_devices").count();
    let reply_queue = || plugin.calls().last().unwrap()["_reply_q"].as_str().unwrap().to_owned();
    for queue in [None, Some(OWN_QUEUE)] {
        let (before, old_replies) = (listings(), reply_queue());
        let queue = queue.unwrap_or(&old_replies);
        broker.control(&format!("delete_queue --vhost cloud/1 {queue}"));
        agent.wait_for_log(&format!("queue {queue} was deleted"));
        wait_for("a resync of the agent's own accord", || listings() > before && reply_queue() != old_replies);
        assert_works(agent, plugin);
    }
}

fn a_blocked_broker_is_waited_for(agent: &Agent, broker: &Broker, plugin: &Plugin) {
    broker.control("set_vm_memory_high_watermark 0");
    // The broker tells only those who publish.
    wait_for("the agent to be blocked", || {
        signal(agent.pid(), nix::sys::signal::Signal::SIGHUP);
        agent.log().contains("accepts no messages")
    });
    broker.control("set_vm_memory_high_watermark 0.9");
    agent.wait_for_log("accepts messages again");
    assert_works(agent, plugin);
}

fn a_wrong_password_is_named_and_not_shown() {
    let agent = start_with("rabbit://nobody:hunter3@127.0.0.1/", "");
    agent.wait_for_log("check the user, password and vhost in transport_url");
    assert!(!agent.log().contains("hunter"));
}

fn tls_follows_the_options(pki: &Pki, plugin: &Plugin) {
    let path = |file| pki.path(file).display().to_string();
    let client = format!("ssl = true\nssl_cert_file = {}\nssl_key_file = {}", path("agent.crt"), path("agent.key"));
    let trusting = |authority| format!("{client}\nssl_ca_file = {}", path(authority));

    assert_works(&start(&["127.0.0.1:5671"], &trusting("ca.crt")), plugin);
    // What the file holds is trusted, also without its root.
    assert_works(&start(&["127.0.0.1:5671"], &trusting("broker.crt")), plugin);
    start(&["127.0.0.1:5671"], &trusting("stranger.crt")).wait_for_log("ssl_ca_file must hold");
    start(&["127.0.0.2:5671"], &trusting("ca.crt")).wait_for_log("see ssl_enforce_hostname_verification");
    let any_name = trusting("ca.crt") + "\nssl_enforce_hostname_verification = false";
    assert_works(&start(&["127.0.0.2:5671"], &any_name), plugin);
    let any_name_but_a_stranger = trusting("stranger.crt") + "\nssl_enforce_hostname_verification = false";
    start(&["127.0.0.2:5671"], &any_name_but_a_stranger).wait_for_log("ssl_ca_file must hold");

    let unknown = start(&["127.0.0.1:5671"], &client);
    let remedy = "set [oslo_messaging_rabbit] ssl_ca_file to the authority that signed it";
    unknown.wait_for_log(remedy);
    let doctor = unknown.cli(&["doctor", "neutron", "--config-file", unknown.config.to_str().unwrap()]);
    assert!(doctor.code == Some(1) && doctor.stdout.contains(remedy), "{doctor:?}");
    assert!(!unknown.log().contains("connected to the broker"));
    std::fs::copy(pki.path("ca.crt"), system_authorities()).unwrap();
    assert_works(&unknown, plugin);
    start(&["127.0.0.2:5671"], &client).wait_for_log("see ssl_enforce_hostname_verification");
    // The file replaces the system's authorities.
    start(&["127.0.0.1:5671"], &trusting("stranger.crt")).wait_for_log("ssl_ca_file must hold");
}

/// Each agent first meets the queues of the one before, with a cast in them.
fn queue_kinds_follow_the_options(broker: &Broker, plugin: &Plugin) {
    // The Python agent and this one take each other's queues.
    plugin.declare_as_python("neutron", OWN_QUEUE);
    for (options, blamed, own_queue, reply_queue) in [
        ("amqp_durable_queues = true", "amqp_durable_queues or rabbit_quorum_queue", "classic\ttrue", "classic\tfalse"),
        (UNLIMITED_QUORUM, "rabbit_quorum_", "quorum\ttrue", "quorum\ttrue"),
        ("", "amqp_durable_queues or rabbit_quorum_queue", "classic\tfalse", "classic\tfalse"),
    ] {
        let agent = start_after_a_cast(broker, plugin, options);
        agent.wait_for_log(&format!("using queue {OWN_QUEUE} as it is, although [oslo_messaging_rabbit] {blamed}"));
        agent.kill();
        [OWN_QUEUE, TOPIC].into_iter().for_each(|queue| plugin.delete_queue(queue));
        let agent = start(&["127.0.0.1"], options);
        assert_works(&agent, plugin);
        let replies = plugin.calls().last().unwrap()["_reply_q"].as_str().unwrap().to_owned();
        let queues = queues(broker);
        for expected in [format!("{OWN_QUEUE}\t{own_queue}"), format!("{replies}\t{reply_queue}")] {
            assert!(queues.contains(&expected), "{expected} is not in {queues}");
        }
    }
}

fn the_nameless_exchange_serves(plugin: &Plugin) {
    let agent = start(&["127.0.0.1"], "[DEFAULT]\ncontrol_exchange =");
    eventually("a resync", || agent.cli(&["resync"]).ok());
    assert_hears(plugin, "", OWN_QUEUE);
}

fn a_silent_broker_is_left_for_the_next(plugin: &Plugin) {
    sh("nft 'add table ip cut; add chain ip cut wire { type filter hook input priority 0; }'");
    let agent = start(&["127.0.0.2", "127.0.0.3"], "heartbeat_timeout_threshold = 2");
    assert_works(&agent, plugin);
    let in_use = || {
        let log = agent.log();
        log.rsplit_once("connected to the broker at ").unwrap().1.split(':').next().unwrap().to_owned()
    };
    let cut = in_use();
    sh(&format!("nft add rule ip cut wire ip daddr {cut} drop; nft add rule ip cut wire ip saddr {cut} drop"));
    wait_for("the agent to move", || in_use() != cut);
    assert_works(&agent, plugin);
}
