//! Follows a stage's instructions. Most only change the image's settings. The others become an [`Action`].

mod actions;
mod arguments;
mod mounts;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value, json};

pub use self::actions::{Action, Copy, Origin, Repository, Run};
pub use self::arguments::Arguments;
pub use self::mounts::MountKind;
use crate::dockerfile::{self, Command, Flags, Instruction, Line};
use crate::error::{Mistake, Result, refuse};
use crate::words::{Expander, Variables};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a stage has come to, apart from its files.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The whole OCI configuration.
    image: Map<String, Value>,
    /// Its part `config`, which instructions change.
    config: Map<String, Value>,
    /// What ENV and ARG have set, and the base image's variables.
    variables: Variables,
    /// The names that the base image did not set, or set otherwise.
    own_variables: BTreeSet<String>,
    has_own_cmd: bool,
}

impl Settings {
    /// Starts from an image's OCI configuration.
    pub fn of_image(json: &str) -> Self {
        let mut image: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
        let config = image.remove("config").and_then(|config| serde_json::from_value(config).ok()).unwrap_or_default();
        // These describe how the base was made.
        for key in ["created", "container", "container_config", "docker_version", "history"] {
            image.remove(key);
        }
        image.extend([("os".into(), "linux".into()), ("architecture".into(), arguments::architecture().into())]);
        let (variables, own_variables) = Default::default();
        let mut settings = Self { image, config, variables, own_variables, has_own_cmd: false };
        let env = settings.list("Env");
        settings.variables = env
            .iter()
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        if !settings.variables.contains_key("PATH") {
            settings.set_variable("PATH".into(), DEFAULT_PATH.into());
        }
        settings
    }

    /// Begins a stage whose FROM is at `line`. Returns the instructions that its base has left for it.
    pub fn begin(&mut self, line: u32) -> Result<Vec<Line>, Mistake> {
        let triggers = self.list("OnBuild");
        self.config.remove("OnBuild");
        self.has_own_cmd = false;
        triggers.iter().map(|text| dockerfile::trigger(text, line)).collect()
    }

    /// The image's OCI configuration. Its `rootfs` is still the base's.
    pub fn configuration(&self) -> Value {
        let config = ("config".into(), self.config.clone().into());
        Value::Object(self.image.clone().into_iter().chain([config]).collect())
    }

    pub fn apply(&mut self, instruction: &Instruction, arguments: &Arguments) -> Result<Option<Action>> {
        let variables = self.variables.clone();
        let expander = Expander { variables: &variables, escape: arguments.escape };
        let pairs = |pairs: &[(String, String)]| {
            pairs
                .iter()
                .map(|(name, value)| Ok((expander.word(name)?, expander.word(value)?)))
                .collect::<Result<Vec<_>>>()
        };
        match instruction {
            Instruction::Add(transfer) => return self.copy(transfer, true, expander).map(Some),
            Instruction::Copy(transfer) => return self.copy(transfer, false, expander).map(Some),
            Instruction::Run(flags, command) => return self.run(flags, command, expander).map(Some),
            Instruction::Workdir(path) => {
                let path = self.absolute(&expander.word(path)?);
                self.set("WorkingDir", path.to_string_lossy());
                return Ok(Some(Action::MakeFolder { path, owner: self.text("User") }));
            }
            Instruction::Arg(declared) => {
                for (name, default) in declared {
                    let expander = Expander { variables: &self.variables, ..expander };
                    if let Some(value) = arguments.value(name, default.as_deref(), expander)? {
                        self.own_variables.insert(name.clone());
                        self.variables.insert(name.clone(), value);
                    }
                }
            }
            Instruction::Env(written) => {
                for (name, value) in pairs(written)? {
                    if name.is_empty() || name.contains('=') {
                        refuse!("{name:?} cannot be the name of a variable");
                    }
                    self.set_variable(name, value);
                }
            }
            Instruction::Label(written) => {
                pairs(written)?.into_iter().for_each(|(name, value)| self.add("Labels", name, value.into()));
            }
            Instruction::Cmd(command) => {
                self.has_own_cmd = true;
                self.set("Cmd", self.argv(command));
            }
            Instruction::Entrypoint(command) => {
                self.set("Entrypoint", self.argv(command));
                if !self.has_own_cmd {
                    self.config.remove("Cmd");
                }
            }
            Instruction::Expose(ports) => {
                for port in expander.word(&ports.join(" "))?.split_whitespace() {
                    exposed(port)?.into_iter().for_each(|port| self.add("ExposedPorts", port, json!({})));
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    self.add("Volumes", expander.word(path)?, json!({}));
                }
            }
            Instruction::Healthcheck(flags, command) => self.set("Healthcheck", healthcheck(flags, command.as_ref())?),
            Instruction::Maintainer(name) => drop(self.image.insert("author".into(), name.as_str().into())),
            Instruction::Onbuild(text) => self.set("OnBuild", [self.list("OnBuild"), vec![text.clone()]].concat()),
            Instruction::Shell(shell) => self.set("Shell", shell.clone()),
            Instruction::Stopsignal(signal) => self.set("StopSignal", expander.word(signal)?),
            Instruction::User(user) => self.set("User", expander.word(user)?),
        }
        Ok(None)
    }

