//! COPY, ADD and the context.

use super::{build, dockerfile, inside, try_build};
use crate::prepared::host;
use crate::rig::Rig;

#[test]
fn copy_puts_files_where_docker_does() {
    let rig = Rig::new();
    for path in [
        "a.txt",
        "b.txt",
        "my file",
        "dir/x",
        "dir/sub/y.md",
        "dir/sub/z",
        "tree/sbin/tool",
        "secret.key",
        "logs/1",
        "logs/keep",
    ] {
        rig.write(&format!("app/{path}"), path);
    }
    rig.write("app/.gitignore", "*.txt\n");
    rig.write("app/.dockerignore", "\u{feff}*.key\r\nlogs\r\n!logs/keep\r\nDockerfile\r\n");
    host(&rig, "ln -s dir/x app/link; ln -s /etc/shadow app/outside; ln -s x app/dir/near");
    dockerfile(
        &rig,
        r#"
        FROM BASE
        WORKDIR /t
        COPY a.txt renamed
        COPY a.txt link /t
        COPY *.txt none* glob/
        COPY ["my file", "../t/spaces/"]
        COPY dir/. contents
        COPY --exclude=**/*.md dir some
        COPY --parents dir/./**/z parents/
        COPY tree/ /
        COPY <<END text
        $PATH
        END
        COPY . /all
        RUN rm -r /opt/old
        COPY a.txt /opt/old/
        "#,
    );
    build(&rig, &[]);
    let expected = "./a.txt ./contents/near ./contents/sub/y.md ./contents/sub/z ./contents/x ./glob/a.txt ./glob/b.txt ./link \
                    ./parents/sub/z ./renamed ./some/near ./some/sub/z ./some/x ./spaces/my file ./text";
    assert_eq!(inside(&rig, "find . ! -type d | sort"), expected);
    let read = "cat link; echo; readlink contents/near; cat text /usr/sbin/tool; echo; ls /opt/old /all/logs; ls /all";
    let expected = "dir/x x /bin:/sbin tree/sbin/tool /all/logs: keep /opt/old: a.txt a.txt b.txt dir link logs my file outside tree";
    assert_eq!(inside(&rig, read), expected);

    let mistakes = [
        ("COPY outside /", "the context has no outside"),
        ("COPY ../base /", "the context has no ../base"),
        ("COPY secret.key /", ".dockerignore leaves it out"),
        ("COPY a.txt b.txt /one", "write /one/ for a folder"),
        ("COPY dir /bin/busybox", "/bin/busybox is not a folder"),
        ("COPY --chown=who a.txt /", "no user \"who\""),
    ];
    for (line, message) in mistakes {
        dockerfile(&rig, &format!("FROM BASE\n{line}"));
        let done = try_build(&rig, &[]);
        assert!(done.err.contains("Dockerfile:2: ") && done.err.contains(message), "{done:?}");
    }
}

#[test]
fn owners_modes_and_links_outlast_archives_stages_and_layers() {
    let rig = Rig::new();
    rig.write("app/plain", "plain");
    host(
        &rig,
        "mkdir -p packed/in; echo data > packed/in/file; ln packed/in/file packed/in/twin; chmod 4755 packed/in/file
         for end in tar tar.gz tar.bz2 tar.xz; do tar --owner 7 --group 8 -caf app/a.$end -C packed in; done
         echo no archive | gzip > app/text.gz",
    );
    dockerfile(
        &rig,
        r"
        FROM BASE AS maker
        RUN mkdir /made && cd /made && echo x > a && mkfifo pipe && chown 1200:5 a && chmod 2750 a && ln a b
        RUN ln /made/a /made/c && ln -s $(seq -s /./ 60) /made/far
        FROM maker
        COPY --from=maker /made /copy
        COPY --chown=app --chmod=go= plain /owned/by/app
        ADD a.tar /1/
        ADD a.tar.gz /2
        ADD a.tar.bz2 /3
        ADD --chown=9 a.tar.xz text.gz /4/
        COPY a.tar /
        ",
    );
    build(&rig, &[]);
    let script = "stat -c '%u:%g %a %h' /made/a /copy/b /owned/by/app /1/in/twin /2/in/file /3/in/file /4/in/file
        stat -c %u /owned/by; test -p /copy/pipe -a -f /a.tar -a -f /4/text.gz; test $(readlink /copy/far) = $(seq -s /./ 60)";
    let expected = "1200:5 2750 3 1200:5 2750 3 1200:1300 600 1 7:8 4755 2 7:8 4755 2 7:8 4755 2 9:9 4755 2 1200";
    let has_many_ids = rig.run(&["run", "--image", "made", "--", "stat", "-c", "%u", "/made/a"]).out != "0";
    assert!(has_many_ids || !rustix::process::geteuid().is_root());
    let without_owners =
        |text: &str| text.split(' ').filter(|word| !word.contains(':')).take(14).collect::<Vec<_>>().join(" ");
    let found = inside(&rig, script);
    if has_many_ids {
        assert_eq!(found, expected)
    } else {
        assert_eq!(without_owners(&found), without_owners(expected))
    }

    // The same files, now read from an image's layers.
    dockerfile(&rig, "FROM BASE\nCOPY --from=made /made /made");
    build(&rig, &[]);
    assert!(expected.starts_with(&inside(&rig, "stat -c '%u:%g %a %h' /made/c")) || !has_many_ids);
}
