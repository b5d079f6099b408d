//! One Task or one conversation on the local server: the sandbox, the planner and recovery.

mod commands;
mod daemon;
mod isolation;
mod output;
mod planner;
mod recovery;
mod renames;
mod run;
mod spare;
mod stalled;
