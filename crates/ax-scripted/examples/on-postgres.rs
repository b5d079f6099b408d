//! Runs a test command beside a PostgreSQL and an S3 server. It is an example so that `cargo test` builds it.

use std::process::{Command, ExitCode};

use ax_scripted::{PostgresServer, S3Server, stores};

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let mut command = Command::new(arguments.next().expect("a command to run"));
    let (postgres, s3) = (PostgresServer::shared(), S3Server::shared());
    let status = command.args(arguments).envs(stores::variables(&postgres, &s3)).status();
    if status.expect("the command did not start").success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
