//! From one `crt-list` to another.

use std::collections::BTreeSet;

use super::{Edit, Read};
use crate::haproxy::config::names::TLS_DIRECTORY;
use crate::model::PrivateKey;

/// A command and what follows it must fit haproxy's buffer, less the part that is kept for rewriting headers.
const LONGEST_PAYLOAD: usize = 15_000;
/// haproxy serves nobody while it loads one.
const MOST_CERTIFICATES: usize = 100;

/// A name has its new certificate before it loses the old one, and so never gets the default by mistake.
pub fn plan(old: &str, new: &str, read: Read) -> Result<Vec<Edit>, String> {
    let fitting = |payload: String| {
        let fits = payload.len() <= LONGEST_PAYLOAD;
        fits.then_some(payload).ok_or("a certificate is too large for haproxy's runtime socket")
    };
    let pem = |name: &str| -> Result<_, String> {
        let content = read(&format!("{TLS_DIRECTORY}/{name}")).ok_or_else(|| format!("{name} is missing"))?;
        Ok(PrivateKey(fitting(content)?))
    };
    let [(old_default, old), (new_default, new)] = [old, new].map(|list| {
        let mut lines = list.lines();
        (lines.next().unwrap_or_default(), BTreeSet::from_iter(lines))
    });
    let [old_files, new_files] = [&old, &new].map(|lines| BTreeSet::from_iter(lines.iter().map(|line| file(line))));
    if new_files.difference(&old_files).count() > MOST_CERTIFICATES {
        return Err("too many certificates changed at once".to_owned());
    }

    let mut edits = Vec::new();
    for &name in new_files.difference(&old_files) {
        let store = Some(name.to_owned());
        edits.extend([
            Edit::NewStore(name.into()),
            Edit::FillStore(store.clone(), pem(name)?),
            Edit::CommitStore(store),
        ]);
    }
    for &line in new.difference(&old) {
        edits.push(Edit::AddLine(fitting(line.into())?));
    }
    if old_default != new_default {
        edits.extend([Edit::FillStore(None, pem(file(new_default))?), Edit::CommitStore(None)]);
    }
    edits.extend(old.difference(&new).map(|&line| Edit::DeleteLine(line.into())));
    edits.extend(old_files.difference(&new_files).map(|&name| Edit::DeleteStore(name.into())));
    Ok(edits)
}

fn file(line: &str) -> &str {
    line.split(' ').next().unwrap_or_default()
}
