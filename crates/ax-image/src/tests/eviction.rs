//! Tests of which images leave the cache.

use ax_scripted::registry::{Compression, Registry, digest};

use super::*;
use crate::{Need, Needs};

const SIZE: u64 = 300_000;

pub(super) fn need(reference: &str, digest: Option<&str>) -> Need {
    let (reference, digest) = (reference.into(), digest.map(Into::into));
    Need { reference, digest, scope: "default".into(), owner: true, logins: Arc::default(), has_ended: false }
}

async fn of_a_task(needs: &[Need]) -> std::io::Result<Needs> {
    Ok(needs.iter().map(|need| (need.clone(), "task/t".into())).collect())
}

impl Host {
    pub(super) async fn shrink(&self, limit: u64, needs: &[Need]) -> bool {
        self.images.shrink(Some(limit), of_a_task(needs)).await.unwrap()
    }

    async fn delete(&self, name: &str, needs: &[Need]) -> Result<(), Error> {
        let image = self.images.list("default", true).await.unwrap().into_iter().find(|image| image.name == name);
        self.images.delete(&image.unwrap(), of_a_task(needs)).await.unwrap()
    }
}

/// Returns an image of a common base and a layer of its own, each of about `SIZE` bytes.
fn numbered(number: u64) -> TestImage {
    let layer = |seed| {
        let content = noise(seed, SIZE.try_into().unwrap());
        Layer::new().file(&format!("f{seed}"), content).compression(Compression::Plain)
    };
    TestImage::scratch().layer(layer(0)).layer(layer(number))
}

#[tokio::test]
async fn the_least_recently_used_go_first_and_none_that_is_in_use() {
    let (mut host, registry) = (Host::new(), Registry::start());
    let references = [1, 2, 3, 4].map(|number| registry.push(&format!("app:{number}"), &numbered(number)));
    for index in [0, 1, 2, 3, 1] {
        host.pull(&references[index]).await;
    }
    host.restart();
    assert!(host.shrink(6 * SIZE, &[]).await);
    assert_eq!(host.names().await, references);
    let in_use = host.ask(Pull { digest: Some(&numbered(1).digest()), ..by_owner(&references[0]) }).await.unwrap();
    assert!(host.shrink(4 * SIZE, &[]).await);
    assert_eq!(host.names().await, references[..2]);
    assert_eq!(*host.images.references(), references[..2]);
    assert!(!host.shrink(0, &[]).await);
    assert_eq!(look(&in_use, "ls"), ["f0", "f1"]);
    drop(in_use);
    assert!(host.shrink(0, &[]).await && host.disk() < SIZE / 4 && host.images.references().is_empty());
    assert_eq!(look(&host.pull(&references[2]).await, "ls"), ["f0", "f3"]);
}

#[tokio::test]
async fn an_image_that_a_run_needs_goes_only_if_its_source_still_has_it() {
    let (host, registry, stopped) = (Host::new(), Registry::start(), Registry::start());
    let path = host.dir.join("layout");
    let replaced = numbered(5).write_layout(&path, "1");
    host.pull(&replaced).await;
    let references = [
        registry.push("kept:1", &numbered(1)),
        registry.push("dropped:1", &numbered(2)),
        stopped.push("away:1", &numbered(3)),
        numbered(4).write_layout(&path, "1"),
    ];
    let mut needs = Vec::new();
    for reference in &references {
        needs.push(need(reference, Some(&host.pull(reference).await.digest)));
    }
    fs::remove_file(registry.stored(&numbered(2).digest())).unwrap();
    drop(stopped);
    assert!(!host.shrink(0, &needs).await);
    assert_eq!(host.names().await, references[1..]);
    for Need { reference, digest, .. } in &needs {
        host.ask(Pull { digest: digest.as_deref(), ..by_owner(reference) }).await.unwrap();
    }
    assert_says(&host.delete(&references[3], &needs).await.unwrap_err().to_string(), "task/t needs it");

    needs.iter_mut().for_each(|need| need.has_ended = true);
    let layer = path.join("blobs").join(digest(&numbered(4).blobs()[2]).replace(':', "/"));
    fs::rename(&layer, path.join("away")).unwrap();
    assert!(host.delete(&references[3], &needs).await.is_err());
    fs::rename(path.join("away"), layer).unwrap();
    host.delete(&references[3], &needs).await.unwrap();
}

#[tokio::test]
async fn an_image_is_deleted_with_its_last_name_and_leaves_the_layers_of_others() {
    let (host, registry) = (Host::new(), Registry::start());
    let [one, alias, other] = [("a:1", 1), ("a:2", 1), ("b:1", 2)].map(|(name, n)| registry.push(name, &numbered(n)));
    for reference in [&one, &alias, &other] {
        host.pull(reference).await;
    }
    host.delete(&one, &[]).await.unwrap();
    assert!(host.names().await == [alias.as_str(), &other] && host.disk() > 3 * SIZE);
    host.delete(&alias, &[]).await.unwrap();
    assert!(host.names().await == [other.as_str()] && host.disk() < 3 * SIZE);
    registry.push("b:1", &numbered(3));
    assert_eq!(look(&host.pull(&other).await, "ls"), ["f0", "f3"]);
    assert_eq!(host.names().await, [format!("{}/b@{}", registry.address(), numbered(2).digest()), other]);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_pull_gets_a_whole_image_while_all_that_can_go_is_evicted() {
    let host = Host::new();
    let references =
        [1, 2, 3].map(|number| numbered(number).write_layout(&host.dir.join("layout"), &number.to_string()));
    let pulls = futures::future::join_all(references.iter().map(async |reference| {
        for _ in 0..5 {
            let image = host.pull(reference).await;
            tokio::task::yield_now().await;
            assert!(image.layers.iter().all(|layer| fs::read_dir(layer).unwrap().count() == 1));
        }
    }));
    let evictions = async {
        loop {
            host.shrink(0, &[]).await;
        }
    };
    tokio::select! { _ = pulls => {}, () = evictions => {} }
}
