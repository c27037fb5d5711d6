//! Making the edits to a running haproxy's lists.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result, ensure};
use tracing::debug;

use crate::haproxy::config::names::ListKind;
use crate::haproxy::lists::{Edit, Loaded, Refill};
use crate::haproxy::runtime::Session;

pub async fn run(session: &mut Session, refills: &[Refill]) -> Result<()> {
    let mut catalogues = BTreeMap::new();
    for Refill { list, edits } in refills {
        let catalogue = match catalogues.entry(list.kind) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(session.ask(Loaded::question(list.kind)).await?),
        };
        let mut loaded = Loaded::find(*list, catalogue).with_context(|| format!("haproxy has no list {list}"))?;
        if list.kind == ListKind::Certificates {
            loaded.note_lines(&session.ask(&format!("show ssl crt-list -n {}", loaded.name)).await?);
        }
        let command = |edit: &Edit| edit.command(&loaded).with_context(|| format!("haproxy's list {list} differs"));
        for group in edits.chunk_by(|a, b| a.success().is_none() && b.success().is_none()) {
            let (reply, has_succeeded);
            if let Some(words) = group[0].success() {
                reply = session.ask(&command(&group[0])?).await?;
                has_succeeded = reply.contains(words);
            } else {
                reply = session.tell(&group.iter().map(command).collect::<Result<Vec<_>>>()?).await?;
                has_succeeded = reply.is_empty();
            }
            let complaint = reply.lines().map(|line| line.trim_start_matches(['+', ' '])).next();
            ensure!(has_succeeded, "haproxy refused to edit its list {list}: {}", complaint.unwrap_or_default());
        }
        debug!("made {} edits to the list {list}", edits.len());
    }
    Ok(())
}
