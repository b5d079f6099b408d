//! Packs in an S3-compatible bucket, and their list in PostgreSQL. Requests are retried until the bucket answers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use ax_core::id::Atespace;
use ax_snapshot::{Listing, PackStore};
use ax_store::Postgres;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Handle;

const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
const DEFAULT_CACHE: u64 = 10 << 30;
const PROBE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    /// The prefix of all packs. It ends in the database's id, so two logs in one bucket do not collect each other's
    /// packs.
    root: Path,
    pub(crate) database: Postgres,
    runtime: Handle,
    cache_size: Option<u64>,
}

/// Returns the bucket's location as the database records it. The endpoint is left out, because it may change.
pub fn place(bucket: &ax_config::Bucket) -> String {
    format!("s3://{}/{}", bucket.name, bucket.prefix)
}

impl Bucket {
    /// Opens the bucket, and checks that it is writable.
    pub async fn open(bucket: &ax_config::Bucket, database: &Postgres) -> anyhow::Result<Self> {
        let id = database.setting_or_insert("id", &uuid::Uuid::new_v4().simple().to_string()).await?;
        let root = Path::from_iter(bucket.prefix.split('/').chain([id.as_str()]));
        let cache_size = bucket.cache_size.as_ref().map(|size| size.whole());
        let opening = async {
            let store = Arc::new(client(bucket)?);
            let probe = Path::from(format!("{root}/.probe"));
            let put = |patience| tokio::time::timeout(patience, store.put(&probe, "ax".into()));
            // A healthy store can hang on one request, as when servers start together, so try twice.
            match put(PROBE / 3).await {
                Ok(answer) => answer?,
                Err(_) => put(PROBE).await.context("it does not answer")??,
            };
            anyhow::Ok(store)
        };
        // The library's errors quote their causes already.
        let store = opening.await.map_err(|why| anyhow::anyhow!("cannot write to {}: {why}", place(bucket)))?;
        Ok(Self { store, root, database: database.clone(), runtime: Handle::current(), cache_size })
    }

    /// How much of the bucket a server keeps on a file system of `volume` bytes.
    pub(crate) fn cache_bytes(&self, volume: u64) -> u64 {
        self.cache_size.unwrap_or(DEFAULT_CACHE.min(volume / 8))
    }

    fn path(&self, atespace: &Atespace, name: &str) -> Path {
        Path::from(format!("{}/{atespace}/{name}", self.root))
    }

    /// Runs `work` on the runtime, and blocks this thread until it has finished.
    fn wait<T, F>(&self, atespace: &Atespace, work: impl FnOnce(Self, Atespace) -> F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        let ((sender, result), work) = (std::sync::mpsc::channel(), work(self.clone(), atespace.clone()));
        self.runtime.spawn(async move { drop(sender.send(work.await)) });
        result.recv().map_err(|_| io::Error::other("the server is stopping"))?.map_err(io::Error::other)
    }
}

fn client(bucket: &ax_config::Bucket) -> anyhow::Result<AmazonS3> {
    // This fails only where a provider is installed already.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(&bucket.name).with_retry(retry);
    let has = |keys: &[Key]| keys.iter().all(|key| builder.get_config_value(key).is_some());
    ensure!(
        bucket.instance_role
            || has(&[Key::AccessKeyId])
            || has(&[Key::WebIdentityTokenFile, Key::RoleArn])
            || has(&[Key::ContainerCredentialsRelativeUri])
            || has(&[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile]),
        "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or snapshots.s3.instance_role"
    );
    if let Some(endpoint) = &bucket.endpoint {
        builder = builder.with_config(Key::S3Endpoint, endpoint).with_allow_http(endpoint.starts_with("http://"));
    }
    if let Some(region) = &bucket.region {
        builder = builder.with_region(region);
    }
    // Enough for a full pack on a slow link.
    Ok(builder.with_config(Key::Client(ClientConfigKey::Timeout), "120s").build()?)
}

/// Retries a request until it succeeds or finds nothing. Refusals are retried too, because the operator must fix them
/// and they must not fail a run.
async fn patiently<T, F: Future<Output = object_store::Result<T>>>(request: impl Fn() -> F) -> object_store::Result<T> {
    let mut pause = PAUSES.0;
    loop {
        match request().await {
            Err(error) if !matches!(error, object_store::Error::NotFound { .. }) => {
                tracing::warn!("the store of snapshots is away, and is asked again in {pause:?}: {error}");
            }
            done => return done,
        }
        tokio::time::sleep(pause).await;
        pause = PAUSES.1.min(pause * 2);
    }
}

impl PackStore for Bucket {
    fn put(&self, atespace: &Atespace, name: &str, pack: Vec<u8>, head: usize) -> io::Result<()> {
        let (path, name, pack) = (self.path(atespace, name), name.to_owned(), Bytes::from(pack));
        self.wait(atespace, |bucket, atespace| async move {
            patiently(|| bucket.store.put(&path, pack.clone().into())).await?;
            Ok(bucket.database.add_pack(&atespace, &name, &pack[..head], pack.len()).await?)
        })
    }

    fn get(&self, atespace: &Atespace, name: &str) -> io::Result<Vec<u8>> {
        let path = self.path(atespace, name);
        self.wait(atespace, |bucket, _| async move {
            let (store, path) = (&bucket.store, &path);
            Ok(patiently(|| async move { store.get(path).await?.bytes().await }).await?.into())
        })
    }

    fn list(&self, atespace: &Atespace, after: i64) -> io::Result<Listing> {
        self.wait(atespace, |bucket, atespace| async move {
            let page = bucket.database.packs(&atespace, after).await?;
            Ok(Listing { generation: page.generation, packs: page.packs })
        })
    }

    fn stored_names(&self, atespace: &Atespace) -> io::Result<Vec<String>> {
        let folder = self.path(atespace, "");
        self.wait(atespace, |bucket, _| async move {
            let found: Vec<ObjectMeta> = patiently(|| bucket.store.list(Some(&folder)).try_collect()).await?;
            Ok(found.iter().filter_map(|object| object.location.filename().map(String::from)).collect())
        })
    }

    fn remove(&self, atespace: &Atespace, names: Vec<String>) -> io::Result<()> {
        let paths = Vec::from_iter(names.iter().map(|name| self.path(atespace, name)));
        self.wait(atespace, |bucket, atespace| async move {
            bucket.database.remove_packs(&atespace, &names).await?;
            let deleting = bucket.store.delete_stream(stream::iter(paths).map(Ok).boxed());
            Ok(deleting.try_for_each(|_| std::future::ready(Ok(()))).await?)
        })
    }

    fn stored_bytes(&self, atespace: &Atespace) -> io::Result<u64> {
        self.wait(atespace, |bucket, atespace| async move { Ok(bucket.database.pack_bytes(&atespace).await?) })
    }
}
