//! Policies and rules. Those that look at a client's certificate are in `tls`.

use serde_json::{Value, json};

use crate::support::*;

const WEB: &str = "192.0.2.21:8000";
const API: &str = "192.0.2.22:8000";

pub fn rule(kind: &str, comparison: &str, value: &str) -> Value {
    let (kind, key) = kind.split_once(' ').map_or((kind, None), |(kind, key)| (kind, Some(key)));
    let rule = json!({"type": kind, "compare_type": comparison, "value": value});
    key.map_or(rule.clone(), |key| merged(rule, json!({"key": key})))
}

pub fn under(prefix: &str, policy: Value) -> Value {
    merged(policy, json!({"rules": [rule("PATH", "STARTS_WITH", prefix)]}))
}

fn file(policies: &[Value]) -> String {
    balancer(json!({
        "listeners": [listener("HTTP", 80, "web", json!({"l7policies": policies}))],
        "pools": [
            pool("web", "HTTP", &[WEB], json!({})),
            pool("api", "HTTP", &[API], json!({})),
            pool("off", "HTTP", &[API], json!({"admin_state_up": false})),
        ],
    }))
}

/// The member's name, or else the status and any location. `request` is a path, or a header to send for `/`.
fn outcome(host: &Host, request: &str, more: &[&str]) -> String {
    let (path, header) = if request.starts_with('/') { (request, None) } else { ("/", Some(request)) };
    told(&host.client.try_get(&vip(80), path, &[header.as_slice(), more].concat()).unwrap())
}

pub fn told(reply: &Reply) -> String {
    match (reply.member(), reply.head.header("location")) {
        ("", Some(location)) => format!("{} {location}", reply.status),
        ("", None) => reply.status.to_string(),
        (member, _) => member.to_owned(),
    }
}

#[test]
fn each_rule_matches_what_it_names_and_odd_text_stays_text() {
    isolated(|host| {
        let _members = [host.http_member("web", WEB), host.http_member("api", API)];
        let odd = r#"-i 'a' "b" #c $HOME %[src] \n 店"#;
        let odd_header = format!("X-'#$%: {odd}");
        let inverted = merged(rule("PATH", "EQUAL_TO", "/a"), json!({"invert": true}));
        let cases: [(Value, &[&str], &[&str]); 15] = [
            (rule("PATH", "EQUAL_TO", "/a"), &["/a", "/a?b"], &["/A", "/ab"]),
            (rule("PATH", "STARTS_WITH", "/a%20"), &["/a%20b"], &["/b/a%20"]),
            (rule("PATH", "ENDS_WITH", "-f"), &["/b-f"], &["/-fb"]),
            (rule("PATH", "CONTAINS", "'$x'"), &["/a'$x'b"], &["/a$xb"]),
            (rule("PATH", "REGEX", r"^/v\d+/(?!private)"), &["/v12/a"], &["/v/a", "/v1/private"]),
            (inverted, &["/b"], &["/a"]),
            (
                rule("HOST_NAME", "EQUAL_TO", "a.example"),
                &["Host: A.Example", "Host: a.example:80"],
                &["Host: ba.example"],
            ),
            (rule("HOST_NAME", "ENDS_WITH", ".example:81"), &["Host: a.example:81"], &["Host: a.example"]),
            (rule("FILE_TYPE", "EQUAL_TO", "jpg"), &["/a.jpg", "/a.jpg?b"], &["/a.jpg/b"]),
            (rule("FILE_TYPE", "REGEX", r"\.(gif|png)$"), &["/a.png"], &["/a.jpg"]),
            (rule("FILE_TYPE", "STARTS_WITH", "doc"), &["/a.b.docx"], &["/docs", "/a.doc/b", "/doc.pdf"]),
            (rule("HEADER X-List", "EQUAL_TO", "b"), &["x-list: a, b"], &["X-List: ab", "X-Other: b"]),
            (rule("HEADER X-List", "CONTAINS", "a, b"), &["X-List: (a, b)"], &["X-List: a"]),
            (rule("HEADER X-'#$%", "EQUAL_TO", odd), &[&odd_header], &["X-'#$%: -i", "X-'#$%: a"]),
            (rule("COOKIE it's", "STARTS_WITH", "gold"), &["Cookie: a=b; it's=golden"], &["Cookie: its=gold"]),
        ];
        let policy = |(number, (matching, ..)): (usize, &(Value, _, _))| {
            let rules = [rule("HEADER X-Case", "EQUAL_TO", &number.to_string()), matching.clone()];
            json!({"action": "REDIRECT_TO_POOL", "redirect_pool": "api", "rules": rules})
        };
        let agent = Agent::start("");
        agent.apply("lb", &file(&cases.iter().enumerate().map(policy).collect::<Vec<_>>()));

        for (number, (rule, hits, misses)) in cases.iter().enumerate() {
            for (requests, expected) in [(hits, "api"), (misses, "web")] {
                for request in *requests {
                    assert_eq!(
                        outcome(host, request, &[&format!("X-Case: {number}")]),
                        expected,
                        "{request} and {rule}"
                    );
                }
            }
        }

        let reason =
            agent.refuse("lb", &file(&[json!({"action": "REJECT", "rules": [rule("PATH", "REGEX", "*.php")]})]));
        assert!(reason.contains("quantifier does not follow a repeatable item"), "{reason}");
        assert_eq!(outcome(host, "/a", &["X-Case: 0"]), "api");
    });
}

