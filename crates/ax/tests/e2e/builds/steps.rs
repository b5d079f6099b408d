//! Stages, RUN and what a failure leaves.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;

use super::{added_names, build, dockerfile, inside, lines_run, try_build};
use crate::rig::{Rig, finish, signal, until};

#[test]
fn stages_arguments_and_settings_make_an_image_that_runs_and_can_be_saved() {
    for rig in Rig::for_each_user() {
        dockerfile(
            &rig,
            r#"
            ARG FIRST=BASE
            FROM $FIRST AS tools
            ARG WHO=nobody
            RUN <<END
            #!/bin/sh
            printf '#!/bin/sh\necho "$GREETING %s, $1 in $PWD as $(id -un)"' "$WHO" > /greet
            END
            FROM BASE AS broken
            RUN false
            FROM BASE AS common
            ONBUILD RUN echo triggered > /tmp/trigger
            ENV GREETING="Hello there,"
            FROM common
            COPY --from=tools --chmod=755 /greet /sbin/
            RUN rm -r /opt/old && mkdir /opt/old /workspace && cat > /workspace/note <<END
            from $HOME
            END
            USER app
            WORKDIR /srv/app
            RUN ["touch", "own"]
            ENTRYPOINT ["greet"]
            CMD ["welcome"]
            "#,
        );
        let done = try_build(&rig, &["--build-arg", "WHO=you", "--build-arg", "TYPO=1"]);
        assert!(done.code == 0 && done.out.starts_with("image/made:latest built (sha256:"), "{done:?}");
        assert!(
            done.err.contains("[tools 3/3] RUN <<END") && done.err.contains("no ARG declares TYPO"),
            "{}",
            done.err
        );
        assert_eq!(
            inside(&rig, "cat /tmp/trigger /workspace/note; ls /opt/old . /usr/sbin"),
            "triggered from /root .: own /opt/old: /usr/sbin: greet"
        );

        // Nothing of the steps' sandboxes is in the image.
        let mut names = added_names(&rig);
        names.retain(|name| !name.starts_with("opt/old/.wh."));
        names.sort();
        let expected =
            "opt opt/old srv srv/app srv/app/own tmp tmp/trigger usr usr/sbin usr/sbin/greet workspace workspace/note";
        assert_eq!(names.join(" "), expected);
        assert_eq!(rig.ax(&["run", "--image", "oci:made.tar"]), rig.ax(&["run", "--image", "made"]));
        assert!(rig.ax(&["run", "--image", "made"]).starts_with("Hello there, you, welcome in /srv/app as "));

        assert_eq!(lines_run(&build(&rig, &["--target", "tools", "--build-arg", "WHO=you"])), [0; 0]);
        assert!(inside(&rig, "cat /greet").contains("you"));
        assert!(try_build(&rig, &["--target", "nope"]).err.contains("there are tools, broken, common"));
    }
}

#[test]
fn an_image_can_start_from_nothing_and_from_a_built_one() {
    let rig = Rig::new();
    dockerfile(&rig, "FROM scratch\nCOPY --from=BASE /bin /bin\nRUN echo one > /one");
    build(&rig, &[]);
    dockerfile(&rig, "FROM made\nRUN echo two > /two");
    build(&rig, &[]);
    assert_eq!(inside(&rig, "cat /one /two; test ! -e /opt"), "one two");
}

#[test]
fn the_owner_does_not_build_unawares_on_what_another_user_has_built() {
    let rig = Rig::new();
    let address = rig.serve();
    dockerfile(&rig, "FROM scratch\nCOPY Dockerfile /");
    rig.ax(&["--server", &address, "build", "-t", "popular", "app"]);
    dockerfile(&rig, "FROM popular");
    assert!(try_build(&rig, &[]).err.contains("somebody else built image/popular"));
    dockerfile(&rig, "FROM BASE");
    assert!(rig.refused(&["--server", &address, "build", "-t", "popular", "app"]).contains("only the server's owner"));
}

#[test]
fn a_failed_step_is_named_with_its_line_and_can_be_entered() {
    let rig = Rig::new();
    dockerfile(&rig, "FROM BASE\nENV A=set\nWORKDIR /src\nRUN echo half > done; printf 'it \\033[2Jbroke'; exit 7");
    let done = try_build(&rig, &[]);
    assert_eq!((done.code, done.out.as_str()), (1, ""));
    assert!(done.err.contains("Error: app/Dockerfile:4: the step failed") && done.err.contains(" 7"), "{}", done.err);
    assert!(done.err.contains("broke") && !done.err.contains('\x1b'), "{}", done.err);
    let task = done.err.split("ax ssh ").nth(1).unwrap().split(' ').next().unwrap();
    assert_eq!(rig.ax(&["ssh", task, "--", "sh", "-c", "echo $A $PWD $(cat done)"]), "set /src half");
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "");
    assert_eq!(rig.ax(&["get", "tasks", "-l", "ax.io/build", "-o", "name"]), task);
    assert!(rig.refused(&["save", "made", "made.tar"]).contains("not found") && !rig.work().join("made.tar").exists());

    dockerfile(&rig, "FROM BASE\nRUN sleep 1000");
    assert!(try_build(&rig, &["--timeout", "100ms"]).err.contains("--timeout changes that"));
    let mistakes = [
        ("FROM BASE\nRUN sleep 1000\nRUN --device=a b", ":3: ax has no flag --device"),
        ("FROM BASE\n\nCOPY missing /", ":3: the context has no missing"),
        ("FROM BASE AS a\nCOPY --from=b / /\nFROM a AS b", "in a circle"),
        ("FROM oci:./none", ":1: "),
    ];
    for (text, message) in mistakes {
        dockerfile(&rig, text);
        let done = try_build(&rig, &[]);
        assert!(done.code == 1 && done.err.contains(message), "{done:?}");
    }
    assert!(rig.refused(&["build", "-t", "x", "."]).contains("has no Dockerfile"));
}

#[test]
fn a_build_goes_on_after_a_crash_of_the_server_and_its_step_ends_with_its_client() {
    let rig = Rig::new();
    let running = || {
        let tasks = rig.json(&["get", "tasks", "-l", "ax.io/build"])["items"].take();
        let second = tasks.get(1).filter(|task| task["status"]["phase"] == "Running")?;
        Some(format!("task/{}", second["metadata"]["name"].as_str()?))
    };
    dockerfile(
        &rig,
        "FROM BASE\nRUN echo first\nRUN test ! -e /tried && touch /tried && echo waiting && exec sleep 1000",
    );
    let mut client = rig.spawn(&["build", "-t", "made", "app"]);
    let mut shown = BufReader::new(client.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(shown.any(|line| line == "  waiting"));
    let task = until(running);
    rig.crash();
    assert!(shown.any(|line| line == "[2/3] RUN echo first (cached)"));
    assert!(shown.any(|line| line.contains("starts again")) && shown.any(|line| line == "  waiting"));
    signal(client.id(), Signal::INT);
    assert_eq!(finish(client).code, 130);
    until(|| (rig.status(&task)["reason"] == "Cancelled").then_some(()));
}
