//! The host's files outside `/usr` that programs in `/usr` rely on. None may hold a credential or describe the host's
//! users or network, so a file in which administrators put such things is either left out or filtered.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// These are shown as they are. Here and below, a name that ends in `*` stands for all that start so.
const PUBLIC: &[&str] = &[
    // The system.
    "/etc/alternatives",
    "/etc/debian_version",
    "/etc/inputrc",
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/manpath.config",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    // TLS.
    "/etc/ca-certificates/extracted",
    "/etc/crypto-policies",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/java",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/openssl.cnf",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    // Languages and build tools. Maven's settings.xml and R's Rprofile.site are where logins go.
    "/etc/R/Makeconf",
    "/etc/R/ldpaths",
    "/etc/dotnet/install_location",
    "/etc/java*",
    "/etc/m2.conf",
    "/etc/maven/logging",
    "/etc/maven/m2.conf",
    "/etc/mono/config",
    "/var/lib/gems",
    "/var/lib/ghc",
    // Documents and pictures.
    "/etc/ImageMagick-6",
    "/etc/ImageMagick-7",
    "/etc/fonts",
    "/etc/ghostscript",
    "/etc/groff",
    "/etc/papersize",
    "/etc/texlive",
    "/etc/texmf",
    "/etc/xml",
    "/var/lib/ghostscript",
    "/var/lib/texmf",
];

/// A file of which the sandbox gets only the lines that `keeps` accepts.
struct Filter {
    file: &'static str,
    /// A folder beside the file, whose files continue it.
    more: Option<&'static str>,
    keeps: fn(&str) -> bool,
}

const FILTERS: &[Filter] = &[
    Filter { file: "/etc/R/Renviron", more: None, keeps: is_r_setting },
    Filter { file: "/etc/R/Renviron.site", more: None, keeps: is_r_setting },
    Filter { file: "/etc/R/repositories", more: None, keeps: has_no_login },
    Filter { file: "/etc/java*/management/jmxremote.password", more: None, keeps: |_| false },
    Filter { file: "/etc/java*/management/management.properties", more: None, keeps: has_no_login },
    Filter { file: "/etc/java*/net.properties", more: None, keeps: has_no_login },
    Filter { file: "/etc/php.ini", more: Some("php.d"), keeps: is_php_setting },
    Filter { file: "/etc/php/*/cli/php.ini", more: Some("conf.d"), keeps: is_php_setting },
    Filter { file: "/etc/php/php.ini", more: Some("conf.d"), keeps: is_php_setting },
];

const PHP_SETTINGS: [&str; 12] = [
    "date.timezone",
    "display_errors",
    "error_reporting",
    "extension",
    "extension_dir",
    "include_path",
    "memory_limit",
    "short_open_tag",
    "variables_order",
    "xdebug.mode",
    "zend.assertions",
    "zend_extension",
];

fn key(line: &str) -> &str {
    line.split('=').next().unwrap_or_default().trim()
}

fn is_php_setting(line: &str) -> bool {
    PHP_SETTINGS.contains(&key(line))
}

/// Whether a line sets one of R's own variables, or names a program that R calls.
fn is_r_setting(line: &str) -> bool {
    let is_program = ["EDITOR", "LN_S", "MAKE", "PAGER", "SED", "TAR"].contains(&key(line));
    (is_program || key(line).trim_start_matches('_').starts_with("R_")) && has_no_login(line)
}

fn has_no_login(line: &str) -> bool {
    let name = key(line).to_ascii_lowercase();
    let is_secret = ["key", "pass", "secret", "token", "proxyuser"].iter().any(|word| name.contains(word));
    !is_secret && !line.split_once("://").is_some_and(|(_, rest)| rest.contains(['@', '?']))
}

/// Returns the names in a folder, sorted as PHP reads them.
fn entries(folder: &Path) -> Vec<OsString> {
    let mut names: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    names
}

