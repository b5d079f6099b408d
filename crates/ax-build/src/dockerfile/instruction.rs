//! One instruction, checked as far as it can be before its variables have values.

use parse_dockerfile::{self as syntax, Flag, HealthcheckArguments, JsonOrStringArray, UnescapedString};

use super::{Base, here_documents};
use crate::error::{Result, refuse};
use crate::words;

const COPY_FLAGS: &[&str] = &["from", "chown", "chmod", "link", "parents", "exclude"];
const ADD_FLAGS: &[&str] = &["chown", "chmod", "link", "exclude", "checksum", "keep-git-dir", "unpack"];
const HEALTHCHECK_FLAGS: &[&str] = &["interval", "timeout", "start-period", "start-interval", "retries"];

#[derive(Debug, Clone, PartialEq)]
pub enum Instruction {
    Add(Transfer),
    Arg(Vec<(String, Option<String>)>),
    Cmd(Command),
    Copy(Transfer),
    Entrypoint(Command),
    Env(Vec<(String, String)>),
    Expose(Vec<String>),
    /// Without a command, it turns the base's check off.
    Healthcheck(Flags, Option<Command>),
    Label(Vec<(String, String)>),
    Maintainer(String),
    Onbuild(String),
    Run(Flags, Command),
    Shell(Vec<String>),
    Stopsignal(String),
    User(String),
    Volume(Vec<String>),
    Workdir(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document that starts with `#!`, and so is run as a file.
    Program(String),
}

/// The arguments of COPY or ADD.
#[derive(Debug, Clone, PartialEq)]
pub struct Transfer {
    pub flags: Flags,
    pub sources: Vec<Source>,
    pub destination: String,
    /// A source that is a link is copied as one. In a Dockerfile it is followed.
    pub keeps_links: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Path(String),
    HereDocument { name: String, text: String, expands: bool },
}

/// Names and values. A flag without a value has `true`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Flags(pub Vec<(String, String)>);

impl Flags {
    fn read(flags: &[Flag], known: &[&str]) -> Result<Self> {
        let read = |Flag { name, value, .. }: &Flag| {
            if !known.contains(&&*name.value) {
                refuse!("ax has no flag --{} here; there are --{}", name.value, known.join(", --"));
            }
            Ok((name.value.to_string(), value.as_ref().map_or("true", |value| &value.value).to_owned()))
        };
        flags.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).last()
    }
}

pub(super) enum Parsed {
    /// With the stage's name.
    From(Base, String),
    Other(Instruction),
}

/// Where an instruction is written.
pub(super) struct Text<'a> {
    source: &'a str,
    escape: char,
    pub(super) start: usize,
    /// The instruction with its continued lines joined.
    joined: String,
    /// Where the line after those starts.
    end: usize,
    /// Set where the parser does not know that the instruction goes on up to here.
    pub(super) end_of_here_documents: Option<usize>,
}

impl<'a> Text<'a> {
    pub(super) fn of(source: &'a str, instruction: &syntax::Instruction, escape: char) -> Self {
        let start = keyword(instruction).span.start;
        let (joined, length) = join_lines(&source[start..], escape);
        Self { source, escape, start, joined, end: start + length, end_of_here_documents: None }
    }

