//! Model providers, tools and remote agents.

pub mod model;
pub mod planner;
pub mod remote;
