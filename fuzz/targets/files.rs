//! Files and output that the server reads as text: a reward, the accounts, a skill, and what a tool or an approval shows.
#![no_main]

use ax_core::conversation::{Edit, Read};
use ax_core::owner::Accounts;
use ax_core::{batch, output, visible};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    assert!(batch::score(Some(bytes), 0).ok().is_none_or(f64::is_finite));

    let accounts = Accounts { passwd: text.to_string(), group: text.to_string() };
    for user in ["www", "33:www", "root"] {
        accounts.find_or_invent(user).iter().for_each(|account| drop(accounts.groups_of(account)));
    }
    let _ = ax_config::skill::read("SKILL.md", "skill", bytes);

    let read: Read = serde_json::from_value(json!({"path": "a", "first_line": 2})).unwrap();
    let edit: Edit = serde_json::from_value(json!({"path": "a", "old": "a\n", "new": "b", "all": true})).unwrap();
    let _ = (read.page(bytes), edit.apply(bytes));
    let mut excerpt = output::Excerpt::default();
    (0..16).for_each(|_| excerpt.push(bytes));
    excerpt.text();
    assert!(!visible::spelt_out(&visible::decoded(visible::start(bytes, 200).0)).contains(char::is_control));
});
