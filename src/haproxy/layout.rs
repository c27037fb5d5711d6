//! A configuration file read back: its servers, and everything else as text.
//!
//! Comparing texts rather than models needs no stored state, sees what an operator's templates add, and treats a
//! feature added later as a reason to reload.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::model::Id;

#[derive(Debug, Default)]
pub struct Layout<'a> {
    pub sections: Vec<Section<'a>>,
    pub servers: BTreeMap<Target, Server>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Section<'a> {
    /// Such as `backend web`.
    pub header: &'a str,
    /// Without servers and comments.
    pub lines: Vec<&'a str>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{backend}/{name}")]
pub struct Target {
    pub backend: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Server {
    pub address: String,
    pub weight: u16,
    pub disabled: bool,
    /// The remaining words, unquoted.
    pub options: Vec<String>,
}

impl<'a> Layout<'a> {
    pub fn parse(config: &'a str) -> Self {
        let mut layout = Self::default();
        for raw in config.lines() {
            let line = raw.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let Some(section) = layout.sections.last_mut().filter(|_| !opens_section(line)) else {
                layout.sections.push(Section { header: line, lines: Vec::new() });
                continue;
            };
            match section.header.strip_prefix("backend ").zip(Server::parse(line)) {
                Some((backend, (name, server))) => {
                    layout.servers.insert(Target { backend: backend.trim().to_owned(), name }, server);
                }
                None => section.lines.push(line),
            }
        }
        layout
    }

    /// Disables the members that the agent's own probes found dead. The configuration file does not record those.
    pub fn withholding(mut self, members: &BTreeSet<Id>) -> Self {
        let names: BTreeSet<&str> = members.iter().map(|id| &**id).collect();
        for (target, server) in &mut self.servers {
            server.disabled |= names.contains(&*target.name);
        }
        self
    }

    /// The value of a setting in the `global` section.
    pub fn global(&self, name: &str) -> Option<&'a str> {
        let global = self.sections.iter().filter(|section| section.header == "global");
        global.flat_map(|section| &section.lines).find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
    }

    pub fn frontends(&self) -> BTreeSet<&'a str> {
        self.listeners().map(|(name, _)| name).collect()
    }

    pub fn listeners(&self) -> impl Iterator<Item = (&'a str, &Section<'a>)> {
        self.sections.iter().filter_map(|section| Some((section.header.strip_prefix("frontend ")?, section)))
    }

    pub fn http_ports(&self) -> BTreeMap<String, u16> {
        let port = |line: &&str| line.strip_prefix("bind ")?.split(' ').next()?.rsplit(':').next()?.parse().ok();
        let http = self.listeners().filter(|(_, section)| section.lines.contains(&"mode http"));
        http.filter_map(|(name, section)| Some((name.to_owned(), section.lines.iter().find_map(port)?))).collect()
    }

    /// Whether two backends have a server at the same address and port.
    pub fn shares_an_endpoint(&self) -> bool {
        let mut seen = BTreeSet::new();
        self.servers.values().any(|server| !seen.insert(server.endpoint()))
    }

    /// Whether this file, which the Python agent wrote, has the same listeners and enabled members as `ours`.
    pub fn resembles(&self, ours: &Layout) -> bool {
        let backends: BTreeSet<_> = ours.sections.iter().filter_map(|s| s.header.strip_prefix("backend ")).collect();
        let members = |layout: &Layout| -> BTreeSet<_> {
            let enabled = layout.servers.iter().filter(|(at, s)| !s.disabled && backends.contains(&*at.backend));
            enabled.map(|(at, s)| (at.name.clone(), s.endpoint(), s.weight, s.has("check"), s.has("cookie"))).collect()
        };
        self.frontends() == ours.frontends() && members(self) == members(ours)
    }
}

impl<'a> Section<'a> {
    /// Whether a frontend may send traffic there. One that looks its backends up may send it anywhere.
    pub fn may_use(&self, backend: &str) -> bool {
        let named = |line: &&'a str| line.strip_prefix("use_backend ").or(line.strip_prefix("default_backend "));
        let mut names = self.lines.iter().filter_map(named).filter_map(|rest| rest.split(' ').next());
        names.any(|name| name == backend || name.starts_with("%["))
    }
}

fn opens_section(line: &str) -> bool {
    const KINDS: [&str; 7] = ["global", "defaults", "frontend", "backend", "listen", "peers", "ring"];
    line.split_ascii_whitespace().next().is_some_and(|word| KINDS.contains(&word))
}

