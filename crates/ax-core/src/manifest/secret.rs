//! Values that are stored encrypted and never shown.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::message::is_default;

/// Its JSON holds the values, so only [`SecretData::redacted`] may be shown.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretData {
    #[serde(skip_serializing_if = "is_default")]
    pub string_data: BTreeMap<String, String>,
    /// Keys that keep their stored values.
    #[serde(skip_serializing_if = "is_default")]
    pub keys: BTreeSet<String>,
}

impl SecretData {
    /// The keys alone. Applying this changes nothing.
    #[must_use]
    pub fn redacted(&self) -> Self {
        Self { string_data: BTreeMap::new(), keys: self.string_data.keys().chain(&self.keys).cloned().collect() }
    }

    /// What to store when this is applied over `stored`: every key with a value.
    pub fn over(&self, stored: Option<&Self>) -> Result<Self, String> {
        let mut string_data = self.string_data.clone();
        for key in self.keys.iter().filter(|key| !self.string_data.contains_key(*key)) {
            let value = stored.and_then(|stored| stored.string_data.get(key));
            let value =
                value.ok_or_else(|| format!("key {key:?} has no stored value; give it one under stringData"))?;
            string_data.insert(key.clone(), value.clone());
        }
        Ok(Self { string_data, keys: BTreeSet::new() })
    }
}

impl fmt::Debug for SecretData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SecretData").field(&self.redacted().keys).finish()
    }
}
