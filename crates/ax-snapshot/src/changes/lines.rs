//! Merges text line by line.

use std::collections::{HashMap, HashSet};
use std::io;

use similar::{Algorithm, DiffOp, TextMerge, capture_diff_slices};

type Line<'a> = &'a [u8];

/// Returns the merged text, and whether it is free of conflicts. Binary contents always conflict, and give `new`.
pub(super) fn combine(base: &[u8], own: &[u8], new: Vec<u8>) -> io::Result<(Vec<u8>, bool)> {
    if [base, own, &new].iter().any(|bytes| bytes.contains(&0)) {
        return Ok((new, false));
    }
    let (mut merge, mut bytes) = (TextMerge::from_lines(base, own, &new[..]), Vec::new());
    merge.labels("before", "yours", "agent").to_writer(&mut bytes)?;
    Ok((bytes, !merge.is_conflicted()))
}

/// Does the same as [`combine`], but never adds a change that `own` already has.
///
/// Among repeated lines, two diffs can put the same change in different places, and a plain merge then applies it twice.
pub(super) fn combine_once(base: &[u8], own: &[u8], new: Vec<u8>) -> io::Result<(Vec<u8>, bool)> {
    let (merged, is_clean) = combine(base, own, new.clone())?;
    if merged.contains(&0) || [base, own].iter().any(|bytes| bytes.contains(&0)) {
        return Ok((merged, is_clean));
    }
    match without_repeats([base, own, &new], is_clean) {
        Some(rest) if rest != new => combine(base, own, rest),
        None if is_clean => Ok((new, false)),
        _ => Ok((merged, is_clean)),
    }
}

/// Returns the new text without the changes that the own text has too, or `None` if that has only a part of one.
/// `is_clean` says that a plain merge has no conflict.
fn without_repeats(texts: [&[u8]; 3], is_clean: bool) -> Option<Vec<u8>> {
    let sides = texts.map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let [base, own, new] = &sides;
    let counts = sides.each_ref().map(|side| surplus(&[], side));
    let is_repeated = |line: Line| counts.iter().any(|counts| counts.get(line).is_some_and(|count| *count > 1));
    let (in_own, in_new) = (positions(base, own), positions(base, new));
    // A line that occurs once, and that neither side changed, is at the same place whichever way a diff is made.
    let unique = (0..base.len()).filter(|index| !is_repeated(base[*index]));
    let anchors = unique.filter_map(|index| Some([index, in_own[index]?, in_new[index]?]));
    let (mut starts, mut rest) = ([0; 3], Vec::new());
    for ends in anchors.chain([sides.each_ref().map(Vec::len)]) {
        let [before, mine, theirs] = [0, 1, 2].map(|side| &sides[side][starts[side]..ends[side]]);
        let (my_change, their_change) = (surplus(before, mine), surplus(before, theirs));
        let is_shared = |(line, count): &(&Line, &isize)| my_change.get(*line).is_some_and(|own| own * *count > 0);
        let shared: HashSet<_> = their_change.iter().filter(is_shared).map(|(line, _)| *line).collect();
        let moved: HashSet<_> = (starts[0]..ends[0]).filter(|at| in_new[*at].is_none()).map(|at| base[at]).collect();
        let matters = |line: &&Line| their_change.contains_key(*line) || moved.contains(*line) || is_repeated(line);
        // Where both sides inserted at one place, the own lines may include the new ones by chance.
        let is_insertion = |operation: &DiffOp| operation.new_range().len() > operation.old_range().len();
        let is_certain = || is_clean || !capture_diff_slices(Algorithm::Myers, theirs, mine).iter().any(is_insertion);
        let is_same = || mine.iter().filter(matters).eq(theirs.iter().filter(matters));
        if mine != before && theirs != before && is_same() && is_certain() {
            rest.extend(before.concat());
        } else if shared.iter().any(|line| line.iter().any(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii())) {
            // Blank lines and brackets do not count, since unrelated changes often share them.
            return None;
        } else {
            rest.extend(theirs.concat());
        }
        rest.extend(base.get(ends[0]).copied().unwrap_or_default());
        starts = ends.map(|end| end + 1);
    }
    Some(rest)
}

