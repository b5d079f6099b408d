use std::time::Duration;

use ax_core::model::Provider;

use super::*;

const FULL: &str = r#"version: v1alpha
server:
  address: ":8494"
eventlog:
  sqlite:
    filename: /var/ax/log.sqlite
planner:
  type: gemini
  max_steps: 12
  context_tokens: 32000
  gemini:
    model: gemini-3.5-flash
    temperature: 0.7
    max_tokens: 8192
    timeout: 1m30.5s
    system_prompt: |
      Be brief.
      Be kind.
registry:
  max_depth: 3
  remote_agents:
    - &first
      id: upper-case
      name: 1.10
      description: true
      address: localhost:50051
      metadata: {version: 1.0}
    - <<: *first
      id: 007
      address: dns:///[::1]:50053
      protocol: HARNESS
egress:
  nameserver: 10.0.0.2
  private_networks: [10.0.0.0/8]
"#;

fn load(text: &str) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ax.yaml");
    std::fs::write(&path, text).unwrap();
    Config::load(&path).map_err(|error| ConfigError { file: "ax.yaml".into(), ..error }.to_string())
}

#[track_caller]
fn assert_refused(text: &str, expected: &str) {
    let error = load(text).unwrap_err();
    assert!(error.contains(expected) && error.lines().count() == 1, "{text:?} gave {error}");
}

fn agent(fields: &str) -> String {
    format!("registry:\n  remote_agents:\n    - {{{fields}}}\n")
}

#[test]
fn every_key_is_read() {
    let first = RemoteAgent {
        id: "upper-case".into(),
        name: "1.10".into(),
        description: "true".into(),
        address: "localhost:50051".into(),
        protocol: Protocol::Axp,
        ..RemoteAgent::default()
    };
    let second =
        RemoteAgent { id: "007".into(), address: "[::1]:50053".into(), protocol: Protocol::Harness, ..first.clone() };
    let expected = Config {
        notify_url: None,
        e2b: Default::default(),
        presets: Default::default(),
        models: Default::default(),
        url: None,
        tls: None,
        auth: None,
        quotas: Quotas::default(),
        retention: Retention::default(),
        identity: Default::default(),
        otlp: None,
        egress: Egress {
            nameserver: "10.0.0.2:53".parse().ok(),
            private_networks: vec!["10.0.0.0/8".parse().unwrap()],
        },
        sandbox: Default::default(),
        mcp: Vec::new(),
        skills: Default::default(),
        address: Some(":8494".into()),
        log: Log::File("/var/ax/log.sqlite".into()),
        bucket: None,
        cluster: None,
        planner: Planner {
            provider: Some(Provider::Google),
            model: Some("gemini-3.5-flash".into()),
            base_url: None,
            api: None,
            skills_dir: None,
            temperature: Some(0.7),
            max_tokens: Some(8192),
            timeout: Some(Duration::from_millis(90_500)),
            system_prompt: Some("Be brief.\nBe kind.\n".into()),
            max_steps: Some(12),
            context_tokens: Some(32_000),
        },
        agents: vec![first, second],
        max_depth: Some(3),
    };
    assert_eq!(load(FULL), Ok(expected));
}

#[test]
fn a_bom_crlf_and_empty_documents_change_nothing() {
    let saved = format!("\u{feff}---\n---\n{FULL}---\n# end\n").replace('\n', "\r\n");
    assert_eq!(load(&saved).unwrap(), load(FULL).unwrap());
}

#[test]
fn a_file_that_asks_for_nothing_gives_the_defaults() {
    for text in [
        "",
        "\u{feff}# nothing\n",
        "server:\nplanner: ~\nregistry: {remote_agents: }\neventlog: {sqlite: {filename: ''}}",
        "registry: {colab_agents: [], substrate_agents: }\nplanner: {gemini: {skills_dir: '', temperature: 0}}",
        "telemetry: {otlp: {enabled: false, endpoint: 'localhost:4317'}}\neventlog: {postgres: {dsn: ''}}",
        "skills: {registries: [{enabled: false, project: p}]}\nx-shared: &shared {a: b}",
    ] {
        assert_eq!(load(text), Ok(Config::default()), "{text}");
    }
}

#[test]
fn a_relative_log_lies_beside_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ax.yaml");
    std::fs::write(&path, "eventlog: {sqlite: {filename: ./eventlog/log.sqlite}}").unwrap();
    assert_eq!(Config::load(&path).unwrap().log, Log::File(folder.path().join("eventlog/log.sqlite")));
    assert_eq!(load("eventlog: {sqlite: {filename: ':memory:'}}").unwrap().log, Log::Memory);
}

#[test]
fn a_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = Config::load(&folder.path().join("gone.yaml")).unwrap_err().to_string();
    assert!(error.contains("gone.yaml: cannot be read: No such file"), "{error}");
}

#[test]
fn every_wrong_key_gets_its_line_and_a_suggestion() {
    let error = load(&FULL.replace("model:", "modle:").replace("max_depth", "maxDepth")).unwrap_err();
    assert_eq!(
        error,
        "ax.yaml:12:5: unknown key \"modle\" in planner.gemini; did you mean \"model\"?\n\
         ax.yaml:20:3: unknown key \"maxDepth\" in registry; did you mean \"max_depth\"?"
    );
}

