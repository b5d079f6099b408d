//! Fits the caches into a volume whose size its file system does not show, such as an `emptyDir` with a `sizeLimit`.

use ax_core::quantity::Quantity;

use super::Config;

/// No default is raised above this, which is the largest of the usual defaults.
const LARGEST_SANDBOX: u64 = 20 << 30;
const LARGEST_CACHE: u64 = 10 << 30;

impl Config {
    /// Sets the sizes that the file leaves out, so that the caches take half of `volume`. The other half is for the live
    /// sandboxes. It fails if the sizes that the file sets do not fit.
    pub fn fit_into(&mut self, volume: &Quantity) -> Result<(), String> {
        let share = |part: u64, most: u64| (volume.whole() / part).min(most).max(1).to_string().parse().ok();
        let mut caches = vec![
            ("sandbox.image_cache_size", &mut self.sandbox.image_cache_size, share(4, u64::MAX)),
            ("sandbox.layer_cache_size", &mut self.sandbox.layer_cache_size, share(8, LARGEST_CACHE)),
        ];
        let of_bucket = self.bucket.as_mut().map(|bucket| &mut bucket.cache_size);
        caches.extend(of_bucket.map(|size| ("snapshots.s3.cache_size", size, share(8, LARGEST_CACHE))));
        let set = || caches.iter().filter_map(|(key, size, _)| Some((*key, Option::as_ref(size)?.whole())));
        if set().map(|(_, bytes)| bytes).sum::<u64>() >= volume.whole() {
            let keys = Vec::from_iter(set().map(|(key, _)| key)).join(" and ");
            return Err(format!(
                "the caches would fill all {volume} of AX_HOME_SIZE; lower {keys}, or use a larger volume"
            ));
        }
        for (_, size, default) in caches {
            *size = size.take().or(default);
        }
        let disk = &mut self.sandbox.default_disk_limit;
        *disk = disk.take().or_else(|| share(4, LARGEST_SANDBOX));
        Ok(())
    }
}
