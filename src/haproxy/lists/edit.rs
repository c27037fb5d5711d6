//! Edits as commands.

use std::collections::BTreeMap;

use super::list_of;
use crate::haproxy::config::names::{List, ListKind, OPEN_CIDR_LISTS, TLS_DIRECTORY};
use crate::model::PrivateKey;

/// A *store* is a certificate and its key in haproxy's memory, under the name of its file. `None` is the default's.
#[derive(Debug, PartialEq, Eq)]
pub enum Edit {
    AddCidr(String),
    DeleteCidr(String),
    AddEntry(String, String),
    SetEntry(String, String),
    DeleteEntry(String),
    /// Returns once each thread has finished the rules that it was running.
    AwaitThreads,
    NewStore(String),
    FillStore(Option<String>, PrivateKey),
    CommitStore(Option<String>),
    DeleteStore(String),
    AddLine(String),
    DeleteLine(String),
}

/// What a process calls a list. That is the file which it loaded as it started, whatever has changed since.
#[derive(Default)]
pub struct Loaded {
    pub name: String,
    default_store: String,
    /// The lines of a `crt-list`, each with what `del ssl crt-list` calls it.
    lines: BTreeMap<String, String>,
}

impl Loaded {
    /// The command that names all lists of a kind.
    pub fn question(kind: ListKind) -> &'static str {
        match kind {
            ListKind::Cidrs => "show acl",
            ListKind::Policies => "show map",
            ListKind::Certificates => "show ssl crt-list",
        }
    }

    /// Finds the list in the reply to that.
    pub fn find(list: List, reply: &str) -> Option<Self> {
        let mut names = reply.lines().filter_map(|line| line.split(['(', ')']).nth(1).or(Some(line)));
        let open = || (list.kind == ListKind::Cidrs).then(|| format!("#{}", OPEN_CIDR_LISTS + u32::from(list.port)));
        let name = names.find(|name| list_of(name) == Some(list)).map(str::to_owned).or_else(open)?;
        Some(Self { name, ..Self::default() })
    }

    /// Reads the reply to `show ssl crt-list -n`, whose lines are `STORE:NUMBER FILTERS`.
    pub fn note_lines(&mut self, reply: &str) {
        for (place, line) in reply.lines().filter(|line| !line.starts_with('#')).enumerate() {
            let Some((entry, filters)) = line.split_once(' ') else { continue };
            let store = entry.split(':').next().unwrap_or_default();
            if place == 0 {
                store.clone_into(&mut self.default_store);
            }
            self.lines.insert(format!("{store} {}", filters.trim()), entry.to_owned());
        }
    }
}

impl Edit {
    /// It may hold a private key, after its first line. `None` if the process lacks what is to be deleted.
    pub fn command(&self, Loaded { name: list, default_store, lines }: &Loaded) -> Option<String> {
        let path = |name: &String| format!("{TLS_DIRECTORY}/{name}");
        let store = |name: &Option<String>| name.as_ref().map_or_else(|| default_store.clone(), path);
        Some(match self {
            Self::AddCidr(cidr) => format!("add acl {list} {cidr}"),
            Self::DeleteCidr(cidr) => format!("del acl {list} {cidr}"),
            Self::AddEntry(key, entry) => format!("add map {list} {key} {entry}"),
            Self::SetEntry(key, entry) => format!("set map {list} {key} {entry}"),
            Self::DeleteEntry(key) => format!("del map {list} {key}"),
            // haproxy holds its other threads between tasks while it looks for this session, which it never finds.
            Self::AwaitThreads => "show sess 0x1".to_owned(),
            Self::NewStore(name) => format!("new ssl cert {}", path(name)),
            Self::FillStore(name, pem) => format!("set ssl cert {} <<\n{}\n", store(name), pem.0.trim_end()),
            Self::CommitStore(name) => format!("commit ssl cert {}", store(name)),
            Self::DeleteStore(name) => format!("del ssl cert {}", path(name)),
            Self::AddLine(line) => format!("add ssl crt-list {list} <<\n{line}\n"),
            Self::DeleteLine(line) => format!("del ssl crt-list {list} {}", lines.get(&path(line))?),
        })
    }

    /// Words in the reply when it succeeds. `None` if there is no reply then.
    pub fn success(&self) -> Option<&'static str> {
        match self {
            Self::AddCidr(_) | Self::DeleteCidr(_) | Self::AddEntry(..) | Self::SetEntry(..) | Self::DeleteEntry(_) => {
                None
            }
            Self::AwaitThreads => Some("not found"),
            Self::NewStore(_) => Some("New empty certificate store"),
            Self::FillStore(..) => Some("Transaction created for certificate"),
            Self::CommitStore(_) | Self::AddLine(_) => Some("Success!"),
            Self::DeleteStore(_) => Some("' deleted!"),
            Self::DeleteLine(_) => Some("' deleted in crtlist"),
        }
    }
}
