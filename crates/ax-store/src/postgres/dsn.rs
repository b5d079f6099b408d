//! Parses connection strings as libpq does. No error quotes one, since it may hold a password.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::Tls;

/// A connection to a server that has gone silent is closed after about this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// The default of `connect_timeout` where there is no other host to try.
const ONLY_HOST_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_PORT: &str = "5432";
const FORM: &str = "write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE";
/// The parameters that the driver reads as libpq does.
const PASSED_ON: [&str; 11] = [
    "user",
    "password",
    "dbname",
    "options",
    "application_name",
    "channel_binding",
    "sslnegotiation",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
];
/// Parameters for which ax has one behaviour, with the values that allow it.
const FIXED: [(&str, &[&str]); 7] = [
    ("target_session_attrs", &["read-write", "primary", "any"]),
    ("load_balance_hosts", &["disable", "random"]),
    ("client_encoding", &["utf8", "utf-8", "unicode", "auto"]),
    ("gssencmode", &["disable", "prefer"]),
    ("sslcompression", &["0"]),
    ("sslcertmode", &["allow"]),
    ("replication", &["false", "off", "no", "0"]),
];

type Parameters = BTreeMap<String, String>;

pub(super) struct Dsn {
    /// Each host as `HOST:PORT`, with the driver's settings for it alone.
    pub(super) hosts: Vec<(String, Config)>,
    /// How long each host has to accept a connection.
    pub(super) timeout: Duration,
    pub(super) tls: MakeRustlsConnect,
}

pub(super) fn parse(dsn: &str) -> Result<Dsn, String> {
    let dsn = dsn.trim_start_matches('\u{feff}').trim();
    let mut given = match dsn.strip_prefix("postgres://").or_else(|| dsn.strip_prefix("postgresql://")) {
        Some(rest) => from_url(rest)?,
        None => from_keywords(dsn)?,
    };
    given.retain(|_, value| !value.is_empty());
    for (key, allowed) in FIXED {
        if given.remove(key).is_some_and(|value| !allowed.contains(&value.to_lowercase().as_str())) {
            return Err(format!("ax cannot use that {key} in the DSN; leave it out, or write {key}={}", allowed[0]));
        }
    }
    let (common, passfile) = (common_settings(&mut given)?, given.remove("passfile"));
    let mut hosts = hosts(&mut given, &common)?;
    let is_asked_for = given.remove("ssl").is_some_and(|value| value != "false");
    let mode = given.remove("sslmode").or(is_asked_for.then(|| "require".into()));
    let mode = mode.unwrap_or_else(|| default_mode(&hosts, given.contains_key("sslrootcert")).into());
    let encryption = match mode.as_str() {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => return Err("sslmode must be disable, prefer, require, verify-ca or verify-full".into()),
    };
    for (place, config) in &mut hosts {
        config.ssl_mode(encryption);
        if let (Some(path), None) = (&passfile, config.get_password()) {
            let text =
                std::fs::read_to_string(path).map_err(|error| format!("cannot read passfile {path}: {error}"))?;
            if let Some(password) = password_in(&text, place, config) {
                config.password(password);
            }
        }
    }
    let timeout = match number(&mut given, "connect_timeout")? {
        Some(seconds @ 1..) => Duration::from_secs(seconds),
        _ if hosts.len() > 1 => SILENCE_TIMEOUT / 2,
        _ => ONLY_HOST_TIMEOUT,
    };
    let tls = Tls::take(mode, |key| given.remove(key));
    match given.keys().next() {
        // A password with a space or a question mark in it can look like a parameter.
        Some(key) if may_be_in_password(dsn, key) => {
            Err(format!("the DSN is not valid (it has a parameter that ax does not know); {FORM}"))
        }
        Some(key) => Err(format!("ax does not support the parameter {key} in the DSN; leave it out")),
        None => Ok(Dsn { hosts, timeout, tls: MakeRustlsConnect::new(tls.client()?) }),
    }
}

fn may_be_in_password(dsn: &str, key: &str) -> bool {
    let (before, after) = dsn.split_once(key).unwrap_or((dsn, "@"));
    let follows_password = before.split_whitespace().last().is_some_and(|word| word.starts_with("password"));
    after.contains('@') || follows_password || !key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
}

fn number(given: &mut Parameters, key: &str) -> Result<Option<u64>, String> {
    given.remove(key).map(|text| text.parse().map_err(|_| format!("{key} in the DSN must be a number"))).transpose()
}

