use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn allow(flags: &[&str]) -> Policy {
    let rules = flags.iter().map(|flag| flag.parse().unwrap()).collect();
    Policy { rules, owner: true, ..Policy::default() }
}

fn rule(json: Value) -> Result<Rule, crate::id::ParseError> {
    Rule::try_from(&serde_json::from_value::<HostRule>(json).unwrap())
}

fn gateway(rules: &[Value]) -> Policy {
    let rules = rules.iter().map(|json| rule(json.clone()).unwrap()).collect();
    Policy { rules, owner: true, gateway: Some("web".into()), parent: None }
}

fn to(target: &str) -> Attempt {
    Target::parse(target, 443).unwrap().into()
}

fn at(target: &str, address: &str) -> Attempt {
    Attempt { address: Some(address.parse().unwrap()), ..to(target) }
}

fn request(target: &str, method: &str, path: &str) -> Attempt {
    Attempt { request: Some((method.into(), path.into())), ..to(target) }
}

fn judge(policy: &Policy, attempt: &Attempt) -> Result<Permit, Denial> {
    let (own, opened) = (vec!["203.0.113.9".parse().unwrap()], vec!["10.7.0.0/16".parse().unwrap()]);
    policy.judge(attempt, &LocalNetwork { own, opened, server_ports: vec![8494] })
}

#[test]
fn rules_match_by_name_wildcard_block_and_port() {
    let policy = allow(&["PyPI.org:443", "*.github.com", "93.184.0.0/16:80", "[2606:4700::1]:53"]);
    for target in ["pypi.org", "PYPI.ORG.", "a.b.github.com:22", "93.184.1.1:80", "[2606:4700:0::1]:53"] {
        assert!(judge(&policy, &to(target)).is_ok(), "{target}");
    }
    for target in ["pypi.org:80", "a.pypi.org", "github.com", "evilgithub.com", "93.184.1.1", "93.185.0.1:80"] {
        assert_eq!(judge(&policy, &to(target)), Err(Denial::NoRule), "{target}");
    }
    for target in ["", "a b", "a..b", "user@pypi.org", "pypi.org/x", "pypi.org:0", "a\0b", "1.2.3.4.5", "*.a"] {
        assert!(Target::parse(target, 443).is_err(), "{target:?}");
    }
}

#[test]
fn no_wildcard_reaches_an_address_that_is_not_public() {
    let policy = allow(&["*", "*.test", "0.0.0.0/0", "0.0.0.0/1", "::/0", "203.0.113.0/24"]);
    let addresses = "127.0.0.1 0.0.0.0 10.7.0.1 172.31.0.1 192.168.0.1 169.254.169.254 100.64.0.1 224.0.0.1 \
                     255.255.255.255 203.0.113.9 :: ::1 fe80::1 fd00::1 ff02::1 ::10.0.0.1 64:ff9b::cb00:7109";
    for address in addresses.split(' ') {
        for attempt in [to(address), at("a.test", address)] {
            assert!(matches!(judge(&policy, &attempt), Err(Denial::Unnamed { .. })), "{attempt:?}");
        }
    }
    assert_eq!(judge(&allow(&["*", "*.internal"]), &to(HOST_LOOPBACK)), Err(Denial::NoRule));
    assert!(judge(&policy, &at("a.test", "64:ff9b::808:808")).is_ok());
}

#[test]
fn a_named_private_address_is_for_the_owner_or_an_opened_network() {
    let owner = allow(&["db.corp", "*.svc", "10.0.0.0/8", HOST_LOOPBACK]);
    let other = Policy { owner: false, ..owner.clone() };
    for attempt in [at("db.corp", "192.168.0.1"), at("a.svc", "10.1.1.1"), to("10.1.1.1"), to(HOST_LOOPBACK)] {
        assert!(judge(&owner, &attempt).is_ok(), "{attempt:?}");
        assert!(matches!(judge(&other, &attempt), Err(Denial::NotOpened { .. })), "{attempt:?}");
    }
    assert!(judge(&other, &at("db.corp", "10.7.0.1")).is_ok());
    assert!(matches!(judge(&owner, &at("db.corp", "169.254.169.254")), Err(Denial::Unnamed { .. })));
}

