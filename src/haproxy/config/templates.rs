//! The embedded templates, and an operator's additions to them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};

const BUILT_IN: [(&str, &str); 14] = [
    ("global.j2", include_str!("../../../templates/global.j2")),
    ("defaults.j2", include_str!("../../../templates/defaults.j2")),
    ("peers.j2", include_str!("../../../templates/peers.j2")),
    ("frontend.j2", include_str!("../../../templates/frontend.j2")),
    ("headers.j2", include_str!("../../../templates/headers.j2")),
    ("policies.j2", include_str!("../../../templates/policies.j2")),
    ("forgeries.j2", include_str!("../../../templates/forgeries.j2")),
    ("request.j2", include_str!("../../../templates/request.j2")),
    ("shortcut.j2", include_str!("../../../templates/shortcut.j2")),
    ("lookup.j2", include_str!("../../../templates/lookup.j2")),
    ("verdict.j2", include_str!("../../../templates/verdict.j2")),
    ("readings.j2", include_str!("../../../templates/readings.j2")),
    ("https.j2", include_str!("../../../templates/https.j2")),
    ("backend.j2", include_str!("../../../templates/backend.j2")),
];

/// Each adds lines to the sections of its kind. It replaces nothing, so it stays valid across upgrades.
const OVERRIDES: [&str; 4] = ["global.j2", "defaults.j2", "frontend.j2", "backend.j2"];

pub fn load(override_dir: Option<&Path>) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment
        .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?);
    for (name, source) in BUILT_IN {
        environment.add_template(name, source)?;
    }
    if let Some(directory) = override_dir {
        add_overrides(&mut environment, directory)
            .with_context(|| format!("cannot use the templates in {}", directory.display()))?;
    }
    Ok(environment)
}

fn add_overrides(environment: &mut Environment, directory: &Path) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') || name.ends_with('~') || name.starts_with("README") {
            continue;
        }
        ensure!(OVERRIDES.contains(&name.as_str()), "{name} would have no effect; use {}", OVERRIDES.join(", "));
        let text = fs::read_to_string(entry.path()).with_context(|| format!("cannot read {name}"))?;
        // The last line must end, or it would run into the next of ours.
        let source: String = text.trim_start_matches('\u{feff}').lines().map(|line| format!("{line}\n")).collect();
        environment.add_template_owned(format!("override/{name}"), source)?;
    }
    Ok(())
}

/// What an operator's lines leave possible.
#[derive(Clone, Copy)]
pub struct Leeway {
    /// Nothing replaces a client's address, so each request can be held against `allowed_cidrs`.
    pub knows_the_client: bool,
    /// Nothing limits variables, so no entry of a table of policies can be dropped unseen.
    pub has_room_for_entries: bool,
}

impl Leeway {
    pub fn of(environment: &Environment) -> Self {
        let lacks = |words| environment.templates().all(|(_, template)| !template.source().contains(words));
        let knows_the_client = ["expect-proxy", "expect-netscaler-cip", "set-src"].into_iter().all(lacks);
        Self { knows_the_client, has_room_for_entries: lacks("tune.vars.") }
    }
}
