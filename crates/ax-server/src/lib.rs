//! Drives runs and serves the APIs.
