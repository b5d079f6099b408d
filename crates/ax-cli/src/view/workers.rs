//! The table of `ax get workers`.

use ax_core::worker::{Role, Worker};
use indicatif::BinaryBytes;

use super::table::{Table, row};
use crate::text;

pub(crate) fn table(workers: &[Worker], wide: bool) -> String {
    let mut rows = vec![row(&[
        "NAME", "ROLE", "STATUS", "RUNS", "TASKS", "CPU", "MEMORY", "ADDRESS", "VERSION", "STARTED", "KEY",
    ])];
    for Worker {
        name,
        address,
        role,
        draining,
        sandbox_fault,
        version,
        started_at,
        capacity,
        load,
        runs,
        keys,
        key_in_use,
    } in workers
    {
        let share = |show: fn(u64) -> String, used, all| match role {
            Role::Api => "-".into(),
            _ => format!("{}/{}", show(used), show(all)),
        };
        let others = keys.iter().filter(|key| *key != key_in_use).map(|key| format!(" (+{key})"));
        rows.push(vec![
            name.clone(),
            role.name().into(),
            match sandbox_fault {
                _ if *draining => "Draining",
                Some(_) => "NotReady",
                None => "Ready",
            }
            .into(),
            runs.to_string(),
            share(|tasks| tasks.to_string(), load.tasks, capacity.tasks),
            share(|millis| (millis as f64 / 1000.0).to_string(), load.cpu_millis, capacity.cpu_millis),
            share(
                |bytes| format!("{:.1}", BinaryBytes(bytes)).replace(' ', ""),
                load.memory_bytes,
                capacity.memory_bytes,
            ),
            address.clone(),
            version.clone(),
            format!("{started_at:.0}"),
            if keys.is_empty() { "-".into() } else { key_in_use.clone() + &others.collect::<String>() },
        ]);
    }
    if !wide {
        rows.iter_mut().for_each(|row| row.truncate(7));
    }
    let faults = workers.iter().filter_map(|Worker { name, sandbox_fault, .. }| {
        Some(format!("\n{}\n", text::line(&format!("{name} cannot make a sandbox: {}", sandbox_fault.as_ref()?))))
    });
    [Table::default().render(&rows)].into_iter().chain(faults).collect()
}