/// Takes the settings that all hosts share.
fn common_settings(given: &mut Parameters) -> Result<Config, String> {
    let name = given.remove("fallback_application_name").unwrap_or_else(|| "ax".into());
    given.entry("application_name".into()).or_insert(name);
    if let Some(count) = given.remove("keepalives_count") {
        given.insert("keepalives_retries".into(), count);
    }
    given.entry("keepalives_idle".into()).or_insert((SILENCE_TIMEOUT / 2).as_secs().to_string());
    given.entry("keepalives_interval".into()).or_insert((SILENCE_TIMEOUT / 5).as_secs().to_string());
    let pairs = PASSED_ON.into_iter().filter_map(|key| given.remove_entry(key));
    let quoted = pairs.map(|(key, value)| format!("{key}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'")));
    let mut config: Config = quoted.collect::<String>().parse().map_err(|error: tokio_postgres::Error| {
        let why = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!("the DSN is not valid ({why})")
    })?;
    let silence = number(given, "tcp_user_timeout")?.filter(|milliseconds| *milliseconds > 0);
    config.tcp_user_timeout(silence.map_or(SILENCE_TIMEOUT, Duration::from_millis));
    // Every server writes, so a standby is of no use to it.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    Ok(config)
}

fn hosts(given: &mut Parameters, common: &Config) -> Result<Vec<(String, Config)>, String> {
    let lists = ["host", "hostaddr", "port"].map(|key| given.remove(key).unwrap_or_default());
    let [names, addresses, ports] =
        lists.each_ref().map(|list| Vec::from_iter(list.split(',').filter(|_| !list.is_empty())));
    let count = names.len().max(addresses.len());
    if count == 0 {
        return Err(format!("the DSN names no host; {FORM}"));
    } else if [names.len(), addresses.len()].iter().any(|own| ![0, count].contains(own))
        || ![0, 1, count].contains(&ports.len())
    {
        return Err("the DSN's lists of hosts, addresses and ports differ in length".into());
    }
    let one = |index: usize| {
        let (mut config, name) = (common.clone(), names.get(index).or(addresses.get(index))?);
        let port = ports.get(index).or(ports.first()).copied().filter(|port| !port.is_empty()).unwrap_or(DEFAULT_PORT);
        config.host(*name).port(port.parse().ok()?);
        if let Some(address) = addresses.get(index) {
            config.hostaddr(address.parse().ok()?);
        }
        Some((format!("{name}:{port}"), config))
    };
    let invalid = || format!("the DSN is not valid (a port or a hostaddr is no number); {FORM}");
    (0..count).map(one).collect::<Option<_>>().ok_or_else(invalid)
}

/// Unlike libpq, ax verifies a server on another machine by default.
fn default_mode(hosts: &[(String, Config)], has_authority: bool) -> &'static str {
    let is_local = |(_, config): &(String, Config)| match (config.get_hostaddrs(), config.get_hosts()) {
        ([address], _) => address.is_loopback(),
        (_, [Host::Tcp(name)]) => name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()),
        _ => true,
    };
    if hosts.iter().all(is_local) && !has_authority { "prefer" } else { "verify-full" }
}

/// Finds a password in a file whose lines are `HOST:PORT:DATABASE:USER:PASSWORD`, where `*` matches anything.
fn password_in(text: &str, place: &str, config: &Config) -> Option<String> {
    let ((host, port), user) = (place.rsplit_once(':')?, config.get_user()?);
    let wanted =
        [if host.starts_with('/') { "localhost" } else { host }, port, config.get_dbname().unwrap_or(user), user];
    text.trim_start_matches('\u{feff}').lines().find_map(|mut rest| {
        let mut field = || {
            let (value, after) = until_unescaped(rest, |letter| letter == ':');
            rest = after;
            value
        };
        wanted.iter().all(|wanted| ["*", *wanted].contains(&field().as_str())).then(field)
    })
}

/// Reads what follows `postgres://`.
fn from_url(url: &str) -> Result<Parameters, String> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (login, rest) = base.rsplit_once('@').unwrap_or(("", base));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (places, database) = rest.split_once('/').unwrap_or((rest, ""));
    let split = places.split(',').map(|place| match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
        Some((host, port)) => (host.trim_matches(['[', ']']), port),
        None => (place.trim_matches(['[', ']']), ""),
    });
    let (hosts, ports): (Vec<_>, Vec<_>) = split.unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs =
        vec![("user", user), ("password", password), ("dbname", database), ("host", &hosts), ("port", &ports)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(
            pair.split_once('=').ok_or_else(|| format!("the DSN is not valid (a parameter has no value); {FORM}"))?,
        );
    }
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(pairs.into_iter().map(|(key, value)| (decoded(key), decoded(value))).collect())
}

