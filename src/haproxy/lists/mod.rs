//! Editing the lists of a running haproxy: CIDRs, plain policies and certificates. No I/O.
//!
//! After each step, every request is judged as the old list says or as the new one does, and every name that has a
//! certificate in both has one.

mod certificates;
mod edit;
mod patterns;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::edit::{Edit, Loaded};
use super::capabilities::Capabilities;
use super::config::names::{EVERY_ADDRESS, LIST_DIRECTORY, List, ListKind, OPEN_CIDR_LISTS};

/// The content of a file that the old or the new configuration names, unless it is missing or has been edited.
pub type Read<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq, Eq)]
pub struct Refill {
    pub list: List,
    pub edits: Vec<Edit>,
}

/// The lists in which two configurations differ, each with its old and its new file. An open listener has no file.
#[derive(Default)]
pub struct Differences<'a>(BTreeMap<List, [Option<&'a str>; 2]>);

impl<'a> Differences<'a> {
    /// Whether the lines differ in nothing but the file of a list, which is then noted.
    pub fn explain(&mut self, old: &'a str, new: &'a str) -> bool {
        let Some((old, new)) = Mention::parse(old).zip(Mention::parse(new)) else { return false };
        self.0.insert(new.list, [old.file, new.file]);
        (old.list, old.rest) == (new.list, new.rest)
    }

    /// The edits, or the reason why it takes a reload.
    pub fn plan(self, read: Read, capabilities: &Capabilities) -> Result<Vec<Refill>, String> {
        // Between the two, a client that only one list admits could have what only the other's policies allow.
        let has_new_policies = |list: &&List| self.0.contains_key(&List { kind: ListKind::Policies, ..**list });
        if let Some(List { port, .. }) = self.0.keys().filter(|it| it.kind == ListKind::Cidrs).find(has_new_policies) {
            return Err(format!("the listener on port {port} has other policies and other allowed_cidrs at once"));
        }
        let content = |file: Option<&str>| match file {
            Some(file) => read(file).ok_or_else(|| format!("{file} was deleted or edited")),
            None => Ok(EVERY_ADDRESS.join("\n")),
        };
        let refill = |(list, [old, new]): (List, [Option<&str>; 2])| {
            let (old, new) = (content(old)?, content(new)?);
            let edits = match list.kind {
                ListKind::Cidrs => patterns::of_cidrs(&old, &new)?,
                ListKind::Policies => patterns::of_policies(&old, &new)?,
                ListKind::Certificates if capabilities.dynamic_certificates() => certificates::plan(&old, &new, read)?,
                ListKind::Certificates => {
                    return Err(format!("haproxy {} cannot change a certificate while it runs", capabilities.version));
                }
            };
            Ok(Refill { list, edits })
        };
        self.0.into_iter().map(refill).collect()
    }
}

/// A line that names a list.
struct Mention<'a> {
    list: List,
    file: Option<&'a str>,
    rest: [&'a str; 2],
}

impl<'a> Mention<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        const CIDRS: &str = "acl allowed_cidrs.client src ";
        /// No tenant's text is on these lines.
        const STARTS: [&str; 4] = [
            "bind ",
            "http-request set-var(req.route) ",
            "http-request set-var(req.minds) ",
            "http-request set-var(req.entry) ",
        ];

        let (file, rest) = if let Some(patterns) = line.strip_prefix(CIDRS) {
            if let Some(open) = patterns.strip_prefix("-u ") {
                let number: u32 = open.split(' ').next()?.parse().ok()?;
                let list = List { port: number.checked_sub(OPEN_CIDR_LISTS)?.try_into().ok()?, kind: ListKind::Cidrs };
                return Some(Self { list, file: None, rest: [CIDRS, ""] });
            }
            (patterns.strip_prefix("-f ")?, [CIDRS, ""])
        } else {
            STARTS.iter().find(|start| line.starts_with(*start))?;
            let (before, from) = line.split_at(line.find(&format!("{LIST_DIRECTORY}/"))?);
            let (file, after) = from.split_at(from.find([' ', ')'])?);
            (file, [before, after])
        };
        Some(Self { list: list_of(file)?, file: Some(file), rest })
    }
}

fn list_of(file: &str) -> Option<List> {
    let (port, rest) = file.strip_prefix(LIST_DIRECTORY)?.strip_prefix('/')?.split_once('.')?;
    let mut kinds = [ListKind::Certificates, ListKind::Policies, ListKind::Cidrs].into_iter();
    Some(List { port: port.parse().ok()?, kind: kinds.find(|kind| rest.starts_with(&format!("{kind}.")))? })
}
