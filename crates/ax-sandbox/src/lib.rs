//! The sandbox launcher.
