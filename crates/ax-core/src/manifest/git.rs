//! A repository that a Workspace is cloned from.

use std::path::{Component, Path, PathBuf};

use crate::id::ParseError;
use crate::spec::GitRepo;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remote {
    /// `HOST:PORT`, as a rule has it.
    Host(String),
    /// On the server's machine.
    Local(PathBuf),
}

impl GitRepo {
    /// As git reads it: a URL, and ssh's `HOST:PATH`, have a colon before any slash.
    pub fn is_path(repo: &str) -> bool {
        !repo.split('/').next().is_some_and(|start| start.contains(':'))
    }

    /// The URL is not quoted in an error, as it may hold a token.
    pub fn remote(&self) -> Result<Remote, ParseError> {
        let wrong = |why: &str| ParseError(why.into());
        if Self::is_path(&self.repo) {
            return Ok(Remote::Local(self.repo.clone().into()));
        }
        let forms = "give an https://, http:// or git:// URL, or a folder; ssh cannot be used, since its key would \
                     have to be in the sandbox";
        let url = url::Url::parse(&self.repo).ok().filter(|_| self.repo.contains("://")).ok_or_else(|| wrong(forms))?;
        let port = match url.scheme() {
            "file" => return url.to_file_path().map(Remote::Local).map_err(|()| wrong("write it as file:///PATH")),
            "https" | "http" => url.port_or_known_default(),
            "git" => url.port().or(Some(9418)),
            _ => None,
        };
        let (host, port) = url.host_str().zip(port).ok_or_else(|| wrong(forms))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(wrong(
                "a user, a password or a query in the URL would end up in the sandbox; put the credential in a \
                 Secret, and have the setup Gateway add it",
            ));
        }
        host.parse::<crate::egress::Host>()?;
        Ok(Remote::Host(format!("{host}:{port}")))
    }

    /// Where in the workspace it is checked out. Empty for the top.
    pub fn folder(&self) -> PathBuf {
        let folder = match (self.dir.as_str(), self.name.as_str()) {
            ("", "" | "repo" | "origin") => {
                let url = self.repo.trim_end_matches('/').trim_end_matches(".git").trim_end_matches('/');
                url.rsplit(['/', ':']).next().unwrap_or_default()
            }
            ("", name) => name,
            (dir, _) => dir,
        };
        Path::new(folder).components().filter(|part| *part != Component::CurDir).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repo(url: &str) -> GitRepo {
        GitRepo { repo: url.into(), ..GitRepo::default() }
    }

    #[test]
    fn a_url_opens_one_host_and_port_and_holds_no_credential() {
        for (url, rule) in
            [("https://a.io/b.git", "a.io:443"), ("http://[::1]:81/b", "[::1]:81"), ("git://a/b", "a:9418")]
        {
            assert_eq!(repo(url).remote(), Ok(Remote::Host(rule.into())));
        }
        for url in ["/srv/a:b c", "file:///srv/a:b%20c"] {
            assert_eq!(repo(url).remote(), Ok(Remote::Local("/srv/a:b c".into())));
        }
        for url in
            ["git@a.io:b", "ssh://a/b", "ext::sh", "https://t0ken@a.io/b", "https://*.io/b", "file://a/b", "https:a"]
        {
            assert!(!repo(url).remote().unwrap_err().0.contains("t0ken"), "{url}");
        }
    }

    #[test]
    fn the_folder_is_chosen_as_in_ax() {
        let folder = |url, name: &str, dir: &str| GitRepo { name: name.into(), dir: dir.into(), ..repo(url) }.folder();
        for (url, name, dir, expected) in [
            ("https://a.io/b/app.git/", "origin", "", "app"),
            ("/srv/app/.git", "", "", "app"),
            ("https://a.io/app", "mine", "", "mine"),
            ("https://a.io/app", "mine", "./x/y", "x/y"),
            ("https://a.io/app", "", ".", ""),
        ] {
            assert_eq!(folder(url, name, dir), Path::new(expected));
        }
    }
}
