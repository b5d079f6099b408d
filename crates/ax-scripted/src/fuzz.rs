//! Generates damaged input for parsers. Set `PROPTEST_CASES` for a longer run, and `PROPTEST_RNG_SEED` for a different
//! one.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

pub fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..config }
}

/// Generates one of `samples`, with a few parts cut, repeated or replaced.
pub fn mangled<S: AsRef<[u8]>>(samples: impl IntoIterator<Item = S>) -> impl Strategy<Value = Vec<u8>> {
    let samples: Vec<_> = samples.into_iter().map(|sample| sample.as_ref().to_vec()).collect();
    let all = samples.concat();
    let part = (0..all.len(), 0..24_usize).prop_map(move |(at, length)| all[at..all.len().min(at + length)].to_vec());
    let edges = ["\0", "\r", "\n", "-1", "é", "18446744073709551615", "1e400"].map(Vec::from).to_vec();
    let edit = (any::<Index>(), 0..6_usize, prop_oneof![vec(any::<u8>(), 0..4), part, select(edges)]);
    (select(samples), vec(edit, 0..4)).prop_map(|(mut bytes, edits)| {
        for (start, length, new) in edits {
            let start = start.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), new);
        }
        bytes
    })
}
