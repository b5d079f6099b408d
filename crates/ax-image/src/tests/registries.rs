//! Tests of pulls from a real registry, and from servers that misbehave.

use ax_scripted::registry::{Compression, Registry, digest};
use futures::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::*;

#[tokio::test]
async fn a_pulled_image_runs_and_has_its_config() {
    let (host, registry) = (Host::new(), Registry::start());
    let pushed = TestImage::busybox().docker_types().env(&["A=b=c", "BARE"]).entrypoint(&["env"]).working_dir("app");
    let pushed = pushed.edit_config(|config| config["config"]["User"] = "www:staff".into());
    let image = host.pull(&registry.push("tools/busybox:1", &pushed)).await;
    assert_eq!((look(&image, "bin/echo hi"), image.user.as_str()), (vec!["hi".into()], "www:staff"));
    assert_eq!((image.digest, image.env), (pushed.digest(), vec![("A".into(), "b=c".into())]));
    assert_eq!((image.entrypoint, image.cmd), (vec!["env".into()], vec!["sh".into()]));
    assert_eq!(image.working_dir, Some("/app".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_pulls_make_one_lookup_and_one_download() {
    let (mut host, registry) = (Host::new(), Registry::start());
    host.settings().remember_tag = Duration::from_secs(3600);
    let reference = registry.push("app:1", &saying("1"));
    let pulls = (0..1000).map(|_| {
        let (images, reference) = (host.images.clone(), reference.clone());
        tokio::spawn(async move { images.pull(by_owner(&reference), drop).await.unwrap() })
    });
    let images = join_all(pulls).await;
    let later = host.pull(&reference).await;
    assert!(images.into_iter().all(|image| image.unwrap() == later));
    assert_eq!((registry.manifest_requests(), registry.blob_requests()), (2, 2));
}

#[tokio::test]
async fn a_tag_is_checked_with_head_and_its_manifest_downloaded_only_when_it_has_moved() {
    let (host, registry) = (Host::new(), Registry::start());
    for (text, downloads) in [("1", 1), ("1", 1), ("2", 2), ("1", 2)] {
        let image = host.pull(&registry.push("app:1", &saying(text))).await;
        assert_eq!((listing(&image), registry.manifest_downloads()), (vec![format!("says={text}")], downloads));
    }
    for refusal in ["405 No", "200 No Digest"] {
        let answer = move |head: &str, right| if head.starts_with("HEAD") { reply(refusal, b"") } else { right };
        let (host, _registry, reference) = served(&saying("1"), answer).await;
        assert_eq!(listing(&host.pull(&reference).await), ["says=1"]);
    }
}

#[tokio::test]
async fn images_and_scopes_share_public_layers() {
    let (mut host, registry) = (Host::new(), Registry::start());
    host.settings().open_registries = vec![registry.address().into()];
    let [one, two] = ["1", "2"].map(|n| {
        let top = Layer::new().file("top", n).compression(Compression::Zstd);
        registry.push(&format!("app{n}:1"), &saying("base").layer(top))
    });
    let requests = [by_owner(&one), by_owner(&two), Pull { owner: false, scope: "other", ..by_owner(&two) }];
    let roots = join_all(requests.map(async |request| host.ask(request).await.unwrap())).await;
    assert_eq!(listing(&roots[1]), ["says=base", "top=2"]);
    assert_eq!(roots[1], roots[2]);
    assert_eq!(registry.blob_requests(), 6, "three configs, two tops and one base");
}

#[tokio::test]
async fn a_tag_moves_a_digest_does_not_and_both_outlast_the_registry() {
    let (mut host, registry) = (Host::new(), Registry::start());
    let reference = registry.push("app:1", &saying("1"));
    let first = host.pull(&reference).await;
    registry.push("app:1", &saying("2"));
    let second = host.pull(&reference).await;
    assert_eq!(listing(&second), ["says=2"]);
    let pinned = Pull { digest: Some(&first.digest), ..by_owner(&reference) };
    assert_eq!(listing(&Host::new().ask(pinned).await.unwrap()), ["says=1"]);

    drop(registry);
    host.restart();
    assert_eq!(host.ask(pinned).await.unwrap(), first);
    assert_eq!(host.pull(&format!("{reference}@{}", first.digest)).await, first);
    assert_eq!(host.pull(&reference).await, second);
}

#[tokio::test]
async fn a_lookup_gives_the_digest_of_a_pull_and_downloads_no_layer() {
    let (host, registry) = (Host::new(), Registry::start());
    let reference = registry.push("app:1", &saying("1"));
    let digest = host.images.look_up(by_owner(&reference)).await.unwrap();
    assert_eq!((registry.blob_requests(), registry.manifest_downloads()), (0, 0));
    assert_eq!(digest, host.pull(&reference).await.digest);
}

#[tokio::test]
async fn an_index_gives_this_platform_or_lists_the_others() {
    let (host, registry) = (Host::new(), Registry::start());
    let built_for = |os: &str, architecture: &str| {
        saying(os).edit_config(|config| (config["os"], config["architecture"]) = (os.into(), architecture.into()))
    };
    let others = [built_for("unknown", "unknown"), built_for("linux", "s390x"), built_for("windows", "amd64")];
    let newer = saying("v9").edit_config(|config| config["variant"] = "v9".into());
    let all = registry.push_index("all:1", &[&others[..], &[newer, saying("ours")]].concat());
    assert_eq!(listing(&host.pull(&all).await), ["says=ours"]);
    let message = host.refusal(by_owner(&registry.push_index("others:1", &others))).await;
    assert_says(&message, "built for linux/s390x, windows/amd64, and this host");
    assert_says(&host.refusal(by_owner(&registry.push("one:1", &others[1]))).await, "built for linux/s390x");
}

#[tokio::test]
async fn a_missing_image_is_named_and_not_asked_for_again_at_once() {
    let (mut host, registry) = (Host::new(), Registry::start());
    host.settings().remember_tag = Duration::from_secs(3600);
    let reference = format!("{}/absent:1", registry.address());
    for _ in 0..2 {
        assert_says(
            &host.refusal(by_owner(&reference)).await,
            &format!("{reference:?}: {} has no such", registry.address()),
        );
    }
    assert_eq!(registry.manifest_requests(), 1);
}

#[tokio::test]
async fn a_damaged_download_is_refused_and_not_kept() {
    let (host, registry, image) = (Host::new(), Registry::start(), saying("1"));
    let (reference, layer) = (registry.push("app:1", &image), &image.blobs()[1]);
    for (content, why) in
        [(vec![0; layer.len()], "does not match the digest"), (vec![0; 1 << 20], "bytes that the manifest")]
    {
        fs::write(registry.stored(&digest(layer)), content).unwrap();
        assert_says(&host.refusal(by_owner(&reference)).await, why);
        assert_eq!(host.unfinished(), 0);
    }
    fs::write(registry.stored(&digest(layer)), layer).unwrap();
    assert_eq!(listing(&host.pull(&reference).await), ["says=1"]);
}

#[tokio::test]
async fn a_silent_registry_times_out() {
    let (mut host, silent) = (Host::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    host.settings().stall_timeout = Duration::from_millis(300);
    assert_says(&host.refusal(by_owner(&format!("{}/app", silent.local_addr().unwrap()))).await, "stalled");
}

#[tokio::test]
async fn every_waiter_hears_progress_and_the_last_to_leave_ends_the_pull() {
    let (host, silent) = (Host::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let reference = format!("{}/app", silent.local_addr().unwrap());
    let (heard, mut lines) = tokio::sync::mpsc::unbounded_channel();
    let waiters = join_all((0..3).map(|_| host.images.pull(by_owner(&reference), |line| heard.send(line).unwrap())));
    let listen = async {
        for _ in 0..3 {
            assert_says(&lines.recv().await.unwrap(), "asking 127.0.0.1");
        }
        silent.accept().await.unwrap().0
    };
    let mut connection = tokio::select! { ended = waiters => panic!("{ended:?}"), connection = listen => connection };
    // The connection must close, and a new pull must not get the old one's timeout as its error.
    let _ = connection.read_to_end(&mut Vec::new()).await;
    drop(silent);
    assert_says(&host.refusal(by_owner(&reference)).await, "cannot reach");
}

#[tokio::test]
async fn a_pull_survives_the_caller_who_began_it() {
    let (host, registry) = (Host::new(), Registry::start());
    let reference = registry.push("app:1", &saying("1"));
    let (mut first, mut second) = (Box::pin(host.pull(&reference)), Box::pin(host.pull(&reference)));
    assert!(futures::poll!(&mut first).is_pending() && futures::poll!(&mut second).is_pending());
    drop(first);
    assert_eq!(listing(&second.await), ["says=1"]);
}

#[tokio::test]
async fn an_expired_token_is_replaced_and_a_broken_download_is_tried_again() {
    let (host, image) = (Host::new(), saying("1"));
    image.write_layout(&host.dir, "1");
    let (dir, mut tokens, mut is_cut) = (host.dir.clone(), 0, false);
    let registry = FakeRegistry::start(Ipv4Addr::LOCALHOST, move |path, head| {
        let is_blob = path.contains("/blobs/");
        if path == "/token" {
            tokens += 1;
            return reply("200 OK", format!(r#"{{"access_token": "t{tokens}"}}"#).as_bytes());
        } else if !head.contains(if is_blob { "Bearer t2" } else { "Bearer t1" }) {
            let own = head.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
            return reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\""), b"");
        }
        let mut answer = stored(&dir, path);
        answer.pop_if(|_| is_blob && !std::mem::replace(&mut is_cut, true));
        answer
    })
    .await;
    assert_eq!(listing(&host.pull(&format!("{}/app@{}", registry.address, image.digest())).await), ["says=1"]);
    let downloads = registry.heads().iter().filter(|head| head.contains("Bearer t2")).count();
    assert_eq!(downloads, 3, "the config twice, and the layer");
}
