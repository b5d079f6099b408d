//! The protocol of Google's AX executor: package `ax`.

mod convert;
mod json;
mod media;
#[cfg(test)]
mod tests;

pub use convert::InvalidMessage;

tonic::include_proto!("ax");
