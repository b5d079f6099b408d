use std::fmt::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn file(text: &str) -> File {
    File::read("f.yaml", text.as_bytes())
}

fn error(text: &str) -> String {
    file(text).finish(()).unwrap_err().to_string()
}

#[test]
fn every_document_is_checked_and_problems_come_in_the_files_order() {
    let file = file("size: big\nnme: a\n---\n---\n# nothing\n---\nname: [b]\nname: c\n---\nname: 'open\n");
    for document in file.documents() {
        let [name, size] = document.keys(["name", "size"]);
        name.text();
        size.integer(1..=9);
    }
    let error = file.finish(()).unwrap_err().to_string();
    let lines: Vec<_> = error.lines().collect();
    assert_eq!(
        lines[..4],
        [
            r#"f.yaml:1:1: size must be a whole number from 1 to 9, not "big""#,
            r#"f.yaml:2:1: unknown key "nme"; did you mean "name"?"#,
            "f.yaml:7:1: name must be a single value, not a list",
            r#"f.yaml:8:1: duplicate key "name"; keep one"#,
        ]
    );
    assert!(lines[4].starts_with("f.yaml:10:7: invalid YAML"), "{error}");
}

#[test]
fn scalars_keep_their_spelling_and_only_bare_nulls_are_absent() {
    let file = file("[1.10, 007, no, 'null', !!str ~, null, ~]");
    let texts: Vec<_> = file.documents().flat_map(|list| list.items()).filter_map(|item| item.text()).collect();
    assert_eq!(texts, ["1.10", "007", "no", "null", "~"]);
}

#[test]
fn own_keys_win_over_merged_ones_and_earlier_merges_over_later() {
    let file = file("- &a {x: a, y: a}\n- &b {y: b, z: b}\n- {<<: [*a, *b], x: own}");
    let merged = file.documents().next().unwrap().items().pop().unwrap();
    assert_eq!(merged.keys(["x", "y", "z"]).map(|field| field.text().unwrap()), ["own", "a", "b"]);
}

#[test]
fn each_limit_is_refused_by_name() {
    let nested = |depth, inner: &str| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(file(&nested(64, "")).finish(()), Ok(()));
    assert!(error(&nested(65, "")).contains("limit of 64 levels"));
    assert!(error(&format!("- &a {}\n- {}", nested(40, ""), nested(40, "*a"))).contains("limit of 64 levels"));
    assert!(error("&a [*a]").contains("inside its own anchor"));

    let mut bomb = String::from("- &a0 []\n");
    for level in 0..12 {
        writeln!(bomb, "- &a{} [{}]", level + 1, format!("*a{level},").repeat(9)).unwrap();
    }
    assert!(error(&bomb).contains("alias expansion is over the limit"));

    let half = format!("a: {}\n", "x".repeat(600_000));
    assert_eq!(file(&format!("{half}---\n{half}")).finish(()), Ok(()));
    assert_eq!(error(&format!("{half}b{half}")), "f.yaml:1:1: this document is over the limit of 1 MiB");
    assert!(File::read("-", io::repeat(b' ')).finish(()).unwrap_err().to_string().contains("limit of 64 MiB"));
}

#[test]
fn a_tag_that_would_change_a_value_is_refused() {
    assert!(error("key: !env HOME").contains(r#"the tag "!env" is not supported"#));
}

#[test]
fn a_no_break_space_that_breaks_the_syntax_is_pointed_out() {
    assert!(error("a:\u{a0}1\nb: 2\n").starts_with("f.yaml:1:3: this is a no-break space"));
}

fn visit(field: &Field<'_>, depth: usize) {
    field.keys(["a"]);
    field.duration();
    if depth > 0 {
        let children = field.entries().into_iter().map(|(_, child)| child).chain(field.items());
        children.for_each(|child| visit(&child, depth - 1));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1024, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_input_panics_or_puts_control_characters_in_an_error(
        text in r#"(a: |<<: |- |\n|\r\n|  |&a |\*a|\[|\]|\{|\}|,|---\n|!t |\? |\||é|\x1b|"\\e": |'|#){0,14}"#,
    ) {
        let file = file(&text);
        file.documents().for_each(|document| visit(&document, 3));
        for problem in file.finish(()).err().into_iter().flat_map(|error| error.problems) {
            prop_assert!(!problem.message.contains(char::is_control), "{:?}", problem);
        }
    }
}
