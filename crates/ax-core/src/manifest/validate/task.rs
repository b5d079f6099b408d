//! The rules for Tasks, and for the sandbox that conversations have too.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::Check;
use crate::egress::Rule;
use crate::manifest::{Problem, to_yaml};
use crate::model::ModelName;
use crate::quantity::Span;
use crate::resource::{Kind, Tags};
use crate::schedule::{check_cron, check_zone};
use crate::spec::{HOME, Profile, Retry, TaskSpec};

/// Linux allows a variable 128 KiB, and `AX_TASK_YAML` holds the name and the status too.
const MAX_TASK_BYTES: usize = 120 << 10;
const OWN_VARIABLES: [&str; 3] = ["AX_TASK_YAML", "AX_WORKSPACES_YAML", "AX_METADATA_URL"];

impl TaskSpec {
    /// Returns everything that is wrong with a run that has this spec and these tags, by the rules of a manifest.
    pub fn validate(&self, tags: &Tags) -> Vec<Problem> {
        let mut check = Check::default();
        check.tags(tags);
        check.task(self);
        check.task_size(tags, self);
        check.0
    }
}

impl Profile {
    /// Returns everything that is wrong with these settings of a sandbox.
    pub fn validate(&self) -> Vec<Problem> {
        let mut check = Check::default();
        check.profile(self);
        check.0
    }
}

impl Check {
    pub(super) fn task(&mut self, task: &TaskSpec) {
        self.bindings(task);
        self.profile(&task.profile);
        let has_both = !task.profile.snapshot.is_empty() && !task.workspaces.is_empty();
        self.that(
            !has_both,
            "spec.workspaces",
            "a run that has its files from spec.snapshot binds no Workspace; leave one out",
        );
        self.arguments("spec.command", &task.command);
        self.that(task.command.first().is_none_or(|program| !program.is_empty()), "spec.command[0]", "name a program");
        if let Some(retry) = &task.retry {
            self.retry(retry);
        }
        if let Some(schedule) = &task.schedule {
            self.parsed("spec.schedule.cron", check_cron(&schedule.cron));
            self.parsed("spec.schedule.timeZone", check_zone(&schedule.time_zone));
            let may_have_image = !task.profile.image.is_empty() || !task.profile.snapshot.is_empty();
            self.that(
                !task.command.is_empty() || may_have_image,
                "spec.schedule",
                "only a Task with a command or an image can have this",
            );
        }
        if let Some(notify) = &task.notify {
            self.url("spec.notify.url", &notify.url);
        }
        if let (Some(freeze), Some(suspend)) = (&task.idle.freeze_after, &task.idle.suspend_after) {
            let message = format_args!("{freeze} is longer than suspendAfter, {suspend}");
            self.that(freeze.duration() <= suspend.duration(), "spec.idle.freezeAfter", message);
        }
        if !task.profile.sandbox.runner.is_empty() {
            let at = "spec.sandbox.runner";
            self.absolute_path(at, Path::new(&task.profile.sandbox.runner));
            let may_have_image = !task.profile.image.is_empty() || !task.profile.snapshot.is_empty();
            self.that(may_have_image, at, "a runner is a program in an image; set spec.image");
        }
        if let Some(config) = &task.config {
            self.free("spec.config", config);
        }
    }

    pub(super) fn task_size(&mut self, tags: &Tags, task: &TaskSpec) {
        let size = to_yaml(&json!({"metadata": tags, "spec": task})).len();
        let message = format_args!(
            "the Task is {} KiB as YAML, over the limit of {} KiB that AX_TASK_YAML holds; \
             move long text to a Workspace's files",
            size.div_ceil(1024),
            MAX_TASK_BYTES >> 10
        );
        self.that(size <= MAX_TASK_BYTES, "spec", message);
    }

    fn bindings(&mut self, task: &TaskSpec) {
        let (mut names, mut paths) = (HashSet::new(), HashSet::new());
        let mounts: HashSet<_> = task.profile.mounts.iter().map(|mount| &mount.path).collect();
        for (index, binding) in task.workspaces.iter().enumerate() {
            let (name, at) = (&binding.name, format!("spec.workspaces[{index}].name"));
            self.repositories(&format!("spec.workspaces[{index}].git"), &binding.git);
            let is_named = (name.is_empty() && !binding.git.is_empty() || self.name(&at, Kind::Workspace, name))
                && self.that(names.insert(name), &at, format_args!("workspace {name:?} is bound twice"));
            let at = format!("spec.workspaces[{index}].path");
            let has_path = match binding.path.as_str() {
                "" => is_named,
                path => self.target(&at, Path::new(path), &task.profile),
            };
            if has_path {
                let path = PathBuf::from(binding.effective_path());
                let in_usr = task.profile.image.is_empty() && path.starts_with("/usr");
                self.that(!in_usr, &at, "with no image, /usr is the host's and is read-only; use another path");
                let hides_copies = !task.profile.copies.is_empty() && path == Path::new(HOME);
                self.that(!hides_copies, &at, "spec.copies makes the home folder; use another path");
                self.that(!mounts.contains(&path), &at, format_args!("path {path:?} is that of a mount too"));
                self.that(paths.insert(path.clone()), &at, format_args!("path {path:?} is used by an earlier binding"));
            }
        }
    }