/// Returns how many more times each line is in `new` than in `old`, for the lines where that is not zero.
fn surplus<'a>(old: &[Line<'a>], new: &[Line<'a>]) -> HashMap<Line<'a>, isize> {
    let mut counts = HashMap::new();
    for (lines, sign) in [(old, -1), (new, 1)] {
        lines.iter().for_each(|line| *counts.entry(*line).or_default() += sign);
    }
    counts.retain(|_, count| *count != 0);
    counts
}

/// Returns, for each line of `old`, its index in `new` if it is unchanged.
fn positions(old: &[Line], new: &[Line]) -> Vec<Option<usize>> {
    let mut positions = vec![None; old.len()];
    for operation in capture_diff_slices(Algorithm::Myers, old, new) {
        if let DiffOp::Equal { old_index, new_index, len } = operation {
            (0..len).for_each(|offset| positions[old_index + offset] = Some(new_index + offset));
        }
    }
    positions
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Merges texts that have a line for each character. Returns `None` for a conflict.
    fn merged(base: &str, own: &str, new: &str) -> Option<String> {
        let text = |letters: &str| letters.bytes().flat_map(|letter| [letter, b'\n']).collect::<Vec<_>>();
        let (bytes, is_clean) = combine_once(&text(base), &text(own), text(new)).unwrap();
        is_clean.then(|| String::from_utf8(bytes).unwrap().replace('\n', ""))
    }

    #[test]
    fn a_change_among_repeated_lines_is_added_only_where_it_is_missing() {
        assert_eq!(merged("TxxxxE", "MxxxxE", "TxxxxxE").unwrap(), "MxxxxxE");
        assert_eq!(merged("TxxxxE", "MxxxxxE", "TxxxxxE").unwrap(), "MxxxxxE");
        assert_eq!(merged("TxxxxE", "MxxxE", "TxxxE").unwrap(), "MxxxE");
        assert_eq!(merged("TxxxxEFxxG", "MxxxxxEFxxG", "TxxxxxEFxxxG").unwrap(), "MxxxxxEFxxxG");
        assert_eq!(merged("TxxExxF", "TxxxExxF", "TxxExxxF").unwrap(), "TxxxExxxF");
        assert_eq!(merged("TxxxxE", "MxxxxxN", "TxxxxxE").unwrap(), "MxxxxxN");
        assert_eq!(merged("TxxxxE", "MxxxxxE", "TxxxxxxE"), None);
        assert_eq!(merged("TE", "TarbE", "TrE"), None);
        assert_eq!(merged("TE", "MN", "TE").unwrap(), "MN");
        assert_eq!(merged("TaE", "TbE", "TE"), None);
        assert_eq!(merged("TaE", "MbE", "TE"), None);
        assert_eq!(merged("TaE", "TE", "TbE"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn merging_into_an_edited_copy_of_the_result_changes_nothing(
            old in "[xy]{0,8}",
            new in "[xyz]{0,8}",
            (first, last) in prop::sample::select(&[("M", "E"), ("T", "N"), ("M", "N")][..]),
        ) {
            let own = format!("{first}{new}{last}");
            let again = merged(&format!("T{old}E"), &own, &format!("T{new}E"));
            prop_assert!(again.as_ref().is_none_or(|again| *again == own), "{again:?}");
        }

        #[test]
        fn a_change_that_a_file_lacks_is_never_dropped(
            old in "[xyab]{0,8}",
            new in "[xyabz]{0,8}",
            (first, last) in prop::sample::select(&[("M", "E"), ("T", "N"), ("M", "N"), ("MT", "EN")][..]),
        ) {
            let both = merged(&format!("T{old}E"), &format!("{first}{old}{last}"), &format!("T{new}E"));
            prop_assert!(both.as_ref().is_none_or(|both| *both == format!("{first}{new}{last}")), "{both:?}");
        }
    }
}