    pub(super) fn shown(&self) -> String {
        self.joined.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub(super) fn convert(&mut self, parsed: syntax::Instruction) -> Result<Parsed> {
        use syntax::Instruction as Written;
        if self.source[self.start..self.end].contains('\0') {
            refuse!("it has zero bytes, as UTF-16 text does; save the file as UTF-8");
        }
        Ok(Parsed::Other(match parsed {
            Written::From(from) => {
                let platform = Flags::read(&from.options, &["platform"])?.get("platform").map(String::from);
                let name = from.as_.map(|(_, name)| name.value.to_lowercase()).unwrap_or_default();
                return Ok(Parsed::From(Base { image: from.image.value.into(), platform }, name));
            }
            Written::Add(add) => Instruction::Add(self.transfer(&add.options, ADD_FLAGS, &add.src, add.dest)?),
            Written::Copy(copy) => Instruction::Copy(self.transfer(&copy.options, COPY_FLAGS, &copy.src, copy.dest)?),
            Written::Arg(arg) => {
                let declared = |word: &str| match word.split_once('=') {
                    Some(("", _)) => refuse!("{word} has no name"),
                    Some((name, default)) => Ok((name.into(), Some(default.into()))),
                    None => Ok((word.into(), None)),
                };
                let words = words::split(&arg.arguments.value, self.escape);
                Instruction::Arg(words.into_iter().map(declared).collect::<Result<_>>()?)
            }
            Written::Cmd(cmd) => Instruction::Cmd(self.command(cmd.arguments)),
            Written::Entrypoint(entrypoint) => Instruction::Entrypoint(self.command(entrypoint.arguments)),
            Written::Env(env) => Instruction::Env(self.pairs(&env.arguments.value)?),
            Written::Label(label) => Instruction::Label(self.pairs(&label.arguments.value)?),
            Written::Expose(expose) => Instruction::Expose(strings(&expose.arguments)),
            Written::Healthcheck(check) => {
                let command = match check.arguments {
                    HealthcheckArguments::Cmd { arguments, .. } => Some(self.command(arguments)),
                    _ => None,
                };
                Instruction::Healthcheck(Flags::read(&check.options, HEALTHCHECK_FLAGS)?, command)
            }
            Written::Maintainer(maintainer) => Instruction::Maintainer(maintainer.name.value.into()),
            Written::Onbuild(onbuild) => {
                let (own, _) = join_lines(&self.source[keyword(&onbuild.instruction).span.start..], self.escape);
                self.convert(*onbuild.instruction)?;
                let following = &self.source[self.end..self.end_of_here_documents.unwrap_or(self.end)];
                Instruction::Onbuild(format!("{own}\n{following}").trim_end().into())
            }
            Written::Run(run) => self.run(run)?,
            Written::Shell(shell) => Instruction::Shell(strings(&shell.arguments)),
            Written::Stopsignal(signal) => Instruction::Stopsignal(signal.arguments.value.into()),
            Written::User(user) => Instruction::User(user.arguments.value.into()),
            Written::Volume(volume) => Instruction::Volume(match &volume.arguments {
                JsonOrStringArray::Json(paths) => strings(&paths.value),
                JsonOrStringArray::String(paths) => strings(paths),
            }),
            Written::Workdir(workdir) => Instruction::Workdir(workdir.arguments.value.into()),
            _ => refuse!("ax cannot build this instruction"),
        }))
    }

    fn command(&self, command: syntax::Command) -> Command {
        match command {
            syntax::Command::Exec(words) => Command::Exec(strings(&words.value)),
            syntax::Command::Shell(script) => Command::Shell(join_lines(script.value, self.escape).0),
            _ => Command::Exec(Vec::new()),
        }
    }

    fn run(&mut self, run: syntax::RunInstruction) -> Result<Instruction> {
        let flags = Flags::read(&run.options, &["mount", "network", "security"])?;
        if flags.get("security").is_some_and(|mode| mode != "sandbox") {
            refuse!("a step always runs in a sandbox; leave out --security");
        }
        if let Some(network) = flags.get("network").filter(|network| !["default", "none"].contains(network)) {
            refuse!("--network={network} cannot be had; --allow and --gateway open a build's network");
        }
        if matches!(run.arguments, syntax::Command::Exec(_)) {
            return Ok(Instruction::Run(flags, self.command(run.arguments)));
        }
        let after_flags = run.options.last().map_or(run.run.span.end, |flag| flag.span().end);
        let header = join_lines(&self.source[after_flags..], self.escape).0.trim_start().to_owned();
        let documents = here_documents::read(&header, &self.source[self.end..])?;
        let written: String = documents.iter().map(|document| document.written).collect();
        self.end_of_here_documents = (!documents.is_empty()).then_some(self.end + written.len());
        let is_bare = || header.starts_with("<<") && !header.trim_start_matches(['<', '-', ' ']).contains([' ', '>']);
        let command = match &documents[..] {
            [] if header.is_empty() => refuse!("RUN needs a command"),
            [] => Command::Shell(header),
            [only] if is_bare() && only.text.starts_with("#!") => Command::Program(only.text.clone()),
            [only] if is_bare() => Command::Shell(only.text.clone()),
            _ => Command::Shell(format!("{header}\n{written}")),
        };
        Ok(Instruction::Run(flags, command))
    }

    fn transfer(
        &mut self,
        flags: &[Flag],
        known: &[&str],
        written: &[syntax::Source],
        destination: UnescapedString,
    ) -> Result<Transfer> {
        // The parser does not keep a here-document's delimiter, which is the name of its file.
        let has_any = written.iter().any(|source| matches!(source, syntax::Source::HereDoc(_)));
        let documents =
            if has_any { here_documents::read(&self.joined, &self.source[self.end..])? } else { Vec::new() };
        let length: usize = documents.iter().map(|document| document.written.len()).sum();
        self.end_of_here_documents = has_any.then_some(self.end + length);
        let mut documents = documents.into_iter();
        let source = |source: &syntax::Source| match source {
            syntax::Source::Path(path) => Ok(Source::Path(path.value.to_string())),
            syntax::Source::HereDoc(own) if let Some(document) = documents.next() => {
                Ok(Source::HereDocument { name: document.delimiter, text: document.text, expands: own.expand })
            }
            _ => refuse!("ax cannot read one of its sources"),
        };
        let sources = written.iter().map(source).collect::<Result<_>>()?;
        Ok(Transfer {
            flags: Flags::read(flags, known)?,
            sources,
            destination: destination.value.into(),
            keeps_links: false,
        })
    }

    /// Reads `A=1 B=2`, or the older `A 1`.
    fn pairs(&self, text: &str) -> Result<Vec<(String, String)>> {
        let words = words::split(text, self.escape);
        if let Some(name) = words.first().filter(|first| !first.contains('=')) {
            return match text.trim()[name.len()..].trim() {
                "" => refuse!("{name} has no value; write {name}=VALUE"),
                value => Ok(vec![((*name).into(), value.into())]),
            };
        }
        let pair = |word: &str| match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
            _ => refuse!("{word} is not NAME=VALUE; put a value that has spaces in quotes"),
        };
        words.into_iter().map(pair).collect()
    }
}