#[test]
fn no_rule_opens_the_servers_own_port() {
    let policy = allow(&[HOST_LOOPBACK, "127.0.0.0/8", "0.0.0.0", "::1", "203.0.113.9", "me.test"]);
    let targets = ["host.ax.internal:8494", "127.9.9.9:8494", "0:8494", "[::1]:8494", "203.0.113.9:8494"];
    for attempt in targets.map(to).into_iter().chain([at("me.test:8494", "::ffff:127.0.0.1")]) {
        assert_eq!(judge(&policy, &attempt), Err(Denial::ServerPort), "{attempt:?}");
    }
    assert!(judge(&policy, &at("me.test:8494", "8.8.8.8")).is_ok());
}

#[test]
fn a_wildcard_does_not_widen_what_a_private_hosts_rule_restricts() {
    let policy = gateway(&[json!({"host": "*"}), json!({"host": "db.corp", "methods": ["GET"]})]);
    let attempt = |method| Attempt { address: "10.0.0.1".parse().ok(), ..request("db.corp", method, "/") };
    assert!(judge(&policy, &attempt("GET")).is_ok());
    assert!(judge(&policy, &attempt("POST")).is_err());
}

#[test]
fn paths_are_matched_and_forwarded_normalised() {
    let policy = gateway(&[json!({"host": "api.test", "methods": ["post"], "paths": ["/repos/acme/*"]})]);
    let post = |path| judge(&policy, &request("api.test", "POST", path)).map(|permit| permit.path.unwrap());
    assert_eq!(post("//repos/./x/../%61cme/a%20b/").as_deref(), Ok("/repos/acme/a%20b/"));
    for path in ["/repos/acme/../evil/x", "/repos/acme/%2e%2E/evil", "/repos/acmes/x", "/repos/acme"] {
        assert_eq!(post(path), Err(Denial::NoRequestRule), "{path}");
    }
    for end in ["..%2fevil", "..\\evil", "..;/evil", "%252e%252e/evil", "%zz", "%00", "../../../x", "a%2F..", "%2500"] {
        let attempt = request("api.test", "POST", &format!("/repos/acme/{end}"));
        assert!(matches!(judge(&policy, &attempt), Err(Denial::AmbiguousPath(_))), "{end}");
    }
    assert_eq!(judge(&policy, &request("api.test", "GET", "/repos/acme/x")), Err(Denial::NoRequestRule));
    assert_eq!(judge(&allow(&["npm.test"]), &request("npm.test", "GET", "/@a%2fb")), Ok(Permit::default()));
}

#[test]
fn an_escaped_slash_passes_as_written_where_every_reading_of_it_is_allowed() {
    let held = json!({"host": "a.test", "paths": ["/repos/acme/keys/*"], "approval": "required"});
    let policy = gateway(&[json!({"host": "a.test", "paths": ["/repos/acme/*", "/@acme%2f*"]}), held]);
    let get = |path| judge(&policy, &request("a.test", "GET", path)).map(|permit| (permit.path, permit.approval));
    for path in ["/@acme%2Fpkg", "/repos/acme/a%2fb", "/repos/acme/a%252Fb%5C", "/repos/acme/a//%7e"] {
        assert_eq!(get(path), Ok((None, false)), "{path}");
    }
    for path in ["/repos/acme/keys%2Fa", "/repos/acme/%2Fkeys%5Ca", "/repos/acme/%256Beys/a"] {
        assert_eq!(get(path), Ok((None, true)), "{path}");
    }
    for path in ["/repos/acme%2Fother/x", "/repos%2Facme/x", "/@acme/pkg"] {
        assert_eq!(get(path), Err(Denial::NoRequestRule), "{path}");
    }
    let everything = gateway(&[json!({"host": "a.test", "paths": ["/*"]})]);
    assert_eq!(judge(&everything, &request("a.test", "GET", "/..%2f%00")).map(|permit| permit.path), Ok(None));
}