#[test]
fn a_cluster_is_refused_without_what_its_servers_share() {
    let shared = "eventlog: {postgres: {dsn: x}}\nsnapshots: {s3: {bucket: b}}\n";
    for (text, complaint) in [
        ("snapshots: {s3: {bucket: b}}".into(), "needs eventlog.postgres"),
        ("eventlog: {postgres: {dsn: x}}\ncluster: {key_file: k}".into(), "needs eventlog.postgres and snapshots.s3"),
        ("eventlog: {postgres: {dsn: x}, sqlite: {filename: f}}".into(), "remove one"),
        (format!("{shared}cluster: {{role: api}}"), "cluster.key_file is required"),
        (format!("{shared}cluster: {{key_file: k, lease: 1s}}"), "from 2s to 10m"),
        (format!("{shared}cluster: {{key_file: k}}\nretention: {{max_age: 1d}}"), "needs retention.archive"),
        (shared.replace("bucket: b", "bucket: b, prefix: ../x"), "prefix must be a path"),
    ] {
        assert_refused(&text, complaint);
    }
}

#[test]
fn a_key_that_only_googles_ax_has_is_named_as_such() {
    for (text, key) in [
        ("ate: {endpoint: 'api:443'}", "1:1: ate"),
        ("harnesses: {antigravity: {default: true}}", "1:1: harnesses"),
        ("registry: {colab_agents: [{id: a}]}", "registry.colab_agents"),
        ("skills: {registries: [{project: p}]}", "skills.registries"),
    ] {
        assert_refused(text, &format!("{key} is a key of Google's AX that ax does not support; "));
    }
}

#[test]
fn only_an_a2a_agent_has_credentials_and_they_stay_out_of_the_file() {
    let a2a = |more: &str| agent(&format!("id: a, protocol: A2A, {more}"));
    let config =
        load(&a2a("address: 'localhost:1/x', auth: {type: bearer, credential_env: T}, headers: {env: {X-A: B}}"))
            .unwrap();
    assert_eq!(
        (config.agents[0].address.as_str(), Vec::from_iter(config.variables())),
        ("http://localhost:1/x", vec!["T", "B"])
    );
    assert_refused(&agent("id: a, address: 'h:1', auth: {type: bearer}"), "auth is only for an agent with");
    assert_refused(&a2a("address: 'https://me:pw@h'"), "URL without a password");
    assert_refused(&a2a("address: h, auth: {type: bearer, credential_env: T}"), "start it with https://");
    assert_refused(&a2a("address: h, auth: {type: bearer}"), "credential_env is required");
    assert_refused(&a2a("address: localhost, headers: {literal: {X-A: b}, env: {x-a: B}}"), "is set twice");
}

#[test]
fn one_provider_is_selected_by_type_or_by_its_block() {
    let planner = load("planner: {openai: {temperature: 0, base_url: 'http://127.0.0.1:8000/v1'}}").unwrap().planner;
    assert_eq!((planner.provider, planner.temperature), (Some(Provider::OpenAi), Some(0.0)));
    assert_eq!(planner.base_url.unwrap(), "http://127.0.0.1:8000/v1");
    assert_eq!(load("planner: {type: anthropic, gemini: }").unwrap().planner.provider, Some(Provider::Anthropic));
    assert_refused("planner: {type: openai, gemini: {model: m}}", "planner.gemini is not the block");
    assert_refused("planner: {gemini: {model: m}, openai: {model: m}}", "planner.openai is a second provider");
    assert_refused("planner: {type: gemeni}", r#"did you mean "gemini"?"#);
}

#[test]
fn a_wrong_value_is_refused_with_what_would_be_right() {
    for (text, expected) in [
        ("server: {address: 8494}", r#"such as ":8494", not "8494""#),
        ("server: {address: ':99999'}", "server.address must be"),
        ("server: ':8494'", "server must be a mapping"),
        ("version: v2", "use one of: v1alpha"),
        ("planner: {gemini: {timeout: 60}}", "a duration with a unit"),
        ("planner: {gemini: {timeout: -1s}}", "a duration with a unit"),
        ("planner: {gemini: {temperature: nan}}", "a number from 0 to 2"),
        ("planner: {gemini: {max_tokens: 1.5}}", "a whole number"),
        ("planner: {openai: {base_url: 'localhost:8000'}}", "starts with http://"),
        ("planner: {max_steps: 0}", "a whole number from 1"),
        ("eventlog: {sqlite: {filename: ~/log}}", "is not expanded"),
        ("registry: {remote_agents: {id: a}}", "must be a list, as in [first, second], not a mapping"),
        ("- a", "the document must be a mapping"),
        ("server:\n---\nplanner:", "3:1: the document is not the first"),
        (&agent("id: a"), "3:7: registry.remote_agents[0].address is required"),
        (&agent("id: a, address: 'https://h:1/path'"), "without TLS"),
    ] {
        assert_refused(text, expected);
    }
}

#[test]
fn an_id_must_be_usable_as_the_name_of_a_tool() {
    for id in ["Gemini", "__planner", "__mine", "bash"] {
        assert_refused(&agent(&format!("id: {id}, address: 'h:1'")), "are built in");
    }
    assert_refused(&agent("id: a b, address: 'h:1'"), "letters, digits");
    assert_refused(&agent("id: '', address: 'h:1'"), "id is required");
    assert_refused(&(agent("id: a-b, address: 'h:1'") + "    - {id: a_b, address: 'h:2'}"), "repeats the id on line 3");
}
