//! Dockerfiles, from their text to settings and actions.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{Action, Arguments, Dockerfile, Mistake, Origin, Settings};

/// Follows the last stage from an image with no settings.
fn follow(text: &str, given: &[(&str, &str)]) -> Result<(Value, Vec<Action>), Mistake> {
    let file = Dockerfile::parse(text)?;
    let arguments =
        Arguments::new(&file, given.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect())?;
    let (stage, mut settings, mut actions) = (&file.stages[file.target("")?], Settings::of_image("{}"), Vec::new());
    arguments.base(&stage.from.instruction).map_err(|error| error.at(stage.from.number))?;
    for line in &stage.lines {
        actions.extend(settings.apply(&line.instruction, &arguments).map_err(|error| error.at(line.number))?);
    }
    Ok((settings.configuration()["config"].take(), actions))
}

fn config(text: &str) -> Value {
    follow(text, &[]).expect("it is valid").0
}

fn scripts(text: &str) -> Vec<String> {
    let script = |action| if let Action::Run(mut run) = action { run.argv.pop() } else { None };
    follow(text, &[]).expect("it is valid").1.into_iter().filter_map(script).collect()
}

#[test]
fn variables_are_replaced_as_in_docker() {
    let cases = [
        (r#""a $V \$V \"b\" \n""#, r#"a x.tar.gz $V "b" \n"#),
        (r"'$V'\ \$V$", "$V $V$"),
        ("${U:-${V}}/${E:-d}/${E-d}/${V:+p}${E:+q}${E+r}", "x.tar.gz/d//pr"),
        ("${V#*.},${V##*.},${V%.*},${V%%.*}", "tar.gz,gz,x.tar,x"),
        ("${V/./-},${V//./-},${V:?unset}", "x-tar.gz,x-tar-gz,x.tar.gz"),
    ];
    for (written, value) in cases {
        assert_eq!(config(&format!("FROM a\nARG U\nENV V=x.tar.gz E=\nLABEL l={written}"))["Labels"]["l"], value);
    }
    let env = config("FROM a\nENV A=1\nENV A=2 B=$A\nENV C two words\nENV PATH=/x:$PATH")["Env"].take();
    assert!(env[0].as_str().is_some_and(|path| path.starts_with("PATH=/x:/usr/local/sbin:")));
    assert_eq!([&env[1], &env[2], &env[3]], ["A=2", "B=1", "C=two words"]);
}

#[test]
fn an_argument_reaches_commands_where_it_is_declared_and_not_the_image() {
    let text = "ARG G=global H=hidden\nFROM a\nARG G\nARG A=default B=$A TARGETOS\nRUN true\nLABEL h=${H:-none}";
    let (config, actions) = follow(text, &[("A", "given"), ("OTHER", "x")]).expect("it is valid");
    let [Action::Run(run)] = &actions[..] else { panic!("{actions:?}") };
    let env: Vec<_> = run.env.iter().filter(|(name, _)| name != "PATH").map(|(k, v)| format!("{k}={v}")).collect();
    assert_eq!(env, ["A=given", "B=given", "G=global", "TARGETOS=linux"]);
    assert_eq!((config["Env"].as_array().map(Vec::len), &config["Labels"]["h"]), (Some(1), &"none".into()));
}

#[test]
fn settings_are_written_as_docker_writes_them() {
    let mut config = config(
        "from a\nSHELL [\"bash\", \"-ec\"]\nCMD echo $X\nENTRYPOINT [\"run\"]\nEXPOSE 80 53/UDP 7-8\nVOLUME [\"/v\"]\n\
         WORKDIR /a\nWORKDIR ../b/c\nUSER me:us\nSTOPSIGNAL SIGINT\nHEALTHCHECK --interval=1m30s --retries=2 CMD ok\n\
         ONBUILD RUN echo \\\n later",
    );
    config["Env"].take();
    let expected = json!({
        "Env": null, "Shell": ["bash", "-ec"], "Cmd": ["bash", "-ec", "echo $X"], "Entrypoint": ["run"],
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}, "7/tcp": {}, "8/tcp": {}}, "Volumes": {"/v": {}},
        "WorkingDir": "/b/c", "User": "me:us", "StopSignal": "SIGINT", "OnBuild": ["RUN echo  later"],
        "Healthcheck": {"Test": ["CMD-SHELL", "ok"], "Interval": 90_000_000_000_u64, "Retries": 2},
    });
    assert_eq!(config, expected);
}

const HERE_DOCUMENTS: &str = "\
FROM a
RUN echo one \\
  # a comment

  two # the shell's <<NOT
