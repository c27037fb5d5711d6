//! Listeners, policies and rules.

use super::{Converter, Route, format};
use crate::model::{Action, Id, Kind, Label, Line, Listener, Policy, Rule, Timeouts};

impl Converter<'_> {
    pub(super) fn listener(&mut self, at: &Route, file: &format::Listener) -> Option<Listener> {
        let (protocol, port) = (file.protocol.0, file.protocol_port.0);
        let id = self.identify(Kind::Listener, at, &format!("{protocol}_{port}").to_lowercase())?;
        let connection_limit = file.connection_limit.filter(|limit| *limit != -1).and_then(|limit| {
            let remedy = "write a number of connections, or -1 for no limit";
            let limit = i32::try_from(limit).ok().and_then(|limit| u32::try_from(limit).ok());
            limit.or_else(|| self.refuse(&at.field("connection_limit"), "is out of range", remedy))
        });
        let mut allowed_cidrs: Vec<_> = file.allowed_cidrs.iter().map(|cidr| cidr.0.0).collect();
        allowed_cidrs.sort();
        allowed_cidrs.dedup();
        let usual = Timeouts::default();
        Some(Listener {
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            protocol,
            port,
            connection_limit,
            default_pool: file.default_pool.as_ref().and_then(|name| self.pool_named(&at.field("default_pool"), name)),
            allowed_cidrs,
            timeouts: Timeouts {
                client_data: file.timeout_client_data.unwrap_or(usual.client_data),
                member_connect: file.timeout_member_connect.unwrap_or(usual.member_connect),
                member_data: file.timeout_member_data.unwrap_or(usual.member_data),
                tcp_inspect: file.timeout_tcp_inspect.unwrap_or(usual.tcp_inspect),
            },
            insert_headers: file.insert_headers.iter().filter(|(_, on)| **on).map(|(header, _)| header.0).collect(),
            tls: self.termination(at, file).map(Box::new),
            policies: self.policies(&at.field("l7policies"), &id, &file.l7policies),
            id,
        })
    }

    /// As in Octavia, a position is a place in the list, and one past its end means the end.
    fn policies(&mut self, at: &Route, listener: &Id, written: &[format::Policy]) -> Vec<Policy> {
        let (mut placed, mut order): (Vec<_>, Vec<_>) =
            (0..written.len()).partition(|&index| written[index].position.is_some());
        placed.sort_by_key(|&index| written[index].position);
        let mut previous = 0;
        for index in placed {
            let position = written[index].position.map_or(0, |position| position.get() as usize);
            if position == previous {
                let cause = format!("another policy has position {position}");
                self.refuse::<()>(&at.item(index).field("position"), cause, "give each its own");
            }
            order.insert((position - 1).min(order.len()), index);
            previous = position;
        }
        let policy = |(place, index): (usize, usize)| {
            self.policy(&at.item(index), &format!("{listener}_policy{}", place + 1), &written[index])
        };
        order.into_iter().enumerate().filter_map(policy).collect()
    }

    fn policy(&mut self, at: &Route, id: &str, file: &format::Policy) -> Option<Policy> {
        let mut written: Vec<_> = file.rules.iter().enumerate().collect();
        written.sort_by_key(|(_, rule)| {
            (rule.kind, rule.key.as_ref().map(|key| &key.0), rule.compare_type, &rule.value.0)
        });
        let rule = |(place, (index, rule)): (usize, (usize, &format::Rule))| {
            Some(Rule {
                id: self.identify(Kind::Rule, &at.field("rules").item(index), &format!("{id}_rule{}", place + 1))?,
                admin_state_up: rule.admin_state_up,
                kind: rule.kind.0,
                comparison: rule.compare_type.0,
                key: rule.key.as_ref().map(|key| key.0.clone()),
                value: rule.value.0.clone(),
                invert: rule.invert,
            })
        };
        Some(Policy {
            rules: written.into_iter().enumerate().filter_map(rule).collect(),
            id: self.identify(Kind::Policy, at, id)?,
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            action: self.action(at, file)?,
        })
    }

    fn action(&mut self, at: &Route, file: &format::Policy) -> Option<Action> {
        use format::Action::{RedirectPrefix, RedirectToPool, RedirectToUrl, Reject};
        let action = file.action.0;
        for (field, given, takers) in [
            ("redirect_pool", file.redirect_pool.is_some(), &[RedirectToPool][..]),
            ("redirect_url", file.redirect_url.is_some(), &[RedirectToUrl]),
            ("redirect_prefix", file.redirect_prefix.is_some(), &[RedirectPrefix]),
            ("redirect_http_code", file.redirect_http_code.is_some(), &[RedirectToUrl, RedirectPrefix]),
        ] {
            self.refuse_given(at, &format!("action {}", takers[0]), &[(field, given && !takers.contains(&action))]);
        }
        let code = file.redirect_http_code.unwrap_or(302);
        Some(match action {
            Reject => Action::Reject,
            RedirectToPool => match &file.redirect_pool {
                Some(name) => Action::RedirectToPool(self.pool_named(&at.field("redirect_pool"), name)?),
                None => return self.refuse(at, "redirect_pool is missing", "add a pool's name"),
            },
            RedirectToUrl => Action::RedirectToUrl { url: self.url(at, "redirect_url", &file.redirect_url)?, code },
            RedirectPrefix => {
                Action::RedirectPrefix { prefix: self.url(at, "redirect_prefix", &file.redirect_prefix)?, code }
            }
        })
    }

    fn url(&mut self, at: &Route, field: &str, url: &Option<format::Parsed<Line>>) -> Option<Line> {
        match url {
            Some(url) => Some(url.0.clone()),
            None => self.refuse(at, format!("{field} is missing"), "add a URL such as https://www.example.com"),
        }
    }
}
