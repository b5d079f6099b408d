//! Reads a run's log as the messages of an agent, and writes those in the Agent Trajectory Interchange Format (ATIF).
//!
//! A conversation logs its messages. A Task logs the bytes of its model calls, each of which repeats the history so
//! far. `request` and `reply` read those in any provider's format, and [`Calls`] finds what is new in each.

mod atif;
mod calls;
mod conversation;
mod item;
mod reply;
mod request;
mod task;
mod wire;

pub use atif::Trajectory;
pub use calls::{Calls, Exchange};
pub use conversation::of_conversation;
pub use item::{Item, Part, Role};
pub use task::of_task;
