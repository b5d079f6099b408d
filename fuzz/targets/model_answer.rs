//! A model's answer, whole or as server-sent events, and the bill that is read from it.
#![no_main]

#[path = "../../crates/ax-gateway/src/model/reader.rs"]
mod reader;

libfuzzer_sys::fuzz_target!(|answer: &[u8]| {
    let read = |is_stream, size| {
        let mut reader = reader::ResponseReader::new(is_stream, false);
        let mut passed: Vec<u8> = answer.chunks(size).flat_map(|piece| reader.push(piece)).collect();
        passed.extend(reader.finish());
        assert_eq!(passed, answer);
        let (bill, is_estimated) = reader.bill(true, 300);
        (bill.usage(), bill, is_estimated, reader.flaw())
    };
    assert_eq!(read(true, usize::MAX), read(true, 7));
    read(false, usize::MAX);
});
