//! Every configuration here is also given to each tested haproxy.

mod hostile;
mod refusals;
mod snapshots;

use std::path::{Path, PathBuf};

use super::*;
use crate::certs::{self, pki::Pki};
use crate::haproxy::layout::Layout;
use crate::model::example::{self, id, member, port_number};
use crate::model::*;

fn haproxies() -> [PathBuf; 4] {
    [fetched("haproxy-2.2"), "haproxy".into(), fetched("haproxy-3.0"), fetched("haproxy-newest")]
}

fn fetched(program: &str) -> PathBuf {
    let path = Path::new("/var/cache/lbaas-agent-tests").join(program);
    assert!(path.exists(), "{} is missing; run scripts/fetch-haproxies", path.display());
    path
}

fn defaults() -> settings::Haproxy {
    settings::Settings::parse("").unwrap().haproxy
}

fn renderer_for(haproxy: &Path) -> Renderer {
    Renderer::new(&defaults(), Capabilities::detect(haproxy).unwrap()).unwrap()
}

fn site() -> Site {
    Site { max_descriptors: 1 << 19, ..Site::imaginary("/var/lib/lb".into()) }
}

fn render_at(lb: &LoadBalancer, site: &Site) -> Rendered {
    assert_eq!(faults(lb), []);
    Renderer::new(&defaults(), Capabilities::for_version(2, 6)).unwrap().render(lb, site).unwrap()
}

fn render(lb: &LoadBalancer) -> String {
    render_at(lb, &site()).config
}

fn listener(name: &str, protocol: ListenerProtocol, port: u16, pool: &str) -> Listener {
    Listener { default_pool: Some(id(pool)), ..Listener::new(id(name), protocol, port_number(port)) }
}

fn pool(name: &str, protocol: PoolProtocol, first_member: u8) -> Pool {
    Pool { members: vec![member(first_member)], ..Pool::new(id(name), protocol, Algorithm::RoundRobin) }
}

fn rule(kind: RuleType, key: Option<&str>, comparison: Comparison, value: &str) -> Rule {
    let (key, value) = (key.map(|key| key.parse().unwrap()), value.parse().unwrap());
    Rule { id: id("rule"), admin_state_up: true, kind, comparison, key, value, invert: false }
}

fn policy(action: Action, rules: Vec<Rule>) -> Policy {
    Policy { id: id("policy"), name: Label::default(), admin_state_up: true, action, rules }
}

fn monitor(check: Check) -> Option<Monitor> {
    Some(Monitor { check, ..example::tcp_monitor() })
}

fn http_check(path: &str) -> HttpCheck {
    let (path, expected_codes) = (path.parse().unwrap(), "200,300-302".parse().unwrap());
    HttpCheck { method: HttpMethod::Get, path, version: HttpVersion::Http10, domain_name: None, expected_codes }
}

fn identity(pki: &Pki, name: &str) -> Identity {
    pki.issue(name);
    certs::identity(&pki.read(&format!("{name}.pem")), None).unwrap()
}

fn terminate(listener: &mut Listener, default: Identity, options: TlsOptions) -> &mut Termination {
    listener.protocol = ListenerProtocol::TerminatedHttps;
    listener.tls.insert(Box::new(Termination {
        default,
        sni: Vec::new(),
        options,
        client_authentication: None,
        hsts: None,
    }))
}

#[test]
fn the_order_of_listeners_pools_and_members_changes_nothing() {
    let mut lb = example::web();
    lb.listeners.push(listener("other", ListenerProtocol::Tcp, 81, "web"));
    lb.listeners[1].timeouts.member_data = 1;
    lb.pools.push(pool("spare", PoolProtocol::Tcp, 3));
    let before = render(&lb);
    lb.listeners.reverse();
    lb.pools[0].members.reverse();
    lb.pools.reverse();
    assert_eq!(render(&lb), before);
}

#[test]
fn only_server_lines_depend_on_members_and_each_server_has_its_own_number() {
    let mut lb = example::web();
    lb.listeners[0].connection_limit = Some(1_000_000);
    lb.pools[0].monitor = monitor(Check::Tcp);
    lb.pools[0].members.clear();
    let site = Site { max_descriptors: 20_000, ..site() };
    let empty = render_at(&lb, &site).config;

    let numbered = |n| Member { id: id(&format!("member-{n}")), port: port_number(n), ..member(1) };
    lb.pools[0].members = (1..=2000).map(numbered).collect();
    let full = render_at(&lb, &site).config;
    let (servers, rest): (Vec<_>, Vec<_>) = full.lines().partition(|line| line.starts_with("    server "));
    assert_eq!(rest, empty.lines().collect::<Vec<_>>());
    let numbers: std::collections::BTreeSet<_> = servers.iter().map(|line| line.split_whitespace().nth(4)).collect();
    assert_eq!(numbers.len(), 2000);
}

