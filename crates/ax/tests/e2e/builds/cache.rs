//! What a second build does again.

use std::fs::File;
use std::time::SystemTime;

use super::{build, digest, dockerfile, inside, lines_run};
use crate::rig::{Rig, finish};

const RANDOM: &str = "cat /proc/sys/kernel/random/uuid";

#[test]
fn only_the_steps_after_a_change_run_again() {
    let rig = Rig::new();
    let text = format!("FROM BASE\nRUN {RANDOM} > /first\nCOPY input /\nARG A\nRUN {RANDOM} > /second\nCOPY last /");
    dockerfile(&rig, &text);
    let (input, _) = (rig.write("app/input", "one"), rig.write("app/last", "one"));
    let first = build(&rig, &[]);
    assert_eq!(lines_run(&first), [2, 5]);

    File::open(&input).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    rig.write("app/unused", "");
    rig.ax(&["gc"]);
    rig.crash();
    let again = build(&rig, &["--allow", "a.site.test"]);
    assert_eq!((lines_run(&again), digest(&again)), (vec![], digest(&first)));

    rig.write("app/last", "two");
    assert_eq!((lines_run(&build(&rig, &[])), inside(&rig, "cat /last")), (vec![], "two".into()));
    rig.write("app/input", "two");
    assert_eq!(lines_run(&build(&rig, &[])), [5]);
    assert_eq!(lines_run(&build(&rig, &["--build-arg", "A=1"])), [5]);
    let kept = inside(&rig, "cat /first /second");
    assert_eq!(lines_run(&build(&rig, &["--no-cache"])), [2, 5]);
    assert_ne!(inside(&rig, "cat /first /second"), kept);

    // The image needs nothing of the cache.
    rig.ax(&["delete", "tasks", "-l", "ax.io/build"]);
    rig.ax(&["gc"]);
    assert_eq!(inside(&rig, "cat /input"), "two");
}

#[test]
fn builds_at_the_same_time_share_their_steps() {
    let rig = Rig::new();
    dockerfile(&rig, &format!("FROM BASE\nRUN {RANDOM} > /id"));
    let builds = ["a", "b", "c"].map(|name| rig.spawn(&["build", "-t", name, "app"])).map(finish);
    let digests = builds.each_ref().map(|done| done.out.split(' ').next_back());
    assert!(builds.iter().all(|done| done.code == 0) && digests == [digests[0]; 3], "{builds:?}");
}

#[test]
fn mounts_are_there_for_their_step_alone_and_a_cache_outlasts_it() {
    let rig = Rig::new();
    rig.write("app/lock", "locked");
    rig.write("app/src/main", "source");
    dockerfile(
        &rig,
        r"
        FROM BASE
        ARG ROUND
        WORKDIR /app
        RUN --mount=type=cache,target=/root/.cache/tool --mount=source=lock,target=lock --mount=source=src,target=/mnt/src \
            --mount=type=tmpfs,target=/scratch --mount=from=BASE,source=/etc/group,target=/deep/group \
            --mount=type=secret,id=optional \
            echo $ROUND >> /root/.cache/tool/rounds && touch /scratch/a /mnt/src/b && echo more >> lock && \
            cat /root/.cache/tool/rounds lock /mnt/src/main > seen && grep -q apps /deep/group
        ",
    );
    build(&rig, &["--build-arg", "ROUND=1"]);
    build(&rig, &["--build-arg", "ROUND=2"]);
    let left = "cat seen; for path in lock /mnt /scratch /deep /root/.cache; do test ! -e $path || echo $path; done";
    assert_eq!(inside(&rig, left), "1 2 lockedmore source");
    rig.write("app/src/main", "edited");
    assert_eq!(lines_run(&build(&rig, &["--build-arg", "ROUND=2"])), [4]);
}

#[test]
fn a_cache_has_the_owner_and_the_mode_that_it_names() {
    let rig = Rig::new();
    let of_another = if rustix::process::geteuid().is_root() { "7:0:700" } else { "*:700" };
    let steps = [("sharing=locked", "0:0:755"), ("mode=0777", "0:0:777"), ("uid=7,mode=700", of_another)];
    let step = |(keys, expected)| {
        let check = format!("case $(stat -c %u:%g:%a /c) in {expected}) echo $ROUND >>/c/n;; *) false;; esac");
        format!("RUN --mount=type=cache,target=/c,{keys} {check} && cat /c/n >>/seen\n")
    };
    dockerfile(&rig, &format!("FROM BASE\nUSER 0:0\nARG ROUND\n{}", steps.map(step).concat()));
    build(&rig, &["--build-arg", "ROUND=1"]);
    build(&rig, &["--build-arg", "ROUND=2"]);
    assert_eq!(inside(&rig, "cat /seen"), "1 2 1 2 1 2");
}