#[test]
fn a_wider_rule_does_not_lift_an_approval() {
    let held = json!({"host": "api.test", "methods": ["DELETE"], "paths": ["/v1/*:purge"], "approval": "required"});
    let policy = gateway(&[json!({"host": "*"}), held]);
    let held = |method, path| judge(&policy, &request("api.test", method, path)).unwrap().approval;
    assert!(held("DELETE", "/v1/a:purge") && held("delete", "/v1/a%3Apurge") && !held("GET", "/v1/a:purge"));
    assert!(policy.check_server_name(&to("8.8.8.8").target, Some(&to("api.test").target.host)).is_err());
}

#[test]
fn a_rule_that_cannot_work_as_written_is_refused() {
    let header = |name| json!([{"name": name, "secretKeyRef": {"name": "a", "key": "b"}}]);
    assert!(rule(json!({"host": "a.test", "headers": header("X-Key")})).is_ok());
    for (json, part) in [
        (json!({"host": "*", "headers": header("X-Key")}), "name the host"),
        (json!({"host": "a.test", "headers": header("Host")}), "cannot be added"),
        (json!({"host": "a.test", "paths": ["/a?b=c"]}), "a query"),
    ] {
        assert!(rule(json).unwrap_err().0.contains(part));
    }
}

#[test]
fn a_denial_names_the_flag_or_the_rule_to_add() {
    assert_eq!(allow(&[]).explain(&to("pypi.org"), &Denial::NoRule), "no rule allows it; add --allow pypi.org:443");
    let text = gateway(&[]).explain(&to("pypi.org"), &Denial::NoRule);
    assert!(text.ends_with(r#"add {host: "pypi.org", port: 443} to the hosts of Gateway "web""#), "{text}");
}

#[test]
fn a_child_gets_no_more_than_its_parent() {
    let parent = allow(&["*.a.test:443", "0.0.0.0/0"]);
    assert_eq!(parent.exceeded_by(&allow(&["x.a.test:443", "*.b.a.test:443", "8.8.0.0/16"]).rules), None);
    for flag in ["x.a.test", "a.test:443", "*:443", "10.0.0.0/8"] {
        assert_eq!(parent.exceeded_by(&allow(&[flag]).rules).unwrap().to_string(), flag);
    }
    let child = Policy { parent: Some(Arc::new(parent)), ..allow(&["x.a.test:443"]) };
    assert!(judge(&child, &at("x.a.test", "8.8.8.8")).is_ok());
    assert_eq!(judge(&child, &at("x.a.test", "10.0.0.1")), Err(Denial::BeyondParent));
}

fn any_rule() -> impl Strategy<Value = Rule> {
    let host = prop::sample::select(vec!["*", "*.test", "*.a.test", "a.test", "b.a.test"]);
    let methods = prop::sample::subsequence(vec!["GET", "POST"], 0..2);
    (host, 0..2u16, methods, prop::collection::vec("/[a*]{0,3}", 0..2)).prop_map(|(host, port, methods, paths)| {
        rule(json!({"host": host, "port": port, "methods": methods, "paths": paths})).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_spelling_of_an_address_gets_the_same_verdict(
        first in prop::sample::select(vec![8u8, 10, 127, 100, 172, 224]),
        rest: [u8; 3],
    ) {
        let [b, c, d] = rest;
        let address = Ipv4Addr::new(first, b, c, d);
        let (number, policy) = (address.to_bits(), allow(&["*"]));
        let (high, low) = (number >> 16, number & 0xffff);
        let expected = judge(&policy, &Target { host: IpAddr::from(address).into(), port: 1 }.into()).is_ok();
        prop_assert!(!expected || !(address.is_private() || address.is_loopback() || address.is_multicast()));
        for spelling in [
            format!("{number}"),
            format!("{number:#x}"),
            format!("0{first:o}.0x{b:x}.{low}."),
            format!("[::ffff:{address}]"),
            format!("[64:ff9b::{address}]"),
            format!("[2002:{high:x}:{low:x}::1]"),
        ] {
            prop_assert_eq!(judge(&policy, &to(&spelling)).is_ok(), expected, "{}", spelling);
        }
    }

    #[test]
    fn a_normalised_path_has_nothing_left_to_resolve(raw in "(/|/|a|\\.|\\.\\.|%2e|%2F|%25|%|2e|;|é){0,10}") {
        if let Ok(normal) = path::normalise(&format!("/{raw}")) {
            prop_assert_eq!(path::normalise(&normal), Ok(normal.clone()));
            let decoded = percent_encoding::percent_decode_str(&normal).decode_utf8_lossy();
            prop_assert!(!normal.contains("//") && decoded.split('/').all(|part| part != "." && part != ".."));
        }
    }

    #[test]
    fn no_server_reads_an_allowed_path_as_one_outside_its_rule(
        raw in "(/a|/|a|b|\\.|%2e|%2F|%2f|%5C|%25|2e|2F|%61){1,8}",
        decodings in 0..3,
        merges_slashes: bool,
    ) {
        let (policy, raw) = (gateway(&[json!({"host": "a.test", "paths": ["/a/*"]})]), format!("/a{raw}"));
        if let Ok(permit) = judge(&policy, &request("a.test", "GET", &raw)) {
            let decode = |path: String, _| percent_encoding::percent_decode_str(&path).decode_utf8_lossy().into();
            let read = (0..decodings).fold(permit.path.unwrap_or(raw), decode);
            let mut segments = Vec::new();
            for segment in read[1..].split(['/', '\\']).filter(|part| *part != "." && !(merges_slashes && part.is_empty())) {
                if segment == ".." { segments.pop(); } else { segments.push(segment); }
            }
            prop_assert_eq!(segments.first(), Some(&"a"));
        }
    }

    #[test]
    fn rules_within_a_policy_allow_only_what_it_allows(
        parent in prop::collection::vec(any_rule(), 0..8),
        child in any_rule(),
        paths in prop::collection::vec("/[ab]{0,4}", 8),
    ) {
        let [parent, child] = [parent, vec![child]].map(|rules| Policy { rules, ..Policy::default() });
        if parent.exceeded_by(&child.rules).is_none() {
            for target in ["a.test:1", "b.a.test:1", "c.a.test:2", "other:1"] {
                for attempt in paths.iter().flat_map(|path| ["GET", "POST"].map(|verb| request(target, verb, path))) {
                    prop_assert!(judge(&child, &attempt).is_err() || judge(&parent, &attempt).is_ok());
                }
            }
        }
    }

    #[test]
    fn a_flood_makes_few_events_and_loses_no_count(flood in prop::collection::vec((0..400u16, 0..3u8), 1..600)) {
        let mut tally = Tally::default();
        let decision = |(port, path): &(u16, u8)| {
            Decision::new(Verdict::Denied, &request(&format!("a.test:{}", port + 1), "GET", &format!("/{path}")), "")
        };
        let at_once = flood.iter().filter_map(|attempt| tally.note(decision(attempt))).count();
        prop_assert!(at_once <= 151);
        prop_assert!(tally.note(Decision::new(Verdict::Allowed, &to("b.test"), "")).is_some());
        let later: u64 = tally.drain().iter().map(|(_, count)| count).sum();
        prop_assert_eq!(at_once as u64 + later, flood.len() as u64);
    }
}

#[test]
fn an_exception_takes_addresses_out_of_the_wildcard_alone() {
    let policy = allow(&["*", "!93.184.0.0/16", "93.184.0.1", "named.test"]);
    for attempt in [to("93.184.0.2"), at("other.test", "93.184.0.2"), at("other.test", "::ffff:93.184.0.2")] {
        assert!(matches!(judge(&policy, &attempt), Err(Denial::Excepted(_))), "{attempt:?}");
    }
    for attempt in [to("93.184.0.1"), to("93.185.0.2"), at("named.test", "93.184.0.2")] {
        assert!(judge(&policy, &attempt).is_ok(), "{attempt:?}");
    }
    assert_eq!(judge(&allow(&["!0.0.0.0/0"]), &to("93.184.0.1")), Err(Denial::NoRule));
    assert!("!named.test".parse::<Rule>().is_err() && "!*".parse::<Rule>().is_err());
}