    /// A place in the sandbox at which something is put.
    fn target(&mut self, at: &str, path: &Path, profile: &Profile) -> bool {
        let is_kernels = path.parent().is_none() || ["/proc", "/dev", "/sys"].iter().any(|own| path.starts_with(own));
        let is_hosts = profile.image.is_empty() && ["/usr", "/etc"].iter().any(|own| path == Path::new(own));
        self.absolute_path(at, path)
            && self.that(!is_kernels, at, "the sandbox has its own /, /proc, /dev and /sys; use another path")
            && self.that(!is_hosts, at, "with no image, ax provides /usr and /etc; use another path")
    }

    fn profile(&mut self, profile: &Profile) {
        self.image(&profile.image);
        if !profile.user.is_empty() {
            self.parsed("spec.user", crate::owner::check_user(&profile.user).map_err(crate::id::ParseError));
        }
        if !profile.snapshot.is_empty() {
            self.name("spec.snapshot", Kind::Snapshot, &profile.snapshot);
        }
        let is_name = profile.sandbox.runtime.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        self.that(is_name, "spec.sandbox.runtime", "give a runtime's name, such as native, gvisor or runc");
        self.resources(&profile.resources);
        for (index, variable) in profile.env.iter().enumerate() {
            let (name, at) = (variable.name.as_str(), format!("spec.env[{index}].name"));
            let valid = name.bytes().all(|b| b.is_ascii_graphic() && b != b'=');
            self.that(!name.is_empty(), &at, "name is required");
            // What follows an "=" may be a secret, so the name is not quoted.
            self.that(valid, &at, "a variable's name is ASCII, with no space and no \"=\"");
            self.that(!OWN_VARIABLES.contains(&name), &at, format_args!("ax sets {name} itself; use another name"));
            self.no_nul(format_args!("spec.env[{index}].value"), &variable.value);
        }
        for (index, mount) in profile.mounts.iter().enumerate() {
            self.target(&format!("spec.mounts[{index}].path"), &mount.path, profile);
        }
        for (index, copy) in profile.copies.iter().enumerate() {
            let at = format!("spec.copies[{index}].path");
            match copy.text {
                Some(_) => self.that(copy.path.as_os_str().is_empty(), &at, "a copy has a path or a text; remove one"),
                None => self.absolute_path(&at, &copy.path),
            };
            let (at, to) = (format!("spec.copies[{index}].to"), Path::new(&copy.to));
            if self.absolute_path(&at, to) {
                let is_below = to.parent().is_some_and(|parent| parent.starts_with(HOME));
                self.that(is_below, &at, format_args!("a copy goes below {HOME}; mount what belongs elsewhere"));
            }
        }
        for (index, folder) in profile.search_path.iter().enumerate() {
            let at = format!("spec.searchPath[{index}]");
            self.absolute_path(&at, Path::new(folder));
            self.that(!folder.contains(':'), &at, "a folder in PATH has no \":\"; list each on its own");
        }
        if let Some(gateway) = &profile.gateway {
            self.name("spec.gateway.name", Kind::Gateway, &gateway.name);
        }
        for (index, rule) in profile.allow.iter().enumerate() {
            self.parsed(format_args!("spec.allow[{index}]"), rule.parse::<Rule>());
        }
        if let Some(model) = &profile.model {
            if model.name.contains('/') {
                self.parsed("spec.model.name", model.name.parse::<ModelName>());
            } else {
                self.name("spec.model.name", Kind::Model, &model.name);
            }
        }
        let budget = &profile.budget;
        for (key, is_positive) in [
            ("tokens", budget.tokens != Some(0)),
            ("modelCalls", budget.model_calls != Some(0)),
            ("costUSD", budget.cost_usd.is_none_or(|cost| cost.is_finite() && cost > 0.0)),
            ("timeout", budget.timeout.as_ref().is_none_or(|timeout| !timeout.duration().is_zero())),
        ] {
            self.that(is_positive, format_args!("spec.budget.{key}"), "a budget is above zero; for none, leave it out");
        }
    }

    fn retry(&mut self, retry: &Retry) {
        if let Some(initial) = &retry.initial_backoff {
            let longest = retry.max_backoff.clone().unwrap_or_else(|| Span::from(Duration::from_secs(300)));
            let message = format_args!("{initial} is longer than maxBackoff, {longest}");
            self.that(initial.duration() <= longest.duration(), "spec.retry.initialBackoff", message);
        }
        let grows = retry.backoff_multiplier.is_none_or(|multiplier| multiplier.is_finite() && multiplier >= 1.0);
        self.that(grows, "spec.retry.backoffMultiplier", "the multiplier is at least 1");
    }
}
