//! The protocol of Google's AX orchestrator: package `ax.v1alpha1`.

mod convert;
#[cfg(test)]
mod tests;

tonic::include_proto!("ax.v1alpha1");
