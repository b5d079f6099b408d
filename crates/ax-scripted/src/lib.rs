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
mod git;
mod google;
mod hold;
mod nameserver;
mod openai;
pub mod registry;
mod responses;
mod seen;
mod server;
mod site;
mod whole;
mod wire;

pub use answer::Answer;
pub use ax_core::model::Provider;
pub use hold::Hold;
pub use nameserver::Nameserver;
pub use seen::{Seen, SeenResult};
pub use server::{KEY, ModelServer};
pub use site::{Site, Visit};
pub use wire::USAGE;