impl Server {
    /// `None` for any other line, and for a server line that cannot be repeated on the runtime socket.
    fn parse(line: &str) -> Option<(String, Self)> {
        let mut words = words(line.strip_prefix("server ")?)?.into_iter();
        let name = words.next()?;
        let mut server = Self { address: words.next()?, weight: 1, ..Self::default() };
        while let Some(word) = words.next() {
            match &*word {
                "weight" => server.weight = words.next()?.parse().ok()?,
                "disabled" => server.disabled = true,
                // Its value is a member's id, which must not be taken for a keyword even if it is `disabled`.
                "cookie" => server.options.extend([word, words.next()?]),
                _ => server.options.push(word),
            }
        }
        Some((name, server))
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|word| word == option)
    }

    /// haproxy takes a server that is disabled for one that is marked down.
    pub fn loses_connections_if_disabled(&self) -> bool {
        self.follows("on-marked-down", "shutdown-sessions")
    }

    pub fn has_checks_that_close_connections(&self) -> bool {
        self.loses_connections_if_disabled() || self.follows("on-marked-up", "shutdown-backup-sessions")
    }

    fn follows(&self, option: &str, value: &str) -> bool {
        self.options.windows(2).any(|pair| pair == [option, value])
    }

    /// Whether traffic goes to the same place in the same way. A check's options come last.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        fn transport(server: &Server) -> impl Iterator<Item = &String> {
            let is_first = |word: &&String| *word == "ssl" || word.starts_with("send-proxy");
            server.options.iter().skip_while(move |word| !is_first(word)).take_while(|word| *word != "check")
        }
        self.endpoint() == other.endpoint() && transport(self).eq(transport(other))
    }

    pub fn offers_http2(&self) -> bool {
        self.options.windows(2).any(|pair| pair[0] == "alpn" && pair[1].split(',').any(|protocol| protocol == "h2"))
    }

    pub fn number(&self, option: &str) -> Option<u32> {
        self.options.windows(2).find_map(|pair| pair[1].parse().ok().filter(|_| pair[0] == option))
    }

    /// haproxy takes an IPv6 address with or without brackets and a family prefix.
    pub fn endpoint(&self) -> Option<SocketAddr> {
        let (host, port) = self.address.rsplit('@').next()?.rsplit_once(':')?;
        Some((host.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, port.parse().ok()?).into())
    }
}

/// Splits a line as haproxy does. `None` if it uses an environment variable, or an escape such as `\x20`.
fn words(line: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (Some('"'), '$') => return None,
            (None | Some('"'), '\\') => {
                word.get_or_insert_default().push(characters.next().filter(|next| " #\\'\"".contains(*next))?);
            }
            (None, '\'' | '"') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, '#') => break,
            (None, ' ' | '\t') => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

/// Spares reading the rest, which may be megabytes.
pub fn global_section(config: &str) -> &str {
    config.split("\ndefaults").next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_lines_are_unquoted_or_left_as_text() {
        let layout = Layout::parse(concat!(
            "backend web\n",
            "  server a [2001:db8::1]:80 weight 3 cookie disabled ca-file '/a b'\\''c' # note\n",
            "  server b 192.0.2.1:80 source \"$ADDRESS\"\n",
        ));
        let servers: Vec<_> = layout.servers.values().collect();
        assert_eq!(servers.len(), 1);
        assert_eq!(servers[0].options, ["cookie", "disabled", "ca-file", "/a b'c"]);
        assert_eq!((servers[0].weight, servers[0].disabled), (3, false));
        assert_eq!(servers[0].endpoint(), "[2001:db8::1]:80".parse().ok());
        assert_eq!(layout.sections[0].lines, ["server b 192.0.2.1:80 source \"$ADDRESS\""]);
    }

    #[test]
    fn another_style_resembles_ours_until_a_listener_or_member_differs() {
        let ours = Layout::parse(
            "frontend l\n bind [::1]:80\nbackend p\n server a [::2]:80 id 7 weight 2 check\n server b [::3]:80 disabled",
        );
        let theirs = "frontend l\n bind ::1:80\nbackend p\n server a ::2:80 weight 2 check inter 1s\n\
                      backend unused\n server c ::4:80";
        assert!(Layout::parse(theirs).resembles(&ours));
        for (from, to) in [("frontend l", "frontend m"), ("weight 2", "weight 1"), (" check", ""), ("2:80", "2:81")] {
            assert!(!Layout::parse(&theirs.replace(from, to)).resembles(&ours), "{from}");
        }
    }
}
