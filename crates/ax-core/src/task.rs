//! The state of a Task.
