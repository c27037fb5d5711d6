//! A private RabbitMQ, and a stand-in for the server at its other end.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, ExchangeKind};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::{SCRATCH, eventually, run};

const NEWEST: &str = "/var/cache/lbaas-agent-tests/rabbitmq-newest";
const V1_PLUGIN_TOPIC: &str = "n-lbaas-plugin";
const PLUGIN_TOPIC: &str = "n-lbaasv2-plugin";

/// Listens on port 5672 of every address of the test's namespace.
pub struct Broker {
    process: Child,
    is_newest: bool,
}

impl Broker {
    /// `conf` is added to its `rabbitmq.conf`.
    pub fn start(conf: &str) -> Self {
        Self::launch(conf, false)
    }

    /// 4.3 or later, from `scripts/fetch-rabbitmq`. It refuses transient queues, which Debian's build by itself does not.
    pub fn start_newest(conf: &str) -> Self {
        Self::launch(&format!("deprecated_features.permit.transient_nonexcl_queues = false\n{conf}"), true)
    }

    fn launch(conf: &str, is_newest: bool) -> Self {
        fs::create_dir_all(format!("{SCRATCH}/rabbitmq")).unwrap();
        fs::write(format!("{SCRATCH}/rabbitmq/rabbitmq.conf"), format!("listeners.tcp.1 = 0.0.0.0:5672\n{conf}\n"))
            .unwrap();
        let log = File::create(format!("{SCRATCH}/rabbitmq/log")).unwrap();
        let mut server = command("rabbitmq-server", is_newest);
        server.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let mut broker = Self { process: server.spawn().expect("RabbitMQ, which `make test` fetches"), is_newest };
        // It starts in seconds, but a loaded machine has taken longer than `PATIENCE`. The runner's own limit applies.
        while TcpStream::connect("127.0.0.1:5672").is_err() {
            assert_eq!(broker.process.try_wait().unwrap(), None, "the broker has ended");
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        broker
    }

    /// `transport_url` for one address of this broker. The user, the password and the vhost need escapes.
    pub fn host(address: &str) -> String {
        format!("lb%40aas:hunter%2C%2F2@{address}")
    }

    pub const VHOST: &str = "cloud%2F1";
    /// For `start`: the account that `host` and `VHOST` name.
    pub const ACCOUNT: &str = "default_user = lb@aas\ndefault_pass = hunter,/2\ndefault_vhost = cloud/1\n";

    #[track_caller]
    pub fn control(&self, arguments: &str) -> String {
        run(command("rabbitmqctl", self.is_newest).arg("--quiet").args(arguments.split(' '))).ok().unwrap()
    }
}

impl Drop for Broker {
    /// The broker itself ends with the test's namespaces.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the broker\n{}", fs::read_to_string(format!("{SCRATCH}/rabbitmq/log")).unwrap_or_default());
        }
    }
}

/// Debian's wrappers on PATH would switch to the machine's own account and directories.
fn command(program: &str, is_newest: bool) -> Command {
    let home = format!("{SCRATCH}/rabbitmq");
    let mut command = Command::new(if is_newest { NEWEST.into() } else { format!("/usr/lib/rabbitmq/bin/{program}") });
    command.args(is_newest.then_some(program));
    command.current_dir(&home).env("HOME", &home).env("LC_ALL", "C.UTF-8").envs([
        ("RABBITMQ_NODENAME", "rabbit@localhost"),
        ("RABBITMQ_CONF_ENV_FILE", "/dev/null"),
        ("RABBITMQ_CONFIG_FILE", &format!("{home}/rabbitmq.conf")),
        ("RABBITMQ_ENABLED_PLUGINS_FILE", &format!("{home}/plugins")),
        ("RABBITMQ_MNESIA_BASE", &home),
        ("RABBITMQ_LOG_BASE", &home),
        ("RABBITMQ_LOGS", "-"),
        ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "+sbwt none +sbwtdcpu none +sbwtdio none"),
    ]);
    command
}

/// Records an agent's messages on a broker that has `Broker::ACCOUNT`, and answers its calls.
pub struct Plugin {
    channel: Channel,
    calls: Arc<Mutex<Vec<Value>>>,
    runtime: Runtime,
}

impl Plugin {
    /// A neutron-server that has no load balancers.
    pub fn start() -> Self {
        Self::listen("neutron", ExchangeKind::Topic, PLUGIN_TOPIC, answer)
    }

