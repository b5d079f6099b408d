//! A model server for tests. It speaks the Gemini, Anthropic and OpenAI APIs on loopback, refuses the
//! requests that they refuse, and answers the rest from a script.
//!
//! ```text
//! let server = ModelServer::script(vec![
//!     Answer::error(429, "slow down").header("retry-after", "1"),
//!     Answer::thought("I need a listing.").then(Answer::bash("ls")),
//!     Answer::text("There are two files."),
//! ]);
//! command.envs(server.env(Provider::Anthropic));
//! ```

mod answer;
mod anthropic;
pub mod fuzz;

mod google;
mod hold;
mod nameserver;
mod openai;
mod pgbouncer;
mod postgres;
pub mod registry;
mod relay;
mod responses;
mod s3;
mod seen;
mod server;
mod site;
pub mod stores;
mod whole;
mod wire;

pub use answer::Answer;
pub use ax_core::model::Provider;
pub use hold::Hold;
pub use nameserver::Nameserver;
pub use pgbouncer::PgBouncer;
pub use postgres::PostgresServer;
pub use relay::{Relay, free_port};
pub use s3::S3Server;
pub use seen::{Seen, SeenResult};
pub use server::{KEY, ModelServer};
pub use site::{Site, Visit};
pub use wire::{USAGE, png};
