//! The keys of Google's AX that ax does not support, each with advice on what to do instead.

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

/// Reports each of `keys` that is set to something other than an empty or disabled value.
pub(super) fn refuse(section: &mut Field<'_>, keys: Keys) {
    for (key, advice) in keys {
        let field = section.take(key);
        if !field.is_off() {
            field.error(format_args!("is a key of Google's AX that ax does not support; {advice}"));
        }
    }
}
