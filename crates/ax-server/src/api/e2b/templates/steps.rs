//! A template's steps, as the instructions of a Dockerfile. The line of an instruction is the number of its step, and
//! the base has the line after the last.

use ax_build::{Command, Dockerfile, Flags, Instruction, Line, Source, Transfer, literal};
use serde::Deserialize;

use super::{READY_LABEL, START_LABEL, Tagged};
use crate::api::e2b::template::{ADD_USER, USER};
use crate::api::e2b::{OtherKeys, Result};
use crate::error::invalid;

const ROOT: &str = "root";
/// Runs `$1` in a login shell, as E2B does, and keeps the folders of `PATH` that the profile would drop.
const SHELL: &str = r#"command -v bash >/dev/null || exec sh -c "$1"
exec bash -lc '[[ :$PATH: == *:"$1":* ]] || PATH=$1:$PATH; shift; '"$1" bash "$PATH""#;
/// E2B puts these programs into each template, and the SDKs' own commands count on them.
const ADD_TOOLS: &str = r#"has() { command -v "$1" >/dev/null; }
wanted=
for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
  has "${pair%:*}" || wanted="$wanted ${pair#*:}"
done
if [ -z "$wanted" ]; then :
elif has apt-get; then
  apt-get -qq update &&
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends ca-certificates $wanted >/dev/null
elif has apk; then apk add --no-cache ca-certificates $wanted
else dnf -qy install $(echo "$wanted" | sed 's/iproute2/iproute/; s/procps/procps-ng/')
fi || echo "The template goes without these packages, which could not be installed:$wanted""#;
/// Adds the user `$1`, unless the image has it.
const ADD_ANY_USER: &str = r#"id "$1" >/dev/null 2>&1 || useradd -m -s /bin/bash "$1" 2>/dev/null || adduser -D "$1""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Definition {
    pub(super) from_image: Option<String>,
    pub(super) from_template: Option<String>,
    pub(super) from_image_registry: Option<serde_json::Value>,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    pub(super) steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    pub(super) others: OtherKeys,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    pub(super) files_hash: Option<String>,
    force: Option<bool>,
}

pub(super) enum Base {
    Image(String),
    Template(Box<Tagged>),
}

/// Gathers instructions, and knows whom and where the next would run.
struct Writer {
    lines: Vec<Line>,
    line: u32,
    /// What the progress shows. Only a step's own instruction has a text.
    text: String,
    user: String,
    has_own_folder: bool,
}

impl Definition {
    pub(super) fn base_line(&self) -> u32 {
        self.steps.len().try_into().unwrap_or(u32::MAX - 1) + 1
    }

    /// The line from which on no step comes from the cache.
    pub(super) fn uncached_from(&self) -> Option<u32> {
        let forced = (1..).zip(&self.steps).find(|(_, step)| step.force == Some(true)).map(|(line, _)| line);
        if self.force { Some(0) } else { forced }
    }

    /// The context must have the files of each step in a folder that has the step's number.
    pub(super) fn dockerfile(&self, base: &Base) -> Result<Dockerfile> {
        let (line, user) = (self.base_line(), String::new());
        let mut writer = Writer { lines: Vec::new(), line, text: String::new(), user, has_own_folder: false };
        let image = match base {
            Base::Template(template) if !template.spec.process.user.is_empty() => {
                let process = &template.spec.process;
                writer.user.clone_from(&process.user);
                writer.has_own_folder = !process.working_dir.is_empty() && process.working_dir != home(&process.user);
                template.name()
            }
            Base::Template(template) => writer.equip(template.name()),
            Base::Image(image) => writer.equip(image.clone()),
        };
        for (number, step) in (1..).zip(&self.steps) {
            writer.line = number;
            writer.step(step)?;
        }
        let commands = [(START_LABEL, &self.start_cmd), (READY_LABEL, &self.ready_cmd)];
        let labels = commands.iter().filter_map(|(label, script)| Some(((*label).into(), literal(script.as_ref()?))));
        writer.add(Instruction::Label(labels.collect()));
        Ok(Dockerfile::of_stage(&image, line, writer.lines))
    }
}

