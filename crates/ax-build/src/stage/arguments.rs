//! The values of ARGs: those that the build was given, and those from before the first FROM.

use std::collections::BTreeMap;

use crate::dockerfile::{Base, Dockerfile, Instruction};
use crate::error::{Mistake, Result, refuse};
use crate::words::{Expander, Variables};

#[derive(Debug, Clone)]
pub struct Arguments {
    given: Variables,
    global: Variables,
    pub(super) escape: char,
}

pub(super) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl Arguments {
    pub fn new(file: &Dockerfile, given: BTreeMap<String, String>) -> Result<Self, Mistake> {
        let platform = format!("linux/{}", architecture());
        let parts = [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture()), ("VARIANT", "")];
        let built_in =
            ["BUILD", "TARGET"].map(|side| parts.map(|(part, value)| (format!("{side}{part}"), value.into())));
        let mut arguments = Self { given, global: built_in.into_iter().flatten().collect(), escape: file.escape };
        for line in &file.arguments {
            let Instruction::Arg(declared) = &line.instruction else { continue };
            for (name, default) in declared {
                let value = arguments.value(name, default.as_deref(), arguments.expander());
                arguments
                    .global
                    .extend(value.map_err(|error| error.at(line.number))?.map(|value| (name.clone(), value)));
            }
        }
        Ok(arguments)
    }

    /// Returns the image or the stage that a FROM names.
    pub fn base(&self, base: &Base) -> Result<String> {
        let platform = self.expander().word(base.platform.as_deref().unwrap_or("linux"))?;
        let (here, mut parts) = (["linux", architecture()], platform.split('/'));
        let is_here = |own| parts.next().is_none_or(|part| part == own || part == std::env::consts::ARCH);
        if !here.into_iter().all(is_here) {
            refuse!("this server is {}, and cannot build for {platform}", here.join("/"));
        }
        match self.expander().word(&base.image)? {
            image if image.is_empty() => refuse!("{} is empty; give its ARG a value with --build-arg", base.image),
            image => Ok(image),
        }
    }

    /// Returns what `ARG name[=default]` sets, if anything.
    pub(super) fn value(&self, name: &str, default: Option<&str>, expander: Expander) -> Result<Option<String>> {
        match (self.given.get(name), default) {
            (None, Some(default)) => expander.word(default).map(Some),
            (given, _) => Ok(given.or(self.global.get(name)).cloned()),
        }
    }

    fn expander(&self) -> Expander<'_> {
        Expander { variables: &self.global, escape: self.escape }
    }
}
