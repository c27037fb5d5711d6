//! Metrics, alert rules and the dashboard, as a real Prometheus sees them.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::*;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring");

/// The result of a query, which must be valid.
fn query(expression: &str) -> Vec<Value> {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "127.0.0.1:9090/api/v1/query", "--data-urlencode", &format!("query={expression}")]);
    let answer: Value = serde_json::from_str(&run(&mut curl).ok().unwrap()).unwrap();
    answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}")).clone()
}

#[track_caller]
fn wait_for_data(expression: &str) {
    wait_for(expression, || !query(expression).is_empty());
}

#[test]
fn prometheus_reads_the_metrics_and_every_rule_and_panel_has_data() {
    isolated(|host| {
        let _a = host.http_member("a", "192.0.2.21:8000");
        let agent = Agent::start("metrics_address = 127.0.0.1:9876");
        let monitor = "    healthmonitor: {type: TCP, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 3}\n";
        agent.apply("web", &(http_balancer("192.0.2.10", &["192.0.2.21"]) + "name: \"a \\\"b\\\" \\\\ {c}\\n\"\n"));
        agent.apply("dead", &(http_balancer("192.0.2.11", &["192.0.2.100"]) + monitor));
        sh(&format!(
            "cd {}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=soon \
             -keyout key -out crt; cat key crt >soon.pem",
            agent.files.display()
        ));
        let tls = "TERMINATED_HTTPS, default_tls_container_ref: soon.pem,";
        agent.apply("tls", &http_balancer("192.0.2.12", &[]).replacen("HTTP,", tls, 1));
        agent.refuse("broken", "vip_address: [");
        host.client.members_answering("192.0.2.10:80", 3);
        assert_eq!(sh("curl -fsS 127.0.0.1:9876/healthz"), "ok\n");

        // In the Neutron mode, with nothing at the broker's address.
        let neutron = Agent::new(
            "metrics_address = 127.0.0.1:9877\ninterface_driver = linuxbridge\nrpc_response_timeout = 0.2\n\
             transport_url = rabbit://127.0.0.1:5672/\n[agent]\nreport_interval = 0.5",
        );
        let mut command = Command::new(BINARY);
        command.arg("--config-file").arg(&neutron.config).arg("--state-dir").arg(&neutron.state);
        neutron.spawn(command);
        let health = || try_sh("curl -s -w '%{http_code}' 127.0.0.1:9877/healthz").stdout;
        wait_for_eq("its health", health, "the broker is unreachable or blocked\n503");

        // Two instances that cannot hear each other, and of which the second has taken over.
        let nodes = ["a", "b"].map(|name| Node::start(name, "metrics_address = 0.0.0.0:9876"));
        let pair = http_balancer("192.0.2.13", &["192.0.2.21"])
            + "instances: [{host: a, address: 192.0.2.31}, {host: b, address: 192.0.2.32}]";
        for (node, part) in nodes.iter().zip(1..) {
            node.agent.apply("pair", &pair);
            let pid = node.agent.beside.unwrap();
            sh(&format!(
                "ip link add mgmt{part} up type veth peer mgmt netns {pid}; ip address add 10.0.{part}.1/24 dev mgmt{part}"
            ));
            node.machine.sh(&format!("ip link set mgmt up; ip address add 10.0.{part}.2/24 dev mgmt"));
        }
        nodes[0].cut("br-lb");

        let config = format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 500ms}}
rule_files: [{MONITORING}/alerts.yml]
scrape_configs:
  - job_name: lbaas-agent
    static_configs: [{{targets: ['127.0.0.1:9876', '127.0.0.1:9877', '127.0.0.1:9878', '10.0.1.2:9876', '10.0.2.2:9876']}}]"
        );
        fs::write(format!("{SCRATCH}/prometheus.yml"), config).unwrap();
        let mut prometheus = Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:9090"])
            .arg("--log.level=warn")
            .current_dir(SCRATCH)
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        eventually("Prometheus to be ready", || try_sh("curl -fsS 127.0.0.1:9090/-/ready").ok());

        for fact in [
            r#"lbaas_listener_connections_total{lb_id="web", listener="HTTP:80"} == 3"#,
            r#"lbaas_member_connections_total{lb_id="web", member="192.0.2.21:8000"} == 3"#,
            r#"lbaas_listener_response_bytes_total{lb_id="web"} > lbaas_listener_request_bytes_total"#,
            r#"lbaas_load_balancer_status{status="ONLINE", vip="192.0.2.10", name=`a "b" \ {c}\n`}"#,
            r#"lbaas_changes_total{method="start"} == 3"#,
            r#"ALERTS{alertname="LbaasAgentDown", instance="127.0.0.1:9878"}"#,
            r#"ALERTS{alertname="LbaasBrokerUnusable", instance="127.0.0.1:9877"}"#,
            r#"ALERTS{alertname="LbaasChangeNotServed", lb_id="broken"}"#,
            r#"ALERTS{alertname="LbaasListenerDown", lb_id="dead"}"#,
            r#"ALERTS{alertname="LbaasTwoActiveInstances", lb_id="pair", vip="192.0.2.13"}"#,
            r#"ALERTS{alertname="LbaasNoStandby", lb_id="pair"}"#,
            r#"lbaas_load_balancer_role{lb_id="web", role="active"}"#,
            r#"lbaas_load_balancer_takeovers_total{instance="10.0.2.2:9876"} >= 1"#,
            r#"lbaas_peer_role{peer="a", peer_address="192.0.2.31", role="unknown"}"#,
            r#"ALERTS{alertname="LbaasMemberDown", member="192.0.2.100:8000"}"#,
            r#"ALERTS{alertname="LbaasCertificateExpiring", lb_id="tls"}"#,
        ] {
            wait_for_data(fact);
        }
        assert_eq!(query(r#"ALERTS{lb_id="web"}"#), [Value::Null; 0]);

        // The rules that cannot fire within a test must at least read series that exist.
        let rules = fs::read_to_string(format!("{MONITORING}/alerts.yml")).unwrap();
        let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("lbaas_")).for_each(wait_for_data);

        let dashboard = fs::read_to_string(format!("{MONITORING}/dashboard.json")).unwrap();
        let dashboard = dashboard.replace("$instance", ".+").replace("$lb_id", ".+").replace("$__rate_interval", "5m");
        let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
        for panel in dashboard["panels"].as_array().unwrap() {
            for target in panel["targets"].as_array().unwrap() {
                wait_for_data(target["expr"].as_str().unwrap());
            }
        }
        for variable in dashboard["templating"]["list"].as_array().unwrap().iter().filter(|it| it["type"] == "query") {
            let arguments =
                variable["query"].as_str().unwrap().trim_start_matches("label_values(").trim_end_matches(')');
            let (series, label) = arguments.rsplit_once(", ").unwrap();
            wait_for(arguments, || query(series).iter().any(|found| found["metric"][label].is_string()));
        }
        prometheus.kill().unwrap();
        prometheus.wait().unwrap();
    });
}
