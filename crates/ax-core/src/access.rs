//! Roles: who may do what in which atespace.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::id::Atespace;
use crate::manifest::{Body, Manifest};
use crate::resource::Kind;

/// Each role includes the rights of the roles before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    Viewer,
    User,
    Admin,
}

impl Role {
    pub const ALL: [(&str, Self); 3] = [("viewer", Self::Viewer), ("user", Self::User), ("admin", Self::Admin)];

    /// The role needed to change a resource of this kind. Gateways, Models and Secrets need an admin, because they
    /// decide where credentials go.
    pub fn to_change(kind: Kind) -> Self {
        if kind.is_run() || matches!(kind, Kind::Workspace | Kind::Snapshot | Kind::Image) {
            Self::User
        } else {
            Self::Admin
        }
    }

    /// The role needed to apply `manifest`. A Workspace that names a Secret needs an admin too.
    pub fn to_write(manifest: &Manifest) -> Self {
        match &manifest.body {
            Body::Workspace(workspace) if names_secret(&serde_json::json!(workspace)) => Self::Admin,
            _ => Self::to_change(manifest.name().kind),
        }
    }
}

fn names_secret(value: &Value) -> bool {
    match value {
        Value::Object(keys) => {
            keys.iter().any(|(key, value)| (key.starts_with("secret") && value.is_object()) || names_secret(value))
        }
        Value::Array(items) => items.iter().any(names_secret),
        _ => false,
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].0)
    }
}

/// A role in one atespace or, with none, in all of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub role: Role,
    pub atespace: Option<Atespace>,
}

impl Grant {
    pub const OWNER: Self = Self { role: Role::Admin, atespace: None };

    fn covers(&self, needed: &Self) -> bool {
        self.role >= needed.role && (self.atespace.is_none() || self.atespace == needed.atespace)
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.atespace {
            Some(atespace) => write!(f, "{} in atespace \"{atespace}\"", self.role),
            None => write!(f, "{} in all atespaces", self.role),
        }
    }
}

/// A subject is `token:NAME`, `cert:NAME`, `oidc:NAME` or `group:NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Binding {
    pub subject: String,
    pub grant: Grant,
}

/// A caller who has proved who they are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    /// The caller's first subject, which is what the log records.
    pub name: String,
    grants: Vec<Grant>,
}

impl Principal {
    /// The server's own user, on its Unix socket.
    pub fn owner() -> Self {
        Self { name: "owner".into(), grants: vec![Grant::OWNER] }
    }

    pub fn new(subjects: &[String], bindings: &[Binding]) -> Self {
        let own = bindings.iter().filter(|binding| subjects.contains(&binding.subject));
        Self {
            name: subjects.first().cloned().unwrap_or_default(),
            grants: own.map(|binding| binding.grant.clone()).collect(),
        }
    }

    pub fn has(&self, needed: &Grant) -> bool {
        self.grants.iter().any(|grant| grant.covers(needed))
    }

    pub fn has_all_of(&self, other: &Self) -> bool {
        other.grants.iter().all(|grant| self.has(grant))
    }

    pub fn may_read(&self, atespace: &Atespace) -> bool {
        self.grants.iter().any(|grant| grant.atespace.as_ref().is_none_or(|own| own == atespace))
    }

    /// The atespace of all the caller's roles, if they have roles in just one.
    pub fn only_atespace(&self) -> Option<&Atespace> {
        let first = self.grants.first()?.atespace.as_ref()?;
        self.grants.iter().all(|grant| grant.atespace.as_ref() == Some(first)).then_some(first)
    }

    pub fn has_anywhere(&self, role: Role) -> bool {
        self.grants.iter().any(|grant| grant.role >= role)
    }

    /// The message for a caller who lacks the role `needed`. It reveals nothing about the atespace, not even whether it
    /// exists.
    pub fn refusal(&self, needed: impl fmt::Display) -> String {
        let held: Vec<_> = self.grants.iter().map(ToString::to_string).collect();
        let held = if held.is_empty() { "has no role".into() } else { format!("is {}", held.join(", and ")) };
        format!(
            "this needs the role {needed}, and {} {held}; -a names an atespace, and auth.roles gives roles",
            self.name
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(role: Role, atespace: &str) -> Grant {
        Grant { role, atespace: (atespace != "*").then(|| atespace.parse().unwrap()) }
    }

    #[test]
    fn roles_add_up_over_subjects_and_never_across_atespaces() {
        let bind = |subject: &str, grant| Binding { subject: subject.into(), grant };
        let bindings = [
            bind("oidc:ann", grant(Role::Admin, "a")),
            bind("group:audit", grant(Role::Viewer, "*")),
            bind("token:ann", Grant::OWNER),
        ];
        let ann = Principal::new(&["oidc:ann".into(), "group:audit".into()], &bindings);
        for held in
            [grant(Role::Admin, "a"), grant(Role::User, "a"), grant(Role::Viewer, "b"), grant(Role::Viewer, "*")]
        {
            assert!(ann.has(&held), "{held}");
        }
        for lacked in [grant(Role::User, "b"), grant(Role::User, "*"), Grant::OWNER] {
            assert!(!ann.has(&lacked), "{lacked}");
        }
        assert!(!Principal::new(&["cert:ann".into()], &bindings).has_anywhere(Role::Viewer));
    }

    #[test]
    fn a_reference_to_a_secret_is_found_at_any_depth() {
        assert!(names_secret(&serde_json::json!({"git": [{"secretKeyRef": {"name": "gh", "key": "token"}}]})));
        assert!(!names_secret(&serde_json::json!({"env": [{"name": "secretKeyRef", "value": "x"}]})));
    }
}
