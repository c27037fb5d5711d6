//! Checks of haproxy, its users and the operator's templates.

use anyhow::Context;

use super::{Diagnosis, Report};
use crate::haproxy::capabilities::{Capabilities, OLDEST};
use crate::haproxy::config::Renderer;
use crate::haproxy::users::Users;
use crate::settings::Haproxy;
use crate::supervise::find_program;

pub fn check(report: &mut Report, settings: &Haproxy) {
    let found = find_program(&settings.binary)
        .with_context(|| format!("cannot find {}", settings.binary.display()))
        .and_then(|binary| Ok((Capabilities::detect(&binary)?, binary)));
    let (capabilities, binary) = match found {
        Ok(found) => found,
        Err(cause) => {
            let remedy = format!("install haproxy {OLDEST} or later, or set [haproxy] binary");
            return report.add("haproxy", Diagnosis::failure(cause, remedy));
        }
    };
    report.add("haproxy", features(capabilities));

    if let Err(cause) = Users::new(settings).and_then(|users| users.check_range()) {
        report.add("haproxy", Diagnosis::failure(cause, "correct the setting, or the host's groups and uids"));
    }
    if let Some(directory) = &settings.template_dir {
        let checked = Renderer::new(settings, capabilities).and_then(|renderer| renderer.check_overrides(&binary));
        let failure =
            |cause| Diagnosis::failure(cause, "correct the template, or take it out of [haproxy] template_dir");
        report.add("templates", checked.map_or_else(failure, |()| Diagnosis::ok(directory.display())));
    }
}

fn features(haproxy: Capabilities) -> Diagnosis {
    let lacks: Vec<_> = [
        (haproxy.tls, "TLS"),
        (haproxy.prometheus, "PROMETHEUS listeners"),
        (haproxy.dynamic_servers(), "adding and removing members without a reload"),
        (haproxy.balance_hash(), "SOURCE_IP_PORT"),
    ]
    .into_iter()
    .filter_map(|(has, what)| (!has).then_some(what))
    .collect();
    let version = haproxy.version;
    if !lacks.is_empty() {
        let remedy = "install haproxy 2.6 or later, built with OpenSSL and the Prometheus exporter";
        Diagnosis::warning(format!("version {version} lacks {}", lacks.join("; ")), remedy)
    } else if haproxy.dynamic_cookies() {
        Diagnosis::ok(format!("version {version}"))
    } else {
        Diagnosis::ok(format!("version {version}; before 3.0, adding a member to an HTTP_COOKIE pool needs a reload"))
    }
}
