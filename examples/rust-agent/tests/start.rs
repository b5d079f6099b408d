//! The agent is tested against ax in sdk/python/tests/test_examples.py, which uses the binary that this test builds.

#[test]
fn an_address_that_is_taken_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").expect("a free port");
    let address = taken.local_addr().expect("an address").to_string();
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_flake-hunter")).arg(&address).output().expect("it runs");
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("cannot listen on {address}")));
}
