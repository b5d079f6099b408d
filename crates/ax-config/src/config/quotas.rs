//! How much each atespace may use.

use std::collections::HashMap;

use ax_core::id::Atespace;
use ax_core::quantity::Quantity;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quotas {
    /// Under `"*"`.
    usual: Quota,
    own: HashMap<Atespace, Quota>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quota {
    pub running_tasks: Option<u32>,
    /// What the running Tasks reserve together, like `memory`.
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
    pub open_turns: Option<u32>,
    /// Of those that are stored, whatever their phase.
    pub runs: Option<u32>,
    pub storage: Option<Quantity>,
}

impl Quotas {
    pub(super) fn read(section: &Field<'_>) -> Self {
        let (usual, named): (Vec<_>, Vec<_>) = section.entries().into_iter().partition(|(name, _)| *name == "*");
        let usual = usual.first().map(|(_, field)| Quota::read(field, &Quota::default())).unwrap_or_default();
        let own = |(name, field): (&str, Field<'_>)| {
            let atespace = name.parse::<Atespace>().ok().filter(|_| !name.is_empty());
            if atespace.is_none() {
                field.error(r#"is not the name of an atespace, or "*" for each"#);
            }
            Some((atespace?, Quota::read(&field, &usual)))
        };
        Self { own: named.into_iter().filter_map(own).collect(), usual }
    }

    pub fn of(&self, atespace: &Atespace) -> &Quota {
        self.own.get(atespace).unwrap_or(&self.usual)
    }
}

impl Quota {
    /// A key that is not set is as in `usual`.
    fn read(quota: &Field<'_>, usual: &Self) -> Self {
        let [running_tasks, cpu, memory, open_turns, runs, storage] =
            quota.keys(["running_tasks", "cpu", "memory", "open_turns", "runs", "storage"]);
        let amount = |field: Field<'_>, what: &str| field.parse(what, |text| text.parse::<Quantity>().ok());
        Self {
            running_tasks: running_tasks.integer(0..=u32::MAX).or(usual.running_tasks),
            cpu: amount(cpu, "a number of cores, such as 8 or 500m").or_else(|| usual.cpu.clone()),
            memory: amount(memory, "a size such as 16Gi").or_else(|| usual.memory.clone()),
            open_turns: open_turns.integer(0..=u32::MAX).or(usual.open_turns),
            runs: runs.integer(0..=u32::MAX).or(usual.runs),
            storage: amount(storage, "a size such as 50Gi").or_else(|| usual.storage.clone()),
        }
    }

    /// Whether it can keep a Task in the queue.
    pub fn limits_tasks(&self) -> bool {
        self.running_tasks.is_some() || self.cpu.is_some() || self.memory.is_some()
    }
}
