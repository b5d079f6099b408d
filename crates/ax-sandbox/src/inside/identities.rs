//! Who a child of PID 1 becomes.
//!
//! In a sandbox with users, commands run in a user namespace below that of PID 1. Root's capabilities hold only there,
//! and so not over the mounts, the network or PID 1, which belong to the one above. PID 1 owns the lower namespace, so
//! it can signal and examine any command. gVisor cannot join a user namespace: there commands stay in that of PID 1
//! with fewer capabilities, and the filter shields PID 1.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ax_core::owner::{Account, IdMap, Ids, ROOT_IDS};
use rustix::fs::{FileType, Mode, OFlags, fchown, fstat, open};
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::termios::isatty;

use super::command::limit_processes;
use super::privileges::{self, ROOT_CAPABILITIES};
use super::role::Role;
use crate::error::{Context, Error};
use crate::identity::init_ids;
use crate::login::Login;
use crate::namespace;
use crate::requirements::namespaces_refused;
use crate::spec::Users;

const ACTION: &str = "become the command's user";

#[derive(Default)]
pub(super) struct Identities {
    /// None where commands run as `agent`, or are an OCI runtime.
    users: Option<Users>,
    /// The user namespace in which the sandbox has a root.
    namespace: Option<OwnedFd>,
    /// With a single id, the namespace in which that id is the sandbox's own user, unless that is root.
    own_namespace: Option<OwnedFd>,
}

impl Identities {
    /// The caller has all its capabilities, has not changed its root, and has not made a pid namespace for its children.
    pub(super) fn create(users: Option<&Users>, pids: Option<u64>, role: Role<'_>) -> Result<Self, Error> {
        let Some(users) = users else { return Ok(Self::default()) };
        let create = |inner: IdMap| {
            // A new namespace takes its creator's limit as that on the processes of all its users together.
            let prepare = || privileges::become_agent().map_err(io::Error::other).and_then(|()| limit_processes(pids));
            // SAFETY: PID 1 has one thread.
            let made = unsafe { namespace::create(prepare, |_, it| namespace::write_maps(it, inner, init_ids())) };
            made.map_err(|cause| namespaces_refused("create the commands' user namespace", cause))
        };
        let (all, single) = (IdMap::range(ROOT_IDS, (1, 1)), |(uid, gid): Ids| create(IdMap::single(uid, gid)));
        let (namespace, own_namespace) = match (role, users.has_single_id) {
            (Role::Gvisor, _) | (Role::Outer(_), true) => (None, None),
            (_, false) => (Some(create(all)?), None),
            (_, true) => {
                let own = Some(users.account.ids()).filter(|own| *own != ROOT_IDS);
                (Some(single(ROOT_IDS)?), own.map(single).transpose()?)
            }
        };
        Ok(Self { users: Some(users.clone()).filter(|_| !matches!(role, Role::Outer(_))), namespace, own_namespace })
    }

    /// The commands' user namespace, if it has more than one id.
    pub(super) fn wide_namespace(&self) -> Option<&OwnedFd> {
        self.namespace.as_ref().filter(|_| self.users.as_ref().is_none_or(|users| !users.has_single_id))
    }

    /// Gives a process of ax's own the rights to every file of the sandbox.
    pub(super) fn become_helper(&self) -> io::Result<()> {
        self.namespace.iter().try_for_each(namespace::enter)
    }

    /// Makes the caller `user`, and hands `streams` to them so that they can open `/dev/stdout`.
    pub(super) fn become_user(&self, user: &str, streams: &[OwnedFd]) -> Result<Account, Error> {
        let Some(users) = &self.users else {
            // An OCI runtime is root in the namespace, and the guest that it starts limits the commands.
            self.become_helper().context(ACTION)?;
            return Ok(Login::agent(user)?.account);
        };
        let root = open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).context(ACTION)?;
        let login = Login::find(users, user, root.as_fd())?;
        let is_own = login.account.uid == users.account.uid;
        if let Some(namespace) = self.own_namespace.as_ref().filter(|_| is_own).or(self.namespace.as_ref()) {
            namespace::enter(namespace)
                .and_then(|()| privileges::limit_bounding_set(ROOT_CAPABILITIES))
                .context(ACTION)?;
        } else if users.has_single_id && !is_own {
            let cause =
                "under gVisor, a server with a single id has only the run's own user; `ax doctor` gives the fix";
            return Err(Error::BadUser { user: user.into(), cause: cause.into() });
        }
        if !users.has_single_id {
            streams.iter().for_each(|stream| hand_over(stream, login.account.ids()));
            login.assume().and_then(|()| Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)).context(ACTION)?;
        }
        Ok(login.account)
    }
}

fn hand_over(stream: &OwnedFd, (uid, gid): Ids) {
    let is_pipe = || fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
    if uid != 0 && (is_pipe() || isatty(stream)) {
        // The stream itself works either way.
        let _ = fchown(stream, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    }
}
