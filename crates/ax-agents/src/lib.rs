//! Model providers, tools and remote agents.
