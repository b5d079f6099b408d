//! Tests of registries that are busy, and of downloads that break off.

use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use ax_scripted::registry::{Compression, digest};

use super::*;

fn large() -> TestImage {
    TestImage::scratch().layer(Layer::new().file("a", noise(1, 100_000)).compression(Compression::Plain))
}

/// Returns the offset from which a request asks for bytes.
fn offset(head: &str) -> Option<usize> {
    head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok())
}

/// Returns the response to a request for a range of `blob`, with only the first `most` bytes of its body.
fn part(head: &str, blob: &[u8], most: usize) -> Vec<u8> {
    let (from, all) = (offset(head).unwrap_or(0), blob.len());
    let status =
        if from == 0 { "200 OK".into() } else { format!("206 Part\r\nContent-Range: bytes {from}-{}/{all}", all - 1) };
    let mut whole = reply(&status, &blob[from..]);
    whole.truncate(whole.len() - (all - from).saturating_sub(most));
    whole
}

#[tokio::test]
async fn every_request_outlasts_a_busy_registry() {
    let mut count = 0;
    let (host, registry, reference) = served(&saying("1"), move |_, right| {
        count += 1;
        ["429 Slow", "500 Oops", "502 Bad", "503 Away"].get((count - 1) % 5).map_or(right, |status| reply(status, b""))
    })
    .await;
    assert_eq!(listing(&host.pull(&reference).await), ["says=1"]);
    assert_eq!(registry.heads().len(), 20, "five tries of the tag, the manifest, the config and the layer");
}

#[tokio::test]
async fn a_pull_comes_back_no_sooner_than_it_was_told_and_says_that_it_waits() {
    let as_date = || httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
    let waits = ["1".into(), as_date()].map(async |when: String| {
        let mut first = None;
        let (host, registry, reference) = served(&saying("1"), move |_, right| {
            let is_early = first.get_or_insert_with(Instant::now).elapsed() < Duration::from_millis(500);
            if is_early { reply(&format!("429 Slow\r\nRetry-After: {when}"), b"") } else { right }
        })
        .await;
        let lines = Mutex::new(String::new());
        host.images.pull(by_owner(&reference), |line| lines.lock().unwrap().push_str(&line)).await.unwrap();
        assert_says(&lines.into_inner().unwrap(), "limits the rate of pulls, less so with a login; trying again in");
        assert_eq!(registry.heads().len(), 5);
    });
    futures::future::join_all(waits).await;
}

#[tokio::test]
async fn a_registry_that_stays_busy_fails_the_pull_in_the_end() {
    for (status, why) in [("503 Away", "HTTP status 503"), ("429 Slow\r\nRetry-After: 999999", "limits the rate")] {
        let (mut host, _registry, reference) = served(&saying("1"), move |_, _| reply(status, b"")).await;
        host.settings().patience.longest_wait = Duration::from_millis(20);
        assert_says(&host.refusal(by_owner(&reference)).await, why);
    }
}

#[tokio::test]
async fn a_cached_tag_waits_for_no_busy_registry() {
    let mut count = 0;
    let (host, registry, reference) = served(&saying("1"), move |_, right| {
        count += 1;
        if count > 4 { reply("429 Slow\r\nRetry-After: 3600", b"") } else { right }
    })
    .await;
    assert_eq!(host.pull(&reference).await, host.pull(&reference).await);
    assert_eq!(registry.heads().len(), 5);
}

#[tokio::test]
async fn a_download_goes_on_where_it_broke_off_however_often_that_happens() {
    let blob = large().blobs().remove(1);
    let name = digest(&blob);
    let answer = move |head: &str, right| if head.contains(&name) { part(head, &blob, 9000) } else { right };
    let (host, registry, reference) = served(&large(), answer).await;
    assert!(fs::read(host.pull(&reference).await.layers[0].join("a")).unwrap() == noise(1, 100_000));
    let offsets: Vec<_> = registry.heads().iter().filter_map(|head| offset(head)).collect();
    assert_eq!(offsets, Vec::from_iter((1..12).map(|step| step * 9000)));
}

#[tokio::test]
async fn a_download_outlasts_its_server_and_starts_over_if_the_rest_does_not_fit() {
    for (second, requests) in [("the rest", 1), ("everything", 1), ("other bytes", 2), ("no such range", 2)] {
        let blob = large().blobs().remove(1);
        let (name, mut count) = (digest(&blob), 0);
        let (mut host, registry, reference) = served(&large(), move |head, right| {
            count += usize::from(head.contains(&name));
            match (count, second) {
                _ if !head.contains(&name) => right,
                (1, _) => part(head, &blob, 60_000),
                (2, _) => reply("403 No", b""),
                (3, "the rest") => part(head, &blob, usize::MAX),
                (3, "other bytes") => part(head, &noise(2, blob.len()), usize::MAX),
                (3, "no such range") => reply("416 No", b""),
                _ => right,
            }
        })
        .await;
        assert_says(&host.refusal(by_owner(&reference)).await, "denied");
        host.restart();
        let before = registry.heads().len() + 3;
        assert!(fs::read(host.pull(&reference).await.layers[0].join("a")).unwrap() == noise(1, 100_000), "{second}");
        let heads = registry.heads().split_off(before);
        assert_eq!((offset(&heads[0]), heads.len()), (Some(60_000), requests), "{second}");
    }
}
