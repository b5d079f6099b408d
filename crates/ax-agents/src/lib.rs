//! Model providers, tools and remote agents.

pub mod model;
pub mod remote;
