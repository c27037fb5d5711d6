//! Checks of the broker and of the server behind it.

use super::{Diagnosis, Report, counted};
use crate::oslo::{CERTIFICATE_REFUSED, Error, Transport};
use crate::settings::Settings;
use crate::source::neutron::{Dialect, ask_server};

pub async fn check(report: &mut Report, settings: &Settings, dialect: Option<Dialect>, held: usize) {
    let transport = match Transport::connect(&settings.messaging) {
        Ok(transport) => transport,
        Err(cause) => {
            return report
                .add("broker", Diagnosis::failure(cause, "copy transport_url and the TLS options from the server"));
        }
    };
    match transport.first_attempt().await {
        Ok(broker) => report.add("broker", Diagnosis::ok(broker)),
        Err(cause) => {
            let remedy = match cause.contains(CERTIFICATE_REFUSED) {
                true => "give the broker a current certificate for its name, and put its authority in ssl_ca_file",
                false => {
                    "see that RabbitMQ runs, and that transport_url and [oslo_messaging_rabbit] match the server's"
                }
            };
            return report.add("broker", Diagnosis::failure(cause, remedy));
        }
    }
    if let Some(dialect) = dialect {
        let listed = ask_server(&transport, settings, dialect).await;
        report.add("server", server(listed, &settings.agent.host, held));
    }
}

/// The server lists nothing for a host that it does not know, just as for an idle one, and asking more directly would
/// register the host. So only a host that holds load balancers can be found unknown.
fn server(listed: Result<usize, Error>, host: &str, held: usize) -> Diagnosis {
    match listed {
        Err(cause) => Diagnosis::failure(
            cause,
            "see that neutron-server runs, with this mode's LBaaS plugin and its haproxy driver",
        ),
        Ok(0) if held > 0 => Diagnosis::failure(
            format!("it lists nothing for the host {host}, which holds {}", counted(held, "load balancer")),
            "set `host` to this agent's name in `openstack network agent list`, and see that it is enabled there",
        ),
        Ok(listed) => Diagnosis::ok(format!("it lists {} for the host {host}", counted(listed, "load balancer"))),
    }
}
