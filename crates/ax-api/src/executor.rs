//! The protocol of Google's AX executor: package `ax`.

tonic::include_proto!("ax");