/// Reads `key=value` pairs. A value may be in single quotes.
fn from_keywords(mut rest: &str) -> Result<Parameters, String> {
    let mut given = Parameters::new();
    while !rest.trim().is_empty() {
        let pair = rest.split_once('=').filter(|(key, _)| !key.contains("://"));
        let (key, after) = pair.ok_or_else(|| format!("the DSN is not valid; {FORM}"))?;
        let (value, after) = match after.trim_start().strip_prefix('\'') {
            Some(quoted) => until_unescaped(quoted, |letter| letter == '\''),
            None => until_unescaped(after.trim_start(), char::is_whitespace),
        };
        given.insert(key.trim().into(), value);
        rest = after;
    }
    Ok(given)
}

/// Splits a text at the first end that no backslash escapes. The first part is returned without its escapes.
fn until_unescaped(text: &str, is_end: impl Fn(char) -> bool) -> (String, &str) {
    let (mut value, mut letters) = (String::new(), text.chars());
    while let Some(letter) = letters.next().filter(|letter| !is_end(*letter)) {
        value.extend(if letter == '\\' { letters.next() } else { Some(letter) });
    }
    (value, letters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_each_host_the_same_settings() {
        for dsn in [
            "postgres://u:p%20'w@a:1,[::1]/d?sslmode=require&tcp_user_timeout=1500&keepalives_count=4&connect_timeout=3",
            "\u{feff}host=a,::1 port=1, user = u password='p \\'w' dbname=d sslmode=require tcp_user_timeout=1500 \
             keepalives_count=4 connect_timeout=3 gssencmode=disable client_encoding=UTF8 sslsni=1\r\n",
        ] {
            let Dsn { hosts, timeout, .. } = parse(dsn).unwrap();
            assert_eq!(Vec::from_iter(hosts.iter().map(|(place, _)| place)), ["a:1", "::1:5432"]);
            for (_, config) in hosts {
                assert_eq!((config.get_password(), config.get_dbname()), (Some(&b"p 'w"[..]), Some("d")));
                assert_eq!(config.get_tcp_user_timeout(), Some(&Duration::from_millis(1500)));
                assert_eq!((config.get_keepalives_retries(), timeout.as_secs()), (Some(4), 3));
            }
        }
    }

    #[test]
    fn a_server_on_another_machine_is_verified_unless_the_dsn_says_otherwise() {
        for (dsn, expected) in [
            ("postgres://u@db.test/d?sslmode=disable", "verify-full"),
            ("postgres://u@192.0.2.1/d?sslmode=disable", "verify-full"),
            ("postgres://u@localhost,db.test/d?sslmode=disable", "verify-full"),
            ("host=localhost hostaddr=192.0.2.1 sslmode=disable", "verify-full"),
            ("postgres://u@[::1]/d", "prefer"),
            ("postgres:///d?host=/run/postgresql", "prefer"),
        ] {
            assert_eq!(default_mode(&parse(dsn).unwrap().hosts, false), expected, "{dsn}");
        }
    }

    #[test]
    fn a_password_file_gives_the_first_line_that_matches() {
        let Dsn { hosts, .. } = parse("postgres://u@localhost:7/d").unwrap();
        let text = "# ours\r\nlocalhost:8:*:*:no\r\n*:7:d:u:a\\:b\r\n*:*:*:*:later";
        assert_eq!(password_in(text, &hosts[0].0, &hosts[0].1).as_deref(), Some("a:b"));
    }

    #[test]
    fn an_error_names_the_mistake_and_never_the_password() {
        for (dsn, complaint) in [
            ("postgres://u:hunter@h:port/d", "not valid"),
            ("mysql://u:hunter@h/d?a=b", "not valid"),
            ("postgres://u:1?hunter=2@h/d", "does not know"),
            ("host=h password=a hunter=2", "does not know"),
            ("user=u password=hunter", "names no host"),
            ("postgres://u:hunter@h/d?sslmode=yes", "sslmode must be"),
            ("postgres://u:hunter@localhost/d?sslcert=a", "set both"),
            ("postgres://u:hunter@h/d?target_session_attrs=standby", "target_session_attrs=read-write"),
            ("postgres://u:hunter@h/d?krbsrvname=x", "the parameter krbsrvname"),
        ] {
            let error = parse(dsn).err().unwrap();
            assert!(error.contains(complaint) && !error.contains("hunter"), "{dsn}: {error}");
        }
    }
}
