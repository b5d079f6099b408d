//! Model providers, tools and remote agents.

pub mod model;