#[test]
fn connections_follow_limits_then_tuning_and_are_capped_to_the_descriptors() {
    let mut lb = example::web();
    lb.listeners.push(Listener { connection_limit: Some(30), ..listener("b", ListenerProtocol::Http, 81, "web") });
    assert!(render(&lb).contains("    nbthread 1\n    maxconn 2030\n"));

    let busy = render_at(&lb, &Site { busy_listeners: ["http".to_owned()].into(), ..site() }).config;
    assert!(busy.contains("    maxconn 50030\n") && busy.contains("    maxconn 50000\n"));
    assert_eq!((growth(&busy).grown, growth(&render(&lb)).thresholds), (["http"].into(), [("http", 1000)].into()));

    lb.tuning = Tuning { threads: Some(4), max_connections: Some(50_000), memory_mib: None };
    let roomy = render_at(&lb, &site());
    assert!(roomy.config.contains("    nbthread 4\n    maxconn 50000\n") && roomy.warnings.is_empty());

    let cramped = render_at(&lb, &Site { max_descriptors: 4096, ..site() });
    assert!(cramped.config.contains("    maxconn 1375\n"));
    assert!(cramped.warnings[0].starts_with("connections are capped at 1375, not 50000"), "{:?}", cramped.warnings);
}

#[test]
fn threads_grow_within_every_limit_and_a_given_number_stays() {
    let threads = |ini: &str, asked, cores| {
        let mut lb = example::web();
        lb.tuning.threads = asked;
        let settings = settings::Settings::parse(&format!("[haproxy]\n{ini}")).unwrap().haproxy;
        let renderer = Renderer::new(&settings, Capabilities::for_version(3, 0)).unwrap();
        let config = renderer.render(&lb, &Site { busy_threads: 16, cores, ..site() }).unwrap().config;
        assert!(sets_threads(&config) && !sets_threads(&config.replace("\ndefaults", "    nbthread 2\ndefaults")));
        let count: u16 = Layout::parse(&config).global("nbthread").unwrap().parse().unwrap();
        (count, grown_threads(&config))
    };
    assert_eq!(threads("", None, 64), (8, 8));
    assert_eq!(threads("max_threads = 32", None, 64), (16, 16));
    assert_eq!(threads("", None, 3), (3, 3));
    assert_eq!(threads("cpu_limit = 150", None, 64), (2, 2));
    assert_eq!(threads("task_limit = 2", None, 64), (1, 1));
    assert_eq!(threads("threads = 1", None, 64), (1, 1));
    assert_eq!(threads("threads = 2\ncpu_limit = 50", Some(12), 2), (12, 1));
}

#[test]
fn the_weights_of_a_large_hashed_pool_are_scaled_down_and_none_to_zero() {
    let weights = |algorithm, count: u16| {
        let mut lb = example::web();
        let heavy = |n| Member {
            id: id(&format!("m{n}")),
            port: port_number(n),
            weight: [0, 1, 128].get(usize::from(n) - 1).copied().unwrap_or(256),
            ..member(1)
        };
        (lb.pools[0].algorithm, lb.pools[0].members) = (algorithm, (1..=count).map(heavy).collect());
        let config = render(&lb);
        let found =
            config.split(" weight ").skip(1).map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap());
        Vec::from_iter(found.collect::<std::collections::BTreeSet<u16>>())
    };
    assert_eq!(weights(Algorithm::SourceIp, 390), [0, 1, 128, 256]);
    assert_eq!(weights(Algorithm::SourceIp, 2000), [0, 1, 16, 32]);
    assert_eq!(weights(Algorithm::RoundRobin, 2000), [0, 1, 128, 256]);
}

#[test]
fn a_cookie_that_cannot_be_seen_gets_a_warning() {
    let mut lb = example::web();
    lb.listeners[0].protocol = ListenerProtocol::Tcp;
    lb.pools[0].protocol = PoolProtocol::Tcp;
    lb.pools[0].persistence = Some(Persistence::HttpCookie);
    let Rendered { config, warnings, .. } = render_at(&lb, &site());
    assert!(!config.contains("cookie") && warnings[0].starts_with("pool web has cookie persistence"));
}

