//! Tests of the mirrors that an operator lists for a registry.

use ax_scripted::registry::Registry;

use super::*;

#[tokio::test]
async fn mirrors_are_asked_in_turn_and_the_registry_only_for_what_they_lack() {
    let (mut host, mirror, registry) = (Host::new(), Registry::start(), Registry::start_with_login());
    let busy = FakeRegistry::start(Ipv4Addr::LOCALHOST, |_, _| reply("503 Away\r\nRetry-After: 3600", b"")).await;
    let mirrors = vec![busy.address.to_string(), format!("http://{}/hub/", mirror.address())];
    host.settings().mirrors.insert(registry.address().into(), mirrors);
    fs::write(host.dir.join("config.json"), registry.docker_config()).unwrap();
    mirror.push("hub/both:1", &saying("mirror"));
    let both = registry.push("both:1", &saying("registry"));
    // The operator chose the mirror, so it is open to all, though the registry is not.
    assert_eq!(listing(&host.ask(Pull { owner: false, ..by_owner(&both) }).await.unwrap()), ["says=mirror"]);
    assert_eq!(registry.manifest_requests(), 0);
    assert_eq!(listing(&host.pull(&registry.push("only:1", &saying("registry"))).await), ["says=registry"]);
    let message = host.refusal(by_owner(&format!("{}/absent:1", registry.address()))).await;
    for part in ["HTTP status 503, and", mirror.address(), "has no such image; check"] {
        assert_says(&message, part);
    }
    assert!(!busy.heads().concat().contains("authorization"));
}

#[tokio::test]
async fn a_busy_mirror_is_waited_for_where_the_registry_cannot_be_reached() {
    let mut count = 0;
    let (mut host, mirror, _) = served(&saying("1"), move |_, right| {
        count += 1;
        if count < 4 { reply("429 Slow", b"") } else { right }
    })
    .await;
    let rude = FakeRegistry::start(Ipv4Addr::LOCALHOST, |_, _| Vec::new()).await;
    host.settings().mirrors.insert(rude.address.to_string(), vec![mirror.address.to_string()]);
    assert_eq!(listing(&host.pull(&format!("{}/app:1", rude.address)).await), ["says=1"]);
}
