//! Shows a sandbox's limits in gVisor's own cgroups, where programs such as the JVM look for them. These enforce nothing:
//! the host's cgroups around gVisor do.

use std::path::Path;
use std::{fs, io};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use crate::spec::Limits;

const TOP: &str = "/sys/fs/cgroup";
const PERIOD_MICROSECONDS: u64 = 100_000;

pub(in crate::inside) fn show(limits: Limits) -> io::Result<()> {
    // Early releases have no cgroups.
    if !Path::new(TOP).exists() || (limits.cpu_millis, limits.memory_bytes) == (None, None) {
        return Ok(());
    }
    let quota = limits.cpu_millis.map(|millis| millis.saturating_mul(PERIOD_MICROSECONDS / 1000));
    mount("tmpfs", TOP, "tmpfs", MountFlags::empty(), c"mode=0755")?;
    for (controller, limit) in [
        (c"cpu", quota.map(|quota| ("cpu.cfs_quota_us", quota))),
        (c"cpuacct", None),
        (c"cpuset", None),
        (c"memory", limits.memory_bytes.map(|bytes| ("memory.limit_in_bytes", bytes))),
    ] {
        let folder = Path::new(TOP).join(&*controller.to_string_lossy());
        fs::create_dir(&folder)?;
        if let Some((file, value)) = limit {
            mount("cgroup", &folder, "cgroup", MountFlags::empty(), controller)?;
            fs::write(folder.join(file), value.to_string())?;
            unmount(&folder, UnmountFlags::empty())?;
        }
        mount("cgroup", &folder, "cgroup", MountFlags::RDONLY, controller)?;
    }
    Ok(mount_remount(TOP, MountFlags::RDONLY, "")?)
}