/// The paths that the patterns above stand for on one host. They need not exist.
pub(in crate::inside) struct Settings {
    pub(super) public: Vec<PathBuf>,
    filtered: Vec<(PathBuf, &'static Filter)>,
}

impl Settings {
    /// Calls `before_listing` for each folder in which a `*` is matched. Each is listed only once, since that is slow.
    pub(super) fn find(root: &Path, mut before_listing: impl FnMut(&Path)) -> Self {
        let mut listings = HashMap::new();
        let mut expand = |pattern: &'static str| {
            let pattern = pattern.trim_start_matches('/');
            let Some((before, after)) = pattern.split_once('*') else { return vec![root.join(pattern)] };
            let (folder, start) = before.rsplit_once('/').unwrap_or_default();
            let listing = listings.entry(folder).or_insert_with(|| {
                before_listing(&root.join(folder));
                entries(&root.join(folder))
            });
            let matching = listing.iter().filter(|name| name.as_encoded_bytes().starts_with(start.as_bytes()));
            let paths = matching.map(|name| root.join(folder).join(name));
            paths.map(|path| after.strip_prefix('/').map(|after| path.join(after)).unwrap_or(path)).collect()
        };
        let public = PUBLIC.iter().flat_map(|pattern| expand(pattern)).collect();
        let files = |filter: &'static Filter| expand(filter.file).into_iter().map(move |file| (file, filter));
        Self { public, filtered: FILTERS.iter().flat_map(files).collect() }
    }

    /// Returns the files to filter, and the folders that continue them.
    pub(super) fn filtered_sources(&self) -> impl Iterator<Item = PathBuf> {
        self.filtered.iter().flat_map(|(file, filter)| {
            filter.more.map(|more| file.with_file_name(more)).into_iter().chain([file.clone()])
        })
    }

    /// Returns each filtered file's path and what is kept of it. The caller acts as the sandbox's user, so that it reads no more
    /// than that user can.
    pub(in crate::inside) fn read_filtered(&self) -> Vec<(PathBuf, String)> {
        let read = |(file, filter): &(PathBuf, &Filter)| {
            let more = filter.more.map(|more| file.with_file_name(more));
            let more = more.iter().flat_map(|folder| entries(folder).into_iter().map(move |name| folder.join(name)));
            let more = more.filter(|path| path.extension().is_some_and(|extension| extension == "ini"));
            let mut kept = String::new();
            for bytes in [file.clone()].into_iter().chain(more).filter_map(|path| fs::read(path).ok()) {
                let text = String::from_utf8_lossy(&bytes);
                // A comment may be a setting that is no longer used.
                let lines = text.lines().filter(|line| !line.trim_start().starts_with('#') && (filter.keeps)(line));
                kept.extend(lines.flat_map(|line| [line, "\n"]));
            }
            (file.clone(), kept)
        };
        self.filtered.iter().filter(|(file, _)| file.exists()).map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_of_php_r_and_java_are_shown_without_their_logins() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("etc/php/8.2/cli/php.ini", "[PHP]\nmemory_limit = -1\nmysqli.default_pw = SECRET\n;extension=off\n"),
            ("etc/php/8.2/cli/conf.d/20-b.ini", "extension=b.so\r\nnewrelic.license=SECRET"),
            ("etc/php/8.2/cli/conf.d/10-a.ini", "extension=a.so"),
            ("etc/php/8.2/cli/conf.d/30-c.ini.off", "extension=c.so"),
            ("etc/R/Renviron", "R_PAPERSIZE=a4\nGITHUB_PAT=SECRET\nR_API_KEY=SECRET\nR_MIRROR=https://u:SECRET@a.test"),
            ("etc/java-17/net.properties", "#old=SECRET\njava.net.useSystemProxies=false\nhttp.proxyPassword=SECRET"),
            ("etc/java-17/management/jmxremote.password", "controlRole SECRET"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let kept: Vec<_> =
            Settings::find(root.path(), |_| ()).read_filtered().into_iter().map(|(_, text)| text).collect();
        let php = "memory_limit = -1\nextension=a.so\nextension=b.so\n";
        assert_eq!(kept, ["R_PAPERSIZE=a4\n", "", "java.net.useSystemProxies=false\n", php]);
    }
}
