//! Model providers, tools and remote agents.

pub mod a2a;
pub mod mcp;
pub mod model;
pub mod planner;
pub mod redirects;
pub mod remote;
pub mod secrets;
pub mod skills;
pub mod web;
