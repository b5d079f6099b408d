//! Images that are built on one worker.

use rustix::process::Signal;

use super::{Stores, start};
use crate::builds::{build, dockerfile, inside};

#[test]
fn a_built_image_and_its_cached_steps_outlast_the_worker_that_made_them() {
    let stores = Stores::new();
    let [api, mut one] = start([stores.node("api", "api"), stores.node("one", "worker")]);
    dockerfile(&api, "FROM BASE\nRUN echo built > /note");
    build(&api, &[]);
    let [_two] = start([stores.node("two", "worker")]);
    one.signal(Signal::TERM);
    assert_eq!(one.end(), Some(0));
    assert!(build(&api, &[]).iter().any(|update| update["cached"] == true));
    std::fs::remove_dir_all(api.work().join("base")).unwrap();
    assert_eq!(inside(&api, "cat /note"), "built");
}