RUN <<EOF
FROM is no instruction here
EOF
RUN cat <<-'A' >a && cat > b <<B
\t$x
\tA
# kept \\
B
RUN echo $((1 << 2)) \"<<no\"
COPY <<one <<'two' /to/
$PATH \"q\"
one
$PATH
two
RUN [\"last\"]
";

#[test]
fn here_documents_are_found_anywhere_in_a_command() {
    let expected = [
        "echo one   two # the shell's <<NOT",
        "FROM is no instruction here\n",
        "cat <<-'A' >a && cat > b <<B\n\t$x\n\tA\n# kept \\\nB\n",
        "echo $((1 << 2)) \"<<no\"",
        "last",
    ];
    assert_eq!(scripts(HERE_DOCUMENTS), expected);
    let file = Dockerfile::parse(HERE_DOCUMENTS).expect("it is valid");
    assert_eq!(Vec::from_iter(file.stages[0].lines.iter().map(|line| line.number)), [2, 6, 9, 14, 15, 20]);
    let Action::Copy(copy) = &follow(HERE_DOCUMENTS, &[]).expect("it is valid").1[4] else { panic!("it is a COPY") };
    let [Origin::Text { name, text }, literal] = &copy.sources[..] else { panic!("{copy:?}") };
    assert!(name == "one" && text.starts_with("/usr/local/sbin:") && text.ends_with(" \"q\"\n"));
    assert_eq!(*literal, Origin::Text { name: "two".into(), text: "$PATH\n".into() });
}

#[test]
fn a_file_from_another_editor_is_read_like_a_clean_one() {
    for saved in [format!("\u{feff}{}", HERE_DOCUMENTS.replace('\n', "\r\n")), HERE_DOCUMENTS.replace('\n', "\r")] {
        assert_eq!(Dockerfile::parse(&saved), Dockerfile::parse(HERE_DOCUMENTS));
    }
    assert_eq!(scripts("# syntax=docker/dockerfile:1\n# escape=`\nFROM a\nRUN a\\ `  \nb"), ["a\\ b"]);
}

#[test]
fn what_ax_lacks_is_refused_with_its_line() {
    let cases = [
        ("RUNN x", "unknown instruction"),
        ("RUN --device=gpu x", "no flag --device"),
        ("RUN --network=host x", "--allow"),
        ("RUN --security=insecure x", "sandbox"),
        ("RUN --mount=type=secret,id=a,required x", "Gateway"),
        ("RUN --mount=type=cache,target=/c,from=b x", "no key \"from\""),
        ("RUN --mount=type=cache,target=/c,mode=rwx x", "octal"),
        ("RUN --mount=type=cache,target=/c,sharing=some x", "locked"),
        ("RUN --mount=type=cache,target=/c,uid=me x", "numbers"),
        ("RUN --mount=type=cache,target=/c,rw=false x", "rw=false"),
        ("RUN --mount=type=cache x", "no target"),
        ("RUN cat <<END", "no line END"),
        ("COPY a", "two arguments"),
        ("COPY https://a.test/b /c", "use ADD"),
        ("ADD git@a.test:b.git /c", "SSH"),
        ("ADD --checksum=md5:00 https://a.test/b /c", "sha256:"),
        ("ENV A=1 B", "not NAME=VALUE"),
        ("ENV A=\"open", "not closed"),
        ("ENV A=${B:?set B}", "not NAME=VALUE"),
        ("ENV A=\"${B:?set B}\"", "B: set B"),
        ("EXPOSE http", "not a port"),
        ("FROM --platform=linux/s390x a", "cannot build for linux/s390x"),
        ("FROM $UNSET", "--build-arg"),
        ("FROM b AS First", "has the name"),
    ];
    for (line, cause) in cases {
        let mistake = follow(&format!("FROM a AS first\nRUN cat <<E\nE\n{line}\n"), &[]).expect_err(line);
        assert!(mistake.line == 4 && mistake.message.contains(cause), "{line}: {mistake}");
    }
    let whole = [("", 0, "no FROM"), ("\nRUN x", 2, "first FROM"), ("# syntax=other/frontend\nFROM a", 1, "syntax")];
    for (text, line, cause) in whole {
        let mistake = Dockerfile::parse(text).expect_err(text);
        assert!(mistake.line == line && mistake.message.contains(cause), "{text}: {mistake}");
    }
}

const PIECES: &[&str] = &[
    "\nRUN ",
    "\nCOPY ",
    "\nENV ",
    "\nARG ",
    "\nONBUILD ",
    "\nFROM ",
    "\nCMD ",
    "\nADD ",
    "<<",
    "<<-",
    "E",
    "\nE\n",
    "\\\n",
    "\\",
    "\"",
    "'",
    "${",
    "$",
    "}",
    "#",
    "%",
    "/",
    "=",
    " ",
    "\t",
    "\n",
    "[",
    "]",
    "é",
    "--mount=",
    "--from=",
    "a",
    "*",
    "\u{a0}",
];

fn seeded() -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    ProptestConfig { rng_seed, cases: 3000, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_is_followed_or_refused_with_a_line_that_it_has(
        pieces in prop::collection::vec(prop::sample::select(PIECES), 0..14),
    ) {
        let text = format!("FROM a\nRUN x{}", pieces.concat());
        if let Err(mistake) = follow(&text, &[]) {
            prop_assert!((2..=text.split('\n').count() + 1).contains(&(mistake.line as usize)), "{mistake}");
        }
    }
}