    /// An LBaaS v1 server, whose replies `answer` makes.
    pub fn of_v1(answer: impl Fn(&Value) -> Value + Send + 'static) -> Self {
        Self::listen("neutron", ExchangeKind::Topic, V1_PLUGIN_TOPIC, answer)
    }

    /// The Octavia provider, whose hosts send only casts.
    pub fn as_provider() -> Self {
        Self::listen("haproxy_ns_controllers_fanout", ExchangeKind::Fanout, "haproxy_ns_controllers", answer)
    }

    fn listen(
        exchange: &str,
        kind: ExchangeKind,
        topic: &str,
        answer: impl Fn(&Value) -> Value + Send + 'static,
    ) -> Self {
        let replies_by_exchange = topic == V1_PLUGIN_TOPIC;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let url = format!("amqp://{}/{}", Broker::host("127.0.0.1"), Broker::VHOST);
        let connection = eventually("a connection", || runtime.block_on(Connection::connect(&url, Default::default())));
        let set_up = async {
            let channel = connection.create_channel().await?;
            channel.exchange_declare(exchange.into(), kind, Default::default(), Default::default()).await?;
            let topic = || topic.into();
            channel.queue_declare(topic(), QueueDeclareOptions::durable(), Default::default()).await?;
            channel.queue_bind(topic(), exchange.into(), topic(), Default::default(), Default::default()).await?;
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let consumer = channel.basic_consume(topic(), topic(), options, Default::default()).await?;
            lapin::Result::Ok((channel, consumer))
        };
        let (channel, mut consumer) = runtime.block_on(set_up).unwrap();
        let calls = Arc::<Mutex<Vec<Value>>>::default();
        let record = calls.clone();
        runtime.spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let envelope: Value = serde_json::from_slice(&delivery.data).unwrap();
                let call: Value = serde_json::from_str(envelope["oslo.message"].as_str().unwrap()).unwrap();
                record.lock().push(call.clone());
                if let Some(queue) = call["_reply_q"].as_str() {
                    let mut reply = answer(&call);
                    reply["_msg_id"] = call["_msg_id"].clone();
                    // An exchange that has gone with its agent would close the channel.
                    let Ok(channel) = connection.create_channel().await else { break };
                    publish(&channel, if replies_by_exchange { queue } else { "" }, queue, &seal(&reply)).await;
                    drop(channel.close(200, "".into()).await);
                }
            }
        });
        Self { channel, calls, runtime }
    }

    pub fn stop(self) {
        self.runtime.block_on(self.channel.close(200, "".into())).unwrap();
    }

    pub fn calls(&self) -> Vec<Value> {
        self.calls.lock().clone()
    }

    pub fn publish(&self, exchange: &str, routing_key: &str, body: &[u8]) {
        self.runtime.block_on(publish(&self.channel, exchange, routing_key, body));
    }

    /// Declares a queue of `exchange` as oslo does by default, which must match if it exists.
    pub fn declare_as_python(&self, exchange: &str, name: &str) {
        let declare = async {
            self.channel.queue_declare(name.into(), Default::default(), Default::default()).await?;
            let (options, arguments) = Default::default();
            self.channel.queue_bind(name.into(), exchange.into(), name.into(), options, arguments).await
        };
        self.runtime.block_on(declare).unwrap();
    }

    pub fn delete_queue(&self, name: &str) {
        self.runtime.block_on(self.channel.queue_delete(name.into(), Default::default())).unwrap();
    }
}

/// A message in oslo's envelope.
pub fn seal(message: &Value) -> Vec<u8> {
    json!({"oslo.version": "2.0", "oslo.message": message.to_string()}).to_string().into_bytes()
}

fn answer(call: &Value) -> Value {
    let (key, value) = match call["method"].as_str().unwrap() {
        "report_state" => ("result", json!("alive")),
        "get_ready_devices" => ("result", json!([])),
        _ => ("failure", json!({"class": "EntityNotFound", "message": "not found"}).to_string().into()),
    };
    json!({key: value, "ending": true})
}

async fn publish(channel: &Channel, exchange: &str, routing_key: &str, body: &[u8]) {
    let (options, properties) = Default::default();
    channel.basic_publish(exchange.into(), routing_key.into(), options, body, properties).await.unwrap();
}
