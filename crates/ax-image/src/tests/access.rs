//! Tests of logins, and of which caller gets which image.

use std::os::unix::fs::PermissionsExt;

use ax_scripted::registry::{PASSWORD, Registry, USER, digest};

use super::*;
use crate::registry::is_loopback;
use crate::transport::is_private;

#[tokio::test]
async fn what_a_login_fetched_stays_with_the_owner_in_that_scope() {
    let (mut host, registry) = (Host::new(), Registry::start_with_login());
    host.settings().open_registries = vec![registry.address().into()];
    let reference = registry.push("private:1", &saying("secret"));
    assert_says(&host.refusal(by_owner(&reference)).await, "docker login 127.0.0.1:");
    fs::write(host.dir.join("config.json"), registry.docker_config()).unwrap();
    let image = host.pull(&reference).await;
    assert_eq!(listing(&image), ["says=secret"]);

    let pinned = Pull { digest: Some(&image.digest), ..by_owner(&reference) };
    assert_says(&host.refusal(Pull { owner: false, ..pinned }).await, "only the server's owner");
    drop(registry);
    assert_eq!(host.ask(pinned).await.unwrap(), image);
    for other in [Pull { owner: false, ..pinned }, Pull { scope: "other", ..pinned }] {
        assert_says(&host.refusal(other).await, "cannot reach");
        assert_says(&host.refusal(Pull { digest: None, ..other }).await, "cannot reach");
    }
}

#[tokio::test]
async fn a_manifest_that_lists_a_private_layer_does_not_get_it_from_the_cache() {
    let (mut host, private, public) = (Host::new(), Registry::start_with_login(), Registry::start());
    host.settings().open_registries = vec![public.address().into()];
    fs::write(host.dir.join("config.json"), private.docker_config()).unwrap();
    let image = saying("secret");
    host.pull(&private.push("app:1", &image)).await;
    let reference = public.push("app:1", &image);
    fs::remove_file(public.stored(&digest(&image.blobs()[1]))).unwrap();
    assert_says(&host.refusal(Pull { owner: false, ..by_owner(&reference) }).await, "lacks a part");
}

#[tokio::test]
async fn a_credential_helper_supplies_the_login() {
    let Some(dir) = std::env::var_os("AX_TEST_HELPER").map(PathBuf::from) else {
        let dir = tempfile::tempdir().unwrap();
        let path = format!("{}:{}", dir.path().display(), std::env::var("PATH").unwrap());
        return rerun("tests::access::a_credential_helper_supplies_the_login", |test| {
            test.env("AX_TEST_HELPER", dir.path()).env("DOCKER_CONFIG", dir.path()).env("PATH", path)
        });
    };
    let (mut host, registry) = (Host::new(), Registry::start_with_login());
    host.settings().docker_config = crate::credentials::config_path();
    let reference = registry.push("app:1", &saying("1"));
    let helper = dir.join("docker-credential-test");
    fs::write(
        &helper,
        format!("#!/bin/sh\ncat >/dev/null; echo '{{\"Username\":\"{USER}\",\"Secret\":\"{PASSWORD}\"}}'"),
    )
    .unwrap();
    fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
    let of_tenant = [r#"{"auths": {}, "credsStore": "test"}"#.into()];
    assert_says(&host.refusal(Pull { logins: &of_tenant, ..by_owner(&reference) }).await, "has no login");
    fs::write(dir.join("config.json"), r#"{"credsStore": "absent"}"#).unwrap();
    assert_says(&host.refusal(by_owner(&reference)).await, "credential helper");
    for config in
        [r#"{"credsStore": "test"}"#.into(), format!(r#"{{"credHelpers": {{"{}": "test"}}}}"#, registry.address())]
    {
        fs::write(dir.join("config.json"), config).unwrap();
        assert_eq!(listing(&host.pull(&reference).await), ["says=1"]);
    }
}

#[tokio::test]
async fn only_the_owner_names_a_host_path_or_a_registry_that_is_not_open() {
    let (host, registry) = (Host::new(), Registry::start());
    for reference in [host.layout([Layer::new()]), registry.push("app:1", &saying("1"))] {
        let image = host.pull(&reference).await;
        for digest in [None, Some(image.digest.as_str())] {
            assert_says(
                &host.refusal(Pull { owner: false, digest, ..by_owner(&reference) }).await,
                "only the server's owner",
            );
        }
    }
    assert_eq!(registry.manifest_requests(), 2);
}

#[test]
fn addresses_are_told_apart() {
    assert_eq!(
        ["localhost", "127.0.0.2", "localhost.example", "10.0.0.1"].map(is_loopback),
        [true, true, false, false]
    );
    for address in ["0.0.0.0", "10.1.1.1", "169.254.1.1", "100.64.0.1", "::1", "fd00::1", "::ffff:192.168.0.1"] {
        assert!(is_private(address.parse().unwrap()), "{address}");
    }
    assert!(!is_private("203.0.113.1".parse().unwrap()));
}

#[tokio::test]
async fn an_atespaces_login_serves_all_its_users_and_nobody_else() {
    let (mut host, registry) = (Host::new(), Registry::start_with_login());
    let reference = registry.push("private:1", &saying("secret"));
    let logins = ["not JSON".into(), format!("\u{feff}{}\r\n", registry.docker_config())];
    let user = Pull { owner: false, logins: &logins, ..by_owner(&reference) };
    assert_says(&host.refusal(user).await, "is on a private network");
    host.settings().open_registries = vec![registry.address().into()];
    assert_says(&host.refusal(Pull { logins: &[], ..user }).await, "into secret/registry-logins");
    assert_says(&host.refusal(Pull { logins: &logins[..1], ..user }).await, "is not a Docker config.json");
    let image = host.ask(user).await.unwrap();
    assert_eq!(listing(&image), ["says=secret"]);
    for owner in [false, true] {
        let pinned = Pull { owner, digest: Some(&image.digest), ..by_owner(&reference) };
        assert_eq!(host.ask(pinned).await.unwrap(), image);
        assert_says(&host.refusal(Pull { scope: "other", ..pinned }).await, "denied access");
    }
    assert!(host.images.list("other", true).await.unwrap().is_empty());
}

#[tokio::test]
async fn an_identity_token_is_exchanged_at_the_token_service() {
    let (host, registry, reference) = served(&saying("1"), |head, right| {
        let own = head.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        match head.starts_with("POST /token ") {
            true if head.ends_with("refresh_token=r%2B1") => reply("200 OK", br#"{"access_token": "t"}"#),
            true => reply("400 Invalid Grant", b""),
            false if head.contains("Bearer t") => right,
            false => {
                reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\",service=\"s\""), b"")
            }
        }
    })
    .await;
    let log_in = |token: &str| {
        let login = serde_json::json!({"auth": "MDAwMDo=", "identitytoken": token});
        let config = serde_json::json!({"auths": {registry.address.to_string(): login}});
        fs::write(host.dir.join("config.json"), config.to_string()).unwrap();
    };
    log_in("expired");
    assert_says(&host.refusal(by_owner(&reference)).await, "docker login");
    log_in("r+1");
    assert_eq!(listing(&host.pull(&reference).await), ["says=1"]);
    let form = "service=s&scope=repository%3Aapp%3Apull&grant_type=refresh_token&client_id=ax&refresh_token=r%2B1";
    assert!(registry.heads().iter().any(|head| head.ends_with(form)));
}
