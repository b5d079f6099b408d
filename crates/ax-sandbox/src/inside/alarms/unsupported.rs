//! Stands in for `tracee` on other processors than x86-64. There any process counts as one that may have an alarm.

use rustix::process::WaitStatus;

pub(super) enum Tracee {}

impl Tracee {
    pub(super) fn attach(_: i32) -> Option<Self> {
        None
    }

    pub(super) fn pid(&self) -> i32 {
        match *self {}
    }

    pub(super) fn advance(&mut self, _: WaitStatus) -> Option<bool> {
        match *self {}
    }
}
