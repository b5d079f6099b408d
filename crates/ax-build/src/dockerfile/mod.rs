//! Reads a Dockerfile into stages of instructions. Variables are left for each stage to replace.

mod here_documents;
mod instruction;

use parse_dockerfile::parse_iter;

pub use self::instruction::{Command, Flags, Instruction, Source, Transfer};
use self::instruction::{Parsed, Text};
use crate::error::Mistake;
use crate::words::literal;

const LARGEST: usize = 4 << 20;
const MOST_INSTRUCTIONS: usize = 2000;

#[derive(Debug, Clone, PartialEq)]
pub struct Dockerfile {
    pub(crate) escape: char,
    /// The ARGs before the first FROM.
    pub(crate) arguments: Vec<Line>,
    /// There is at least one.
    pub stages: Vec<Stage>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Stage {
    /// In lower case, or empty.
    pub name: String,
    pub from: Line<Base>,
    pub lines: Vec<Line>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Base {
    pub(crate) image: String,
    pub(crate) platform: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Line<T = Instruction> {
    pub number: u32,
    /// The instruction on one line, without its here-documents.
    pub text: String,
    pub instruction: T,
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        if text.len() > LARGEST {
            return Err(Mistake { line: 0, message: format!("it is over {} MiB", LARGEST >> 20) });
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let directives = text.split_inclusive('\n').take_while(|line| line.starts_with('#')).collect::<String>();
        let mut file = Self { escape: read_directives(&directives)?, arguments: Vec::new(), stages: Vec::new() };
        for Line { number, text, instruction } in read(&text, file.escape)? {
            let mistake = |message: String| Err(Mistake { line: number, message });
            match (instruction, file.stages.last_mut()) {
                (Parsed::From(base, name), _) => {
                    if !name.is_empty() && file.stages.iter().any(|stage| stage.name == name) {
                        return mistake(format!("an earlier stage has the name {name:?}"));
                    }
                    let from = Line { number, text, instruction: base };
                    file.stages.push(Stage { name, from, lines: Vec::new() });
                }
                (Parsed::Other(instruction), Some(stage)) => stage.lines.push(Line { number, text, instruction }),
                (Parsed::Other(instruction @ Instruction::Arg(_)), None) => {
                    file.arguments.push(Line { number, text, instruction });
                }
                (Parsed::Other(_), None) => return mistake("only ARG may come before the first FROM".into()),
            }
        }
        if file.stages.is_empty() { Err(Mistake { line: 0, message: "it has no FROM".into() }) } else { Ok(file) }
    }

    /// One stage on `image`, whose FROM counts as the line `number`.
    pub fn of_stage(image: &str, number: u32, lines: Vec<Line>) -> Self {
        let instruction = Base { image: literal(image), platform: None };
        let from = Line { number, text: format!("FROM {image}"), instruction };
        Self { escape: '\\', arguments: Vec::new(), stages: vec![Stage { name: String::new(), from, lines }] }
    }

    /// Returns the index of the stage that `name` names.
    pub fn stage(&self, name: &str) -> Option<usize> {
        self.stages.iter().position(|stage| !name.is_empty() && stage.name.eq_ignore_ascii_case(name))
    }

    /// Returns the index of the stage to build, which is the last if `target` is empty.
    pub fn target(&self, target: &str) -> Result<usize, Mistake> {
        let found = if target.is_empty() { self.stages.len().checked_sub(1) } else { self.stage(target) };
        found.ok_or_else(|| {
            let names: Vec<_> = self.stages.iter().map(|stage| &*stage.name).filter(|name| !name.is_empty()).collect();
            let known =
                if names.is_empty() { "none has a name".into() } else { format!("there are {}", names.join(", ")) };
            Mistake { line: 0, message: format!("it has no stage {target:?}; {known}") }
        })
    }

    /// Whether an ARG declares `name`.
    pub fn declares(&self, name: &str) -> bool {
        self.arguments.iter().chain(self.stages.iter().flat_map(|stage| &stage.lines)).any(|line| {
            matches!(&line.instruction, Instruction::Arg(declared) if declared.iter().any(|(one, _)| one == name))
        })
    }
}

/// Reads an instruction that a base image has left with ONBUILD. It counts as part of the FROM at `number`.
pub(crate) fn trigger(text: &str, number: u32) -> Result<Line, Mistake> {
    let mistake = |why: &str| Mistake { line: number, message: format!("the image's ONBUILD {text}: {why}") };
    match read(text, '\\').map_err(|why| mistake(&why.message))?.pop() {
        Some(Line { text, instruction: Parsed::Other(instruction), .. }) => Ok(Line { number, text, instruction }),
        _ => Err(mistake("it is no instruction of a stage")),
    }
}

/// Returns the escape character that the comments at the top choose.
fn read_directives(comments: &str) -> Result<char, Mistake> {
    let text = format!("{comments}\nFROM scratch\n");
    let directives =
        parse_dockerfile::parse(&text).map_err(|error| mistake_of(&error, error.line()))?.parser_directives;
    if let Some(syntax) = directives.syntax
        && !syntax.value.value.trim_start_matches("docker.io/").starts_with("docker/dockerfile")
    {
        let message = format!("only the syntax docker/dockerfile can be built, not {}", syntax.value.value);
        return Err(Mistake { line: line_number(newlines(&text[..syntax.span().start]) + 1), message });
    }
    Ok(directives.escape.map_or('\\', |escape| escape.value.value))
}

/// Reads all instructions. The parser knows a RUN's here-document only at the start of its command, so it is started
/// again after each RUN that has any.
fn read(whole: &str, escape: char) -> Result<Vec<Line<Parsed>>, Mistake> {
    let preamble = format!("# escape={escape}\nFROM scratch\n");
    let (mut lines, mut start) = (Vec::new(), 0);
    'restart: loop {
        let source = format!("{preamble}{}", &whole[start..]);
        let before = newlines(&whole[..start]);
        let number = |own: usize| (before + own).saturating_sub(newlines(&preamble));
        let mistake = |error| mistake_of(&error, number(parse_dockerfile::Error::line(&error)));
        for parsed in parse_iter(&source).map_err(mistake)?.skip(1) {
            let parsed = parsed.map_err(mistake)?;
            let mut text = Text::of(&source, &parsed, escape);
            let line = line_number(number(newlines(&source[..text.start]) + 1));
            if lines.len() == MOST_INSTRUCTIONS {
                return Err(Mistake { line, message: format!("there may be {MOST_INSTRUCTIONS} instructions") });
            }
            let instruction = text.convert(parsed).map_err(|error| error.at(line))?;
            lines.push(Line { number: line, text: text.shown(), instruction });
            if let Some(end) = text.end_of_here_documents {
                start += end - preamble.len();
                continue 'restart;
            }
        }
        return Ok(lines);
    }
}

fn mistake_of(error: &parse_dockerfile::Error, line: usize) -> Mistake {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    Mistake { line: line_number(line), message: cause.into() }
}

fn newlines(text: &str) -> usize {
    text.bytes().filter(|byte| *byte == b'\n').count()
}

fn line_number(line: usize) -> u32 {
    line.try_into().unwrap_or(u32::MAX)
}