#[test]
fn a_backends_name_gives_its_pool() {
    let mut lb = example::web();
    lb.pools[0].id = id("a.b");
    lb.listeners =
        vec![listener("a.b", ListenerProtocol::Http, 80, "a.b"), listener("c", ListenerProtocol::Http, 81, "a.b")];
    lb.listeners[1].timeouts.member_connect = 1;
    let backends = names::backends(&lb, &Capabilities::for_version(2, 2));
    let found: Vec<_> = backends.into_iter().map(|backend| backend.name).collect();
    assert_eq!(found, [".pool.a.b", ".port81.a.b"]);
    assert_eq!([".pool.a.b", ".port81.a.b", ".ws.a.b", ".ws-port81.a.b", "a.b"].map(names::pool_of), ["a.b"; 5]);
}

#[test]
fn a_pool_is_copied_only_for_the_timeouts_that_haproxy_cannot_set_for_a_request() {
    let mut lb = example::web();
    lb.listeners.extend([81, 82].map(|port| listener(&format!("l{port}"), ListenerProtocol::Http, port, "web")));
    (lb.listeners[1].timeouts.member_data, lb.listeners[2].timeouts.member_connect) = (1, 1);
    let versions = [(2, 2), (2, 4), (3, 3), (3, 4)].map(|(major, minor)| Capabilities::for_version(major, minor));
    assert_eq!(versions.map(|it| names::backends(&lb, &it).len()), [3, 2, 2, 1]);
    for haproxy in haproxies() {
        assert_eq!(renderer_for(&haproxy).try_on(&haproxy, &lb).unwrap(), "", "{}", haproxy.display());
    }
    lb.pools[0].protocol = PoolProtocol::Tcp;
    lb.listeners.iter_mut().for_each(|listener| listener.protocol = ListenerProtocol::Tcp);
    assert_eq!(versions.map(|it| names::backends(&lb, &it).len()), [3; 4]);
}

#[test]
fn cookies_that_differ_only_in_case_do_not_each_list_the_others() {
    let size = |count: u32| {
        let name = |n: u32| String::from_iter((0..8).map(|bit| if n >> bit & 1 == 0 { 'a' } else { 'A' }));
        let on_cookie =
            |n| policy(Action::Reject, vec![rule(RuleType::Cookie, Some(&name(n)), Comparison::EqualTo, "x")]);
        let mut lb = example::web();
        lb.listeners[0].policies = (0..count).map(on_cookie).collect();
        render(&lb).len()
    };
    assert!(size(200) < size(100) * 21 / 10);
}

#[test]
fn overrides_add_to_their_sections_and_are_checked_at_start() {
    let start = |files: &[(&str, &str)]| {
        let directory = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let settings = settings::Haproxy { template_dir: Some(directory.path().into()), ..defaults() };
        let renderer = Renderer::new(&settings, Capabilities::detect(Path::new("haproxy")).unwrap())?;
        renderer.check_overrides(Path::new("haproxy")).map(|()| renderer)
    };
    let renderer = start(&[
        ("global.j2", "\u{feff}    tune.bufsize 32768\r\n"),
        ("defaults.j2", "    retries 5"),
        (
            "frontend.j2",
            "{% if listener.mode == 'http' %}\n    http-request set-header X-Lb {{ load_balancer.id }}\n{% endif %}",
        ),
        ("backend.j2", "    description {{ pool.id }}"),
        ("backend.j2~", "{{"),
    ]);
    let config = renderer.unwrap().render(&example::web(), &site()).unwrap().config;
    for added in [
        "32768\n\ndefaults\n",
        "retries 5\n\nbackend",
        "X-Lb lb\n    default_backend",
        "description web\n    server m1",
    ] {
        assert!(config.contains(added), "{added:?} is not in {config}");
    }
    for (file, text, cause) in [
        ("frontends.j2", "", "frontends.j2 would have no effect"),
        ("global.j2", "{% if %}", "syntax error"),
        ("backend.j2", "    description {{ pool.colour }}", "undefined value"),
        ("defaults.j2", "    retrys 5", "unknown keyword 'retrys'"),
    ] {
        let error = format!("{:#}", start(&[(file, text)]).err().unwrap());
        assert!(error.starts_with("cannot use the templates in") && error.contains(cause), "{error}");
    }
}
