//! Who may use what is in the cache.
//!
//! Knowing a digest proves no right to the content, because anyone can publish a manifest that lists another user's
//! layer. So even layers stay in the scope of whoever could fetch them.

use crate::digest::Digest;

pub(crate) const PUBLIC: &str = "public";

/// From the widest to the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Audience {
    Public,
    /// All users of one atespace.
    Atespace,
    /// The server's owner, in one atespace.
    Owner,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) atespace: String,
    pub(crate) audience: Audience,
}

impl Scope {
    pub(crate) fn of_caller(atespace: &str, is_owner: bool) -> Self {
        Self { atespace: atespace.into(), audience: if is_owner { Audience::Owner } else { Audience::Atespace } }
    }

    pub(crate) fn with(&self, audience: Audience) -> Self {
        Self { atespace: self.atespace.clone(), audience }
    }

    /// Returns the name of the folder that the scope writes to.
    pub(crate) fn folder(&self) -> String {
        match self.audience {
            Audience::Public => PUBLIC.into(),
            Audience::Atespace => format!("shared-{}", Digest::of(&self.atespace).hex()),
            Audience::Owner => Digest::of(&self.atespace).hex(),
        }
    }

    /// Returns the folders that the scope may read, the widest first.
    pub(crate) fn readable(&self) -> impl Iterator<Item = (Audience, String)> {
        let all = [Audience::Public, Audience::Atespace, Audience::Owner].into_iter();
        all.filter(|audience| *audience <= self.audience).map(|audience| (audience, self.with(audience).folder()))
    }
}
