//! The operator's settings for every sandbox.

use ax_core::quantity::Quantity;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sandbox {
    /// A run goes without a CPU or memory limit that the host cannot enforce, and does not fail.
    pub allow_unenforced_limits: bool,
    pub default_disk_limit: Option<Quantity>,
    /// The registries that everybody may pull from, though they are not public.
    pub open_registries: Vec<String>,
}

impl Sandbox {
    pub(super) fn read(sandbox: &Field<'_>) -> Self {
        let [unenforced, disk, registries] =
            sandbox.keys(["allow_unenforced_limits", "default_disk_limit", "open_registries"]);
        let registry = |registry: &Field<'_>| {
            let is_host = |text: &str| !text.is_empty() && !text.contains(['/', ' ']);
            registry.parse("HOST or HOST:PORT, such as localhost:5000", |text| is_host(text).then(|| text.into()))
        };
        Self {
            allow_unenforced_limits: unenforced.choice(&[("true", true), ("false", false)]).unwrap_or(false),
            default_disk_limit: disk.parse("a size such as 20Gi", |text| text.parse().ok()),
            open_registries: registries.items().iter().filter_map(registry).collect(),
        }
    }
}