    fn text(&self, key: &str) -> String {
        self.config.get(key).and_then(Value::as_str).unwrap_or_default().into()
    }

    fn list(&self, key: &str) -> Vec<String> {
        self.config.get(key).and_then(|list| serde_json::from_value(list.clone()).ok()).unwrap_or_default()
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.insert(key.into(), value.into());
    }

    fn add(&mut self, key: &str, name: String, value: Value) {
        match self.config.get_mut(key) {
            Some(Value::Object(entries)) => drop(entries.insert(name, value)),
            _ => self.set(key, json!({ name: value })),
        }
    }

    fn set_variable(&mut self, name: String, value: String) {
        let (mut env, prefix) = (self.list("Env"), format!("{name}="));
        match env.iter_mut().find(|pair| pair.starts_with(&prefix)) {
            Some(pair) => *pair = prefix + &value,
            None => env.push(prefix + &value),
        }
        self.set("Env", env);
        self.own_variables.insert(name.clone());
        self.variables.insert(name, value);
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        let shell = Some(self.list("Shell")).filter(|shell| !shell.is_empty());
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(script) | Command::Program(script) => {
                [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![script.clone()]].concat()
            }
        }
    }

    /// Resolves `path` against the working folder, without looking at any file.
    fn absolute(&self, path: &str) -> PathBuf {
        cleaned(&Path::new(&self.text("WorkingDir")).join(path))
    }
}

/// Returns `path` as an absolute one without `.` and `..`, which cannot lead above the root.
pub(crate) fn cleaned(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::ParentDir => drop(cleaned.pop()),
            Component::Normal(name) => cleaned.push(name),
            _ => {}
        }
    }
    cleaned
}

/// Reads `[HOST:]PORT[-PORT][/PROTOCOL]`.
fn exposed(text: &str) -> Result<Vec<String>> {
    let lower = text.to_lowercase();
    let (ports, protocol) = lower.split_once('/').unwrap_or((&lower, "tcp"));
    let ports = ports.rsplit(':').next().unwrap_or_default();
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    match (first.parse::<u16>(), last.parse::<u16>(), protocol) {
        (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
            Ok((first..=last).map(|port| format!("{port}/{protocol}")).collect())
        }
        _ => refuse!("{text:?} is not a port; write 80, 53/udp or 8000-8010"),
    }
}

fn healthcheck(flags: &Flags, command: Option<&Command>) -> Result<Value> {
    let test = match command {
        None => vec!["NONE".to_owned()],
        Some(Command::Exec(argv)) => [vec!["CMD".into()], argv.clone()].concat(),
        Some(Command::Shell(script) | Command::Program(script)) => vec!["CMD-SHELL".into(), script.clone()],
    };
    let mut check = json!({ "Test": test });
    let times = [
        ("interval", "Interval"),
        ("timeout", "Timeout"),
        ("start-period", "StartPeriod"),
        ("start-interval", "StartInterval"),
    ];
    for (flag, key) in times {
        let Some(text) = flags.get(flag) else { continue };
        match humantime::parse_duration(text).map(|time| i64::try_from(time.as_nanos())) {
            Ok(Ok(nanoseconds)) => check[key] = nanoseconds.into(),
            _ => refuse!("--{flag}={text} is not a duration, such as 30s"),
        }
    }
    if let Some(text) = flags.get("retries") {
        let Ok(retries) = text.parse::<u32>() else { refuse!("--retries={text} is not a number") };
        check["Retries"] = retries.into();
    }
    Ok(check)
}
