//! The operator's settings for every sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use ax_core::id::Atespace;
use ax_core::quantity::{Quantity, Span};

use crate::yaml::Field;

/// The name of the runtime that is ax's own sandbox.
pub const NATIVE: &str = "native";
/// The key in `required_runtimes` for every atespace that is not listed.
const OTHERS: &str = "*";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sandbox {
    /// Whether a run may start without a CPU or memory limit that the host cannot enforce.
    pub allow_unenforced_limits: bool,
    pub default_disk_limit: Option<Quantity>,
    pub default_memory_limit: Option<Quantity>,
    /// How much disk the layers that no sandbox uses may take.
    pub layer_cache_size: Option<Quantity>,
    /// The time between two snapshots of a sandbox whose files keep changing.
    pub snapshot_interval: Option<Duration>,
    /// How many Tasks run at once.
    pub max_tasks: Option<u32>,
    /// The private registries that any user may pull from.
    pub open_registries: Vec<String>,
    /// For a registry, the places that are asked before it, each as `[SCHEME://]HOST[:PORT][/PATH]`.
    pub registry_mirrors: BTreeMap<String, Vec<String>>,
    /// How much disk the unpacked images may take.
    pub image_cache_size: Option<Quantity>,
    /// The runtime of a run that names none.
    pub default_runtime: Option<String>,
    /// The runtime that each atespace must use.
    pub required_runtimes: BTreeMap<String, String>,
    /// The operator's runtimes, which add to or replace the built-in `gvisor` and `runc`.
    pub runtimes: BTreeMap<String, Runtime>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Runtime {
    /// An absolute path, or a name to look for in `PATH`.
    pub program: String,
    pub args: Vec<String>,
    pub kind: RuntimeKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuntimeKind {
    Gvisor,
    Runc,
}

const BUILT_IN: [(&str, &str, RuntimeKind); 2] =
    [("gvisor", "runsc", RuntimeKind::Gvisor), ("runc", "runc", RuntimeKind::Runc)];

/// Returns the canonical name of a runtime. `runsc` is another name for `gvisor`.
fn canonical_name(name: &str) -> &str {
    if name == "runsc" { "gvisor" } else { name }
}

impl Sandbox {
    pub(super) fn read(sandbox: &Field<'_>) -> Self {
        let [
            unenforced,
            disk,
            memory,
            interval,
            tasks,
            registries,
            mirrors,
            cache,
            layers,
            default,
            required,
            runtimes,
        ] = sandbox.keys([
            "allow_unenforced_limits",
            "default_disk_limit",
            "default_memory_limit",
            "snapshot_interval",
            "max_tasks",
            "open_registries",
            "registry_mirrors",
            "image_cache_size",
            "layer_cache_size",
            "runtime",
            "required_runtimes",
            "runtimes",
        ]);
        let registry = |registry: &Field<'_>| {
            let is_host = |text: &str| !text.is_empty() && !text.contains(['/', ' ']);
            registry.parse("HOST or HOST:PORT, such as localhost:5000", |text| is_host(text).then(|| text.into()))
        };
        let mirror = |mirror: &Field<'_>| {
            mirror.parse("[http://]HOST[:PORT][/PATH], such as mirror.gcr.io", |text| {
                let place = ["http://", "https://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
                let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:/".contains(c);
                let is_place = place.starts_with(char::is_alphanumeric) && !place.contains("//");
                (is_place && place.chars().all(is_plain)).then(|| text.into())
            })
        };
        let mirrors_of = |(name, field): (&str, Field<'_>)| {
            if !(name == "localhost" || name.contains(['.', ':'])) || name.contains(['/', ' ']) {
                field.error("is not the name of a registry, such as docker.io or localhost:5000");
            }
            let name = if ["index.docker.io", "registry-1.docker.io"].contains(&name) { "docker.io" } else { name };
            (name.to_owned(), field.items().iter().filter_map(mirror).collect())
        };
        let mut read = Self {
            registry_mirrors: mirrors.entries().into_iter().map(mirrors_of).collect(),
            image_cache_size: cache.parse("a size such as 200Gi", |text| text.parse().ok()),
            allow_unenforced_limits: unenforced.flag().unwrap_or(false),
            default_disk_limit: disk.parse("a size such as 20Gi", |text| text.parse().ok()),
            default_memory_limit: memory.parse("a size above zero, such as 4Gi", |text| {
                text.parse().ok().filter(|size: &Quantity| size.whole() > 0)
            }),
            layer_cache_size: layers.parse("a size such as 10Gi", |text| text.parse().ok()),
            snapshot_interval: interval.parse("a duration above zero, such as 30s", |text| {
                text.parse().ok().as_ref().map(Span::duration).filter(|interval| !interval.is_zero())
            }),
            max_tasks: tasks.integer(1..=100_000),
            open_registries: registries.items().iter().filter_map(registry).collect(),
            runtimes: runtimes.entries().into_iter().filter_map(|(name, field)| Runtime::read(name, &field)).collect(),
            ..Self::default()
        };
        let known = |field: &Field<'_>| {
            let is_known = |name: &str| name == NATIVE || read.runtime(name).is_some();
            field.parse(format_args!("one of {}", read.names()), |name| {
                is_known(canonical_name(name)).then(|| canonical_name(name).to_owned())
            })
        };
        let requirement = |(atespace, field): (&str, Field<'_>)| {
            if atespace != OTHERS && atespace.parse::<Atespace>().is_err() {
                field.error(format_args!("is neither the name of an atespace nor \"{OTHERS}\""));
            }
            Some((atespace.to_owned(), known(field.required())?))
        };
        let chosen = (known(&default), required.entries().into_iter().filter_map(requirement).collect());
        (read.default_runtime, read.required_runtimes) = chosen;
        read
    }

    /// Returns the runtime for a run that asks for `asked`. An empty `asked` means no preference.
    pub fn runtime_for<'a>(&'a self, atespace: &Atespace, asked: &'a str) -> Result<&'a str, String> {
        let required = self.required_runtimes.get(atespace.as_str()).or_else(|| self.required_runtimes.get(OTHERS));
        match (required, canonical_name(asked)) {
            (Some(required), asked) if asked.is_empty() || asked == required => Ok(required),
            (Some(required), _) => Err(format!(
                "atespace \"{atespace}\" requires the runtime {required:?}, not {asked:?}; leave sandbox.runtime out"
            )),
            (None, "") => Ok(self.default_runtime.as_deref().unwrap_or(NATIVE)),
            (None, asked) => Ok(asked),
        }
    }

    pub fn runtime(&self, name: &str) -> Option<Runtime> {
        let built_in = BUILT_IN.into_iter().find(|(known, ..)| *known == name);
        let built_in = built_in.map(|(_, program, kind)| Runtime { program: program.into(), args: Vec::new(), kind });
        self.runtimes.get(name).cloned().or(built_in)
    }

    /// Lists the names of all runtimes, for an error message.
    pub fn names(&self) -> String {
        let own = self.runtimes.keys().map(String::as_str).filter(|name| BUILT_IN.iter().all(|known| known.0 != *name));
        [NATIVE].into_iter().chain(BUILT_IN.map(|known| known.0)).chain(own).collect::<Vec<_>>().join(", ")
    }
}

impl Runtime {
    fn read(name: &str, runtime: &Field<'_>) -> Option<(String, Self)> {
        let [program, args, kind] = runtime.keys(["program", "args", "kind"]);
        if name == NATIVE {
            runtime.error("is ax's own sandbox; give the runtime another name");
        }
        let is_program = |text: &str| text.starts_with('/') || !text.contains('/');
        let program = program
            .required()
            .parse("an absolute path, or a name in PATH", |text| is_program(text).then(|| text.into()));
        let built_in = BUILT_IN.into_iter().find(|known| known.0 == canonical_name(name)).map(|known| known.2);
        let kind = if built_in.is_some() { &kind } else { kind.required() };
        let kind = kind.choice(&[("gvisor", RuntimeKind::Gvisor), ("runc", RuntimeKind::Runc)]).or(built_in);
        let args = args.items().iter().filter_map(Field::string).collect();
        Some((canonical_name(name).into(), Self { program: program?, args, kind: kind? }))
    }
}
