//! Tests of where a registry may send a pull, by a redirect or by naming a token service.

use super::*;

const PUBLIC: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// Returns a host that treats one loopback address as public, and the digest of an image for fake registries to serve.
fn host() -> (Host, String) {
    let (mut host, image) = (Host::new(), saying("1"));
    host.settings().is_private = |address| address != PUBLIC;
    image.write_layout(&host.dir, "1");
    (host, image.digest())
}

#[tokio::test]
async fn a_public_registry_leads_to_no_private_address_unless_it_is_open() {
    for (name, by_challenge) in [("127.0.0.1", false), ("localhost", false), ("0x7f.1", false), ("localhost", true)] {
        let (mut host, digest) = host();
        let (dir, same_dir) = (host.dir.clone(), host.dir.clone());
        let inner = FakeRegistry::start(Ipv4Addr::LOCALHOST, move |path, _| stored(&dir, path)).await;
        let site = format!("http://{name}:{}", inner.address.port());
        let registry = FakeRegistry::start(PUBLIC, move |path, head| match by_challenge {
            true if head.contains("Bearer t") => stored(&same_dir, path),
            true => reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"{site}/token\""), b""),
            false => reply(&format!("307 There\r\nLocation: {site}{path}?signed"), b""),
        })
        .await;
        let reference = format!("{}/app@{digest}", registry.address);
        for owner in [false, true] {
            let message = host.refusal(Pull { owner, ..by_owner(&reference) }).await;
            assert_says(&message, &format!(":{}, which is on a private network", inner.address.port()));
        }
        assert_eq!(inner.heads(), [""; 0], "{name}");

        host.restart();
        host.settings().open_registries = vec![registry.address.to_string()];
        let image = host.ask(Pull { owner: false, ..by_owner(&reference) }).await.unwrap();
        assert_eq!(listing(&image), ["says=1"]);
    }
}

#[tokio::test]
async fn a_token_does_not_follow_a_redirect_to_another_site() {
    let (host, digest) = host();
    let (dir, same_dir) = (host.dir.clone(), host.dir.clone());
    let storage = FakeRegistry::start(PUBLIC, move |path, _| stored(&dir, path)).await;
    let tokens = FakeRegistry::start(PUBLIC, move |path, _| stored(&same_dir, path)).await;
    let (there, realm) = (storage.address, tokens.address);
    let registry = FakeRegistry::start(PUBLIC, move |path, head| match head.contains("Bearer t") {
        true => reply(&format!("307 There\r\nLocation: http://{there}{path}"), b""),
        false => {
            reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{realm}/token\",service=\"s\""), b"")
        }
    })
    .await;
    let image = host.ask(Pull { owner: false, ..by_owner(&format!("{}/a/b@{digest}", registry.address)) }).await;
    assert_eq!(listing(&image.unwrap()), ["says=1"]);
    assert_eq!(storage.heads().iter().map(|head| head.contains("Bearer")).collect::<Vec<_>>(), [false; 3]);
    assert_eq!(tokens.heads().len(), 1);
    assert_says(&tokens.heads()[0], "/token?service=s&scope=repository%3Aa%2Fb%3Apull ");
}

#[tokio::test]
async fn endless_redirects_and_a_huge_manifest_are_refused() {
    let registry = FakeRegistry::start(PUBLIC, |path, _| match path {
        "/v2/loop/manifests/latest" => reply("302 Again\r\nLocation: latest", b""),
        _ => reply("200 OK", &vec![b' '; (16 << 20) + 1]),
    })
    .await;
    for (name, why) in [("loop", "redirects more than 10 times"), ("huge", "its manifest is larger than 16 MiB")] {
        assert_says(&host().0.refusal(by_owner(&format!("{}/{name}", registry.address))).await, why);
    }
}

#[tokio::test]
async fn a_site_that_the_registry_redirects_to_gets_its_challenge_answered_without_the_login() {
    let (host, digest) = host();
    let dir = host.dir.clone();
    let backend = FakeRegistry::start(PUBLIC, move |path, head| {
        let own = head.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
        let challenge = format!("Bearer realm=\"http://{own}/token\",scope=\"repository:real/app:pull\"");
        match path == "/token" || head.contains("Bearer t") {
            true => stored(&dir, path),
            false => reply(&format!("401 No\r\nWWW-Authenticate: {challenge}"), b""),
        }
    })
    .await;
    let there = backend.address;
    let front = FakeRegistry::start(PUBLIC, move |path, head| match head.contains("Basic") {
        true => reply(&format!("307 There\r\nLocation: http://{there}{path}"), b""),
        false => reply("401 No\r\nWWW-Authenticate: Basic realm=\"front\"", b""),
    })
    .await;
    let logins = [serde_json::json!({"auths": {front.address.to_string(): {"auth": "YTpi"}}}).to_string()];
    let reference = format!("{}/app@{digest}", front.address);
    let image = host.ask(Pull { owner: false, logins: &logins, ..by_owner(&reference) }).await;
    assert_eq!(listing(&image.unwrap()), ["says=1"]);
    let asked: Vec<_> = backend.heads().into_iter().filter(|head| head.contains("/token")).collect();
    assert!(matches!(&asked[..], [one] if one.contains("scope=repository%3Areal%2Fapp%3Apull")), "{asked:?}");
    assert!(!backend.heads().concat().contains("Basic") && !front.heads().concat().contains("Bearer"));
}
