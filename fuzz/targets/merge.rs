//! A file that `ax pull` merges. A bar parts the base, the user's text and the agent's.
#![no_main]

#[path = "../../crates/ax-snapshot/src/changes/lines.rs"]
mod lines;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [base, own, new] = bytes.splitn(3, |byte| *byte == b'|').collect::<Vec<_>>()[..] else { return };
    lines::combine_once(base, own, new.into()).unwrap();
    if !bytes.contains(&0) {
        assert_eq!(lines::combine(base, base, new.into()).unwrap(), (new.into(), true));
        assert_eq!(lines::combine_once(base, new, new.into()).unwrap(), (new.into(), true));
    }
});