fn home(user: &str) -> String {
    match user.split(':').next().unwrap_or_default() {
        ROOT | "0" => "/root".into(),
        name => format!("/home/{name}"),
    }
}

impl Writer {
    fn add(&mut self, instruction: Instruction) {
        self.lines.push(Line { number: self.line, text: std::mem::take(&mut self.text), instruction });
    }

    /// Runs `script` with one argument as `user`, in a step that shows as `text`.
    fn run(&mut self, text: String, user: &str, script: &str, argument: &str) {
        self.add(Instruction::User(literal(user)));
        self.text = text;
        let argv = ["/bin/sh", "-c", script, "sh", argument].map(String::from);
        self.add(Instruction::Run(Flags::default(), Command::Exec(argv.into())));
        self.add(Instruction::User(literal(&self.user)));
    }

    fn switch_user(&mut self, user: &str) {
        self.user = user.into();
        self.add(Instruction::User(literal(user)));
        if !self.has_own_folder {
            self.add(Instruction::Workdir(literal(&home(user))));
        }
    }

    /// Gives an image what every template has.
    fn equip(&mut self, image: String) -> String {
        self.run(format!("Adding E2B's tools and the account {USER}"), ROOT, &format!("{ADD_TOOLS}\n{ADD_USER}"), "");
        self.switch_user(USER);
        image
    }

    fn step(&mut self, Step { kind, args, .. }: &Step) -> Result<()> {
        let (text, user) = (format!("{kind} {}", args.join(" ")).trim_end().to_owned(), self.user.clone());
        let given = |index: usize| args.get(index).filter(|argument| !argument.is_empty());
        match (&*kind.to_uppercase(), &args[..]) {
            ("RUN", [script, ..]) => self.run(format!("RUN {script}"), given(1).unwrap_or(&user), SHELL, script),
            ("USER", [name, ..]) => {
                let is_known = [ROOT, USER].contains(&name.as_str()) || name.starts_with(|c: char| c.is_ascii_digit());
                match name.split(':').next().filter(|_| !is_known) {
                    Some(account) => self.run(text, ROOT, ADD_ANY_USER, account),
                    None => self.text = text,
                }
                self.switch_user(name);
            }
            ("WORKDIR", [folder]) => {
                (self.text, self.has_own_folder) = (text, true);
                self.add(Instruction::Workdir(literal(folder)));
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => {
                // As between double quotes, a value may use the variables before it.
                let quoted = |value: &String| format!("\"{}\"", value.replace("\\\"", "\\\\\"").replace('"', "\\\""));
                let pairs = Vec::from_iter(pairs.chunks(2).map(|pair| (literal(&pair[0]), quoted(&pair[1]))));
                // The values may be secret.
                self.text = format!("ENV {}", Vec::from_iter(args.iter().step_by(2).cloned()).join(" "));
                pairs.into_iter().for_each(|pair| self.add(Instruction::Env(vec![pair])));
            }
            ("COPY" | "ADD", [source, destination, ..]) => {
                // An upload has only what the pattern matched, so all below its last plain folder is copied.
                let plain = source.split('/').take_while(|name| !name.contains(['*', '?', '[', '{']));
                let path = format!("{}/{}", self.line, Vec::from_iter(plain).join("/"));
                let flags = [("chown", given(2).unwrap_or(&user)), ("chmod", given(3).unwrap_or(&String::new()))]
                    .map(|(name, value)| (name.to_owned(), literal(value)));
                self.text = text;
                self.add(Instruction::Copy(Transfer {
                    flags: Flags(flags.into()),
                    sources: vec![Source::Path(literal(&path))],
                    destination: literal(destination),
                    keeps_links: true,
                }));
            }
            _ => return Err(invalid(format!("ax cannot build step {}, {text:?}", self.line)).into()),
        }
        Ok(())
    }
}