fn strings(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

/// Joins the first line of `text` with those that continue it, without the comments and blank lines between. Also
/// returns how many bytes those lines have.
fn join_lines(text: &str, escape: char) -> (String, usize) {
    let (mut joined, mut length) = (String::new(), 0);
    for line in text.split_inclusive('\n') {
        let is_skipped = length > 0 && matches!(line.trim_start().chars().next(), None | Some('#'));
        length += line.len();
        match line.trim_end().strip_suffix(escape) {
            _ if is_skipped => {}
            Some(start) => joined += start,
            None => return (joined + line.trim_end(), length),
        }
    }
    (joined, length)
}

fn keyword<'a>(instruction: &'a syntax::Instruction) -> &'a syntax::Keyword {
    use syntax::Instruction::*;
    match instruction {
        Add(it) => &it.add,
        Arg(it) => &it.arg,
        Cmd(it) => &it.cmd,
        Copy(it) => &it.copy,
        Entrypoint(it) => &it.entrypoint,
        Env(it) => &it.env,
        Expose(it) => &it.expose,
        From(it) => &it.from,
        Healthcheck(it) => &it.healthcheck,
        Label(it) => &it.label,
        Maintainer(it) => &it.maintainer,
        Onbuild(it) => &it.onbuild,
        Run(it) => &it.run,
        Shell(it) => &it.shell,
        Stopsignal(it) => &it.stopsignal,
        User(it) => &it.user,
        Volume(it) => &it.volume,
        Workdir(it) => &it.workdir,
        _ => unreachable!("the parser's version is pinned, and has no other instruction"),
    }
}
