//! Puts a Sandbox's events into words.

use std::collections::HashMap;

use ax_core::event::{CommandEnd, CommandResult, FileAction, FileEdit, SandboxEvent};

use crate::text;

const LONGEST_REMINDER: usize = 60;

/// Returns a command as it would be typed. A script is not escaped.
pub(crate) fn command_line(argv: &[String], script: &str) -> String {
    if argv.is_empty() { script.into() } else { text::command(argv) }
}

pub(crate) fn outcome(result: &CommandResult) -> String {
    let end = match result.end {
        CommandEnd::Exited => format!("exit {}", result.exit_code),
        CommandEnd::TimedOut => "timed out".into(),
        CommandEnd::NotStarted => format!("not started: {}", result.message),
        CommandEnd::Interrupted => format!("interrupted: {}", result.message),
    };
    if result.unsaved.is_empty() { end } else { format!("{end}; its files were not saved: {}", result.unsaved) }
}

pub(crate) fn edit(edit: &FileEdit) -> String {
    let path = text::word(&edit.path);
    match edit.action {
        FileAction::Write => format!("wrote {path}"),
        FileAction::Copy => format!("copied files to {path}"),
        FileAction::Move => format!("moved {path} to {}", text::word(&edit.to)),
        FileAction::Remove => format!("removed {path}"),
        FileAction::MakeFolder => format!("made the folder {path}"),
    }
}

/// Makes the lines that `ax logs` prints between the output of commands.
#[derive(Default)]
pub(crate) struct Commentary {
    /// The start of each command that has not finished, by id.
    running: HashMap<String, String>,
    /// The id of the command that started last.
    latest: String,
}

impl Commentary {
    /// Returns what to say of `event`, escaped for printing.
    pub(crate) fn line(&mut self, event: &SandboxEvent) -> Option<String> {
        let said = match event {
            SandboxEvent::CommandStarted(command) => {
                let line = command_line(&command.argv, &command.script);
                self.running.insert(command.id.clone(), text::excerpt(&line, LONGEST_REMINDER));
                self.latest.clone_from(&command.id);
                return Some(format!("$ {}", text::prose(line.trim_end())));
            }
            SandboxEvent::CommandFinished(result) => match self.running.remove(&result.id) {
                _ if result.end == CommandEnd::Exited && result.exit_code == 0 && result.unsaved.is_empty() => {
                    return None;
                }
                // Commands can overlap, and the reader would take this for the end of the latest.
                Some(command) if result.id != self.latest => format!("{command}: {}", outcome(result)),
                _ => outcome(result),
            },
            SandboxEvent::FilesEdited(made) => edit(made),
            SandboxEvent::Rewound(rewind) => format!("rewound to {}", rewind.to),
            SandboxEvent::ProcessesLost => "the processes were lost here".into(),
            _ => return None,
        };
        Some(format!("[{}]", text::line(&said)))
    }
}
