//! Which of a repository's settings a sandbox gets. Any key may hold a token, so only known ones are copied.

use std::fmt::Write;

/// Keys as `git config --list` prints them, with their values, in order.
pub(super) type Settings = Vec<(String, String)>;

/// These sections say how to read and write the repository, and nothing about how to reach another.
const WHOLE_SECTIONS: &str = "am apply author blame branch checkout commit committer diff feature fetch filter gc grep \
    i18n include includeif index init log merge pack pull push rebase rerere status submodule tag";
const REMOTE_KEYS: &str = "url pushurl fetch push mirror tagopt promisor partialclonefilter";
/// These keys describe the host's layout, which the copy does not have, or log in to other machines.
const HOST_KEYS: &str =
    "bare worktree fsmonitor sshcommand askpass gitproxy worktreeconfig refstorage relativeworktrees";

/// Git LFS's two filters, for a sandbox that may lack `git-lfs`. Without them a commit would hold the large file itself.
const LFS_CLEAN: &str = r#"set -e; d=$(git rev-parse --git-common-dir)/lfs; mkdir -p "$d/tmp"; t=$(mktemp "$d/tmp/XXXXXX")
cat >"$t"; n=$(($(wc -c <"$t")))
if [ $n = 0 ] || { [ $n -lt 1024 ] && grep -q '^oid sha256:' "$t"; }; then cat "$t"; rm "$t"; exit; fi
h=$(sha256sum <"$t" | cut -c1-64); [ -n "$h" ]; d=$d/objects/$(echo $h | cut -c1-2)/$(echo $h | cut -c3-4)
mkdir -p "$d"; if [ -e "$d/$h" ]; then rm "$t"; else chmod 644 "$t"; mv "$t" "$d/$h"; fi
echo version https://git-lfs.github.com/spec/v1; echo oid sha256:$h; echo size $n"#;
const LFS_SMUDGE: &str = r#"set -e; d=$(git rev-parse --git-common-dir)/lfs; mkdir -p "$d/tmp"; t=$(mktemp "$d/tmp/XXXXXX")
cat >"$t"; o=$d/objects/$(sed -n 's|^oid sha256:\(\(..\)\(..\)[0-9a-f]*\)$|\2/\3/\1|p' "$t")
if [ -f "$o" ]; then cat "$o"; else cat "$t"; fi; rm "$t""#;

/// Reads the output of `git config --null`.
pub(super) fn parse(listing: &[u8]) -> Settings {
    let setting = |entry: &str| {
        let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
        (key.to_owned(), value.to_owned())
    };
    String::from_utf8_lossy(listing).split_terminator('\0').map(setting).collect()
}

pub(super) fn last<'a>(settings: &'a Settings, key: &str) -> Option<&'a str> {
    settings.iter().rfind(|(own, _)| own == key).map(|(_, value)| value.as_str())
}

pub(super) fn is_on(settings: &Settings, key: &str) -> bool {
    last(settings, key).is_some_and(|value| ["true", "yes", "on", "1"].contains(&value.to_ascii_lowercase().as_str()))
}

/// Returns the text of the sandbox's `.git/config`.
pub(super) fn for_sandbox(settings: &Settings, uses_lfs: bool) -> String {
    let own = settings.iter().filter(|(key, _)| !(uses_lfs && key.starts_with("filter.lfs.")));
    let lfs = [("filter.lfs.clean", LFS_CLEAN), ("filter.lfs.smudge", LFS_SMUDGE), ("filter.lfs.required", "true")];
    let all = own.map(|(key, value)| (key.as_str(), value.as_str())).chain(lfs.into_iter().filter(|_| uses_lfs));
    let (mut text, mut open) = (String::new(), "");
    for (key, value) in all {
        let Some((header, name)) = key.rsplit_once('.') else { continue };
        let (section, subsection) = header.split_once('.').map_or((header, None), |(a, b)| (a, Some(b)));
        if !is_copied(section, name) {
            continue;
        }
        if std::mem::replace(&mut open, header) != header {
            let subsection = subsection.map(|name| format!(" {}", quoted(name))).unwrap_or_default();
            let _ = writeln!(text, "[{section}{subsection}]");
        }
        let _ = writeln!(text, "\t{name} = {}", quoted(value));
    }
    text
}

/// Returns the cleaned settings of a repository that is copied in place, or `None` if they can all be sent as they are.
pub(super) fn for_copy_in_place(settings: &Settings) -> Option<String> {
    let is_harmless = |(key, value): &(String, String)| {
        let (section, name) = (key.split('.').next().unwrap_or(key), key.rsplit('.').next().unwrap_or(key));
        (key == "core.bare" || is_copied(section, name))
            && [key, value].iter().all(|text| without_credentials(text) == **text)
    };
    let bare = if is_on(settings, "core.bare") { "[core]\n\tbare = true\n" } else { "" };
    // A file that git could not read gives no settings.
    (settings.is_empty() || !settings.iter().all(is_harmless)).then(|| for_sandbox(settings, false) + bare)
}

fn is_copied(section: &str, name: &str) -> bool {
    let has = |list: &str, word| list.split(' ').any(|listed| listed == word);
    match section {
        "core" | "extensions" => !has(HOST_KEYS, name),
        "remote" => has(REMOTE_KEYS, name),
        "user" => has("name email", name),
        // The sandbox has no key to sign with.
        _ if name == "gpgsign" => false,
        _ => has(WHOLE_SECTIONS, section),
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", without_credentials(text).replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// Removes the login and the query of each URL in `text`. The user name of an SSH URL stays.
pub(super) fn without_credentials(text: &str) -> String {
    let clean = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let (rest, space) = rest.split_at(rest.trim_end().len());
        let host_end = rest.find('/').unwrap_or(rest.len());
        let login = rest[..host_end].rfind('@').filter(|at| !scheme.ends_with("ssh") || rest[..*at].contains(':'));
        let rest = &rest[login.map_or(0, |at| at + 1)..];
        format!("{scheme}://{}{space}", rest.split('?').next().unwrap_or(rest))
    };
    text.split_inclusive(char::is_whitespace).map(clean).collect()
}