#[test]
fn the_first_matching_policy_wins_whatever_its_action() {
    isolated(|host| {
        let _members = [host.http_member("web", WEB), host.http_member("api", API)];
        let to_pool = |name| json!({"action": "REDIRECT_TO_POOL", "redirect_pool": name});
        let to_url = |url| json!({"action": "REDIRECT_TO_URL", "redirect_url": url});
        let odd = r#"https://a.example/%20%[src]'$HOME"\n#top"#;
        let disabled = merged(rule("PATH", "STARTS_WITH", "/"), json!({"admin_state_up": false}));
        let mut policies = vec![
            under("/1/1/1/1", to_pool("api")),
            under("/1/1/1", json!({"action": "REJECT"})),
            under("/1/1", to_url("https://a.example/")),
            under("/1", json!({"action": "REDIRECT_PREFIX", "redirect_prefix": "https://b.example/%7e"})),
            under("/2/2/2", to_url(odd)),
            under("/2/2", to_pool("api")),
            under("/2", to_pool("web")),
            under("/2", json!({"action": "REJECT"})),
            under("/3", to_pool("off")),
            json!({"action": "REJECT", "rules": [disabled]}),
        ];
        let codes = [301, 302, 303, 307, 308];
        let with_code = |code| {
            under(&format!("/code/{code}"), merged(to_url("https://c.example/"), json!({"redirect_http_code": code})))
        };
        policies.extend(codes.map(with_code));
        let agent = Agent::start("");
        agent.apply("lb", &file(&policies));

        for (path, expected) in [
            ("/1/1/1/1", "api"),
            ("/1/1/1", "403"),
            ("/1/1", "302 https://a.example/"),
            ("/1?q", "302 https://b.example/%7e/1?q"),
            ("/2/2/2", &format!("302 {odd}")),
            ("/2/2", "api"),
            ("/2", "web"),
            ("/3", "web"),
        ] {
            assert_eq!(outcome(host, path, &[]), expected, "{path}");
        }
        for code in codes {
            assert_eq!(outcome(host, &format!("/code/{code}"), &[]), format!("{code} https://c.example/"));
        }
        let mut kept = host.client.connect(&vip(80)).unwrap();
        assert_eq!(kept.get("/2/2", &[]).unwrap().member(), "api");
        assert_eq!(kept.get("/1/1/1", &[]).unwrap().status, 403, "a choice lasts for one request");

        policies.push(under("/1", json!({"action": "REJECT", "position": 1})));
        agent.apply("lb", &file(&policies));
        wait_for_eq("the policy in first position", || outcome(host, "/1/1/1/1", &[]), "403");
    });
}
