//! Checks of haproxy, its group and the operator's templates.

use anyhow::Context;
use nix::unistd::Group;

use super::{Report, Verdict};
use crate::haproxy::capabilities::{Capabilities, Version};
use crate::haproxy::config::{RenderOptions, Renderer};
use crate::settings::Haproxy;
use crate::supervise::find_program;

pub fn check(report: &mut Report, settings: &Haproxy) {
    let found = find_program(&settings.binary)
        .with_context(|| format!("cannot find {}", settings.binary.display()))
        .and_then(|binary| Ok((Capabilities::detect(&binary)?, binary)));
    let (capabilities, binary) = match found {
        Ok(found) => found,
        Err(cause) => {
            let remedy = format!("install haproxy {} or later, or set [haproxy] binary", Version::OLDEST);
            return report.add("haproxy", Verdict::failure(cause, remedy));
        }
    };
    report.add("haproxy", features(capabilities));

    if !Group::from_name(&settings.user_group).is_ok_and(|group| group.is_some()) {
        let cause = format!("there is no group {} to run it in", settings.user_group);
        report.add("haproxy", Verdict::failure(cause, "add the group, or set [haproxy] user_group"));
    }
    if let Some(directory) = &settings.template_dir {
        let checked = Renderer::new(RenderOptions::from_settings(settings, capabilities))
            .and_then(|renderer| renderer.check_overrides(&binary));
        let failure = |cause| Verdict::failure(cause, "correct the template, or take it out of [haproxy] template_dir");
        report.add("templates", checked.map_or_else(failure, |()| Verdict::ok(directory.display())));
    }
}

fn features(haproxy: Capabilities) -> Verdict {
    let lacks: Vec<_> = [
        (haproxy.tls, "TLS"),
        (haproxy.prometheus, "PROMETHEUS listeners"),
        (haproxy.dynamic_servers(), "adding and removing members without a reload"),
        (haproxy.idle_close_on_response(), "reloads that spare idle keep-alive connections"),
        (haproxy.balance_hash(), "SOURCE_IP_PORT"),
    ]
    .into_iter()
    .filter_map(|(has, what)| (!has).then_some(what))
    .collect();
    let version = haproxy.version;
    if !lacks.is_empty() {
        let remedy = "install haproxy 2.6 or later, built with OpenSSL and the Prometheus exporter";
        Verdict::warning(format!("version {version} lacks {}", lacks.join("; ")), remedy)
    } else if haproxy.dynamic_cookies() {
        Verdict::ok(format!("version {version}"))
    } else {
        Verdict::ok(format!("version {version}; before 3.0, adding a member to an HTTP_COOKIE pool needs a reload"))
    }
}
