//! The stages that resolve a branch or a tag to a commit, and that clone it.

use super::{StageContext, StagePlan, StageSandbox};
use crate::event::{Files, Stage};
use crate::manifest::GitRepo;
use crate::spec::Profile;

/// The volume that a clone is made in.
pub const CLONE: &str = "/clone";

const RESOLVE: &str = concat!(include_str!("git.sh"), r#"exec git ls-remote --symref -- "$@""#);
const FETCH: &str = concat!(include_str!("git.sh"), include_str!("clone.sh"));
const BRANCHES: &str = "refs/heads/";

/// A repository, and what a sandbox needs in order to reach it.
pub struct Repository<'a> {
    pub spec: &'a GitRepo,
    /// The URL that git uses inside the sandbox.
    pub url: String,
    /// The sandbox's profile, including the egress rule or the mount that the URL needs.
    pub profile: Profile,
    /// An empty volume at [`CLONE`].
    pub files: Files,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Revision {
    /// The id of a commit or a tag, which may be abbreviated.
    object: String,
    /// Such as `refs/heads/main`. Empty for a commit.
    reference: String,
}

impl Revision {
    fn of(object: &str, reference: &str) -> Self {
        Self { object: object.to_ascii_lowercase(), reference: reference.into() }
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Repository<'_> {
    /// The revision, where the remote need not be asked for it.
    pub fn pinned(&self) -> Option<Revision> {
        let name = &self.spec.branch;
        (matches!(name.len(), 40 | 64) && is_hex(name)).then(|| Revision::of(name, ""))
    }

    /// The git references that the `branch` field may mean, in order of precedence.
    fn candidates(&self) -> Vec<String> {
        match self.spec.branch.as_str() {
            "" | "HEAD" => vec!["HEAD".into(), format!("{BRANCHES}main")],
            name if name.starts_with("refs/") => vec![name.into()],
            name => vec![format!("{BRANCHES}{name}"), format!("refs/tags/{name}")],
        }
    }

    pub fn resolve(&self, context: &StageContext) -> StagePlan {
        self.plan(context, Stage::Resolve, "looking up", RESOLVE, self.candidates())
    }

    /// Reads what [`Self::resolve`] printed.
    pub fn revision(&self, listing: &str) -> Result<Revision, String> {
        let rows = || listing.lines().filter_map(|line| line.split_once('\t'));
        let listed = self.candidates().into_iter().find_map(|wanted| {
            let values = || rows().filter(|row| row.1 == wanted).map(|row| row.0);
            let object = values().find(|value| !value.is_empty() && is_hex(value))?;
            Some(Revision::of(object, values().find_map(|value| value.strip_prefix("ref: ")).unwrap_or(&wanted)))
        });
        let GitRepo { repo, branch, .. } = self.spec;
        match listed {
            Some(revision) => Ok(revision),
            None if (4..64).contains(&branch.len()) && is_hex(branch) => Ok(Revision::of(branch, "")),
            None if branch.is_empty() => Err(format!("{repo} has no default branch; name one with `branch`")),
            None => Err(format!("couldn't find remote ref {branch}: {repo} has no such branch or tag")),
        }
    }

    pub fn fetch(&self, context: &StageContext, revision: &Revision) -> StagePlan {
        let depth = if self.spec.depth == 0 { String::new() } else { self.spec.depth.to_string() };
        let arguments = vec![revision.object.clone(), revision.reference.clone(), depth];
        self.plan(context, Stage::Clone, "cloning", FETCH, arguments)
    }

    fn plan(
        &self,
        context: &StageContext,
        stage: Stage,
        verb: &str,
        script: &str,
        arguments: Vec<String>,
    ) -> StagePlan {
        let command = ["sh", "-c", script, "git", &self.url].map(String::from).into_iter().chain(arguments);

        let sandbox = StageSandbox {
            path: CLONE.into(),
            profile: self.profile.clone(),
            files: self.files.clone(),
            digest: String::new(),
        };
        context.plan(stage, format!("{verb} {}", self.spec.repo), &sandbox, command.collect(), String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_branch_then_a_tag_and_then_the_start_of_a_commit() {
        let listing = "warning: redirecting\nref: refs/heads/trunk\tHEAD\naa\tHEAD\nbb\trefs/heads/x/v1\ncc\trefs/tags/v1\n\
                       dd\trefs/heads/beef\nee\trefs/tags/beef\nff\trefs/pull/1/head\n11\trefs/heads/main\n";
        let read = |branch: &str, listing| {
            let spec = &GitRepo { branch: branch.into(), ..GitRepo::default() };
            Repository { spec, url: String::new(), profile: Profile::default(), files: Files::new() }.revision(listing)
        };
        for (branch, object, reference) in [
            ("", "aa", "refs/heads/trunk"),
            ("v1", "cc", "refs/tags/v1"),
            ("beef", "dd", "refs/heads/beef"),
            ("refs/pull/1/head", "ff", "refs/pull/1/head"),
            ("CAFE123", "cafe123", ""),
        ] {
            assert_eq!(read(branch, listing), Ok(Revision::of(object, reference)));
        }
        assert_eq!(read("", "11\trefs/heads/main\n"), Ok(Revision::of("11", "refs/heads/main")));
        assert!(read("v2", listing).is_err() && read("", "").is_err());
    }
}
