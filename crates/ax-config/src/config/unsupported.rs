//! The keys of Google's AX that have no effect here, each with what to do in its place.

use crate::yaml::Field;

type Keys = &'static [(&'static str, &'static str)];

const HARNESS: &str = "run the harness yourself and list it in registry.remote_agents with \"protocol: harness\"";
const AGENT: &str = "run the agent yourself and list it in registry.remote_agents";

pub(super) const TOP: Keys =
    &[("antigravity", HARNESS), ("ate", "remove it, as ax does not use Agent Substrate"), ("harnesses", HARNESS)];
pub(super) const SKILLS: Keys = &[("registries", "name the skills under skills.dirs or skills.git")];
pub(super) const REGISTRY: Keys = &[
    ("antigravity", HARNESS),
    ("antigravity-interactions", HARNESS),
    ("colab_agents", AGENT),
    ("substrate", HARNESS),
    ("substrate_agents", AGENT),
];

/// Refuses those of `keys` that ask for something.
pub(super) fn refuse(section: &mut Field<'_>, keys: Keys) {
    for (key, way_out) in keys {
        let field = section.take(key);
        if !field.is_off() {
            field.error(format_args!("is a key of Google's AX that ax does not support; {way_out}"));
        }
    }
}
