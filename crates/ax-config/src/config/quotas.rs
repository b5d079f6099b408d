//! How much each atespace may use.

use std::collections::HashMap;

use ax_core::id::Atespace;
use ax_core::quantity::Quantity;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quotas {
    /// The quota under `"*"`, which applies to each atespace without its own.
    default: Quota,
    by_atespace: HashMap<Atespace, Quota>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quota {
    pub running_tasks: Option<u32>,
    /// This and `memory` limit what the running Tasks reserve together.
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
    pub open_turns: Option<u32>,
    /// The limit on stored runs, whatever their phase.
    pub runs: Option<u32>,
    pub storage: Option<Quantity>,
}

impl Quotas {
    pub(super) fn read(section: &Field<'_>) -> Self {
        let (default, named): (Vec<_>, Vec<_>) = section.entries().into_iter().partition(|(name, _)| *name == "*");
        let default = default.first().map(|(_, field)| Quota::read(field, &Quota::default())).unwrap_or_default();
        let by_atespace = |(name, field): (&str, Field<'_>)| {
            let atespace = name.parse::<Atespace>().ok().filter(|_| !name.is_empty());
            if atespace.is_none() {
                field.error(r#"is not the name of an atespace, or "*" for each"#);
            }
            Some((atespace?, Quota::read(&field, &default)))
        };
        Self { by_atespace: named.into_iter().filter_map(by_atespace).collect(), default }
    }

    pub fn of(&self, atespace: &Atespace) -> &Quota {
        self.by_atespace.get(atespace).unwrap_or(&self.default)
    }
}

impl Quota {
    /// Reads a quota. A key that is not set takes its value from `default`.
    fn read(quota: &Field<'_>, default: &Self) -> Self {
        let [running_tasks, cpu, memory, open_turns, runs, storage] =
            quota.keys(["running_tasks", "cpu", "memory", "open_turns", "runs", "storage"]);
        let amount = |field: Field<'_>, what: &str| field.parse(what, |text| text.parse::<Quantity>().ok());
        Self {
            running_tasks: running_tasks.integer(0..=u32::MAX).or(default.running_tasks),
            cpu: amount(cpu, "a number of cores, such as 8 or 500m").or_else(|| default.cpu.clone()),
            memory: amount(memory, "a size such as 16Gi").or_else(|| default.memory.clone()),
            open_turns: open_turns.integer(0..=u32::MAX).or(default.open_turns),
            runs: runs.integer(0..=u32::MAX).or(default.runs),
            storage: amount(storage, "a size such as 50Gi").or_else(|| default.storage.clone()),
        }
    }

    /// Whether this quota can keep a Task waiting in the queue.
    pub fn limits_tasks(&self) -> bool {
        self.running_tasks.is_some() || self.cpu.is_some() || self.memory.is_some()
    }
}
