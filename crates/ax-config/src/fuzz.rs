//! The parsers of short texts that manifests, flags and sandboxes supply.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use ax_core::egress::{Host, Rule};
use ax_core::model::ModelName;
use ax_core::quantity::{Quantity, Span};
use ax_core::selector::Selector;
use ax_core::trace::Context;
use ax_scripted::fuzz::{mangled, seeded};
use proptest::prelude::*;

const TEXTS: [&str; 11] = [
    "*.example.com:443",
    "[::ffff:10.0.0.1]:80",
    "10.0.0.0/8",
    "0x7f.1",
    "bücher.example.",
    "1.5Gi",
    "1h30m",
    "584542046090years",
    "openai/org/model",
    "a=b,c!=d,!e,f in (g,h)",
    "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
];

fn reads_back<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().ok(), Some(value));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fuzzed_text_is_refused_or_reads_back_from_how_it_is_shown(bytes in mangled(TEXTS)) {
        let text = String::from_utf8_lossy(&bytes);
        let checks = [
            reads_back::<Host>,
            reads_back::<Rule>,
            reads_back::<Quantity>,
            reads_back::<Span>,
            reads_back::<ModelName>,
            reads_back::<Context>,
        ];
        checks.iter().for_each(|check| check(&text));
        if let Err(error) = text.parse::<Selector>() {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
