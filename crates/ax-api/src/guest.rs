//! The services for processes and files in a Task's sandbox: package `ateenv.v1alpha`.

tonic::include_proto!("ateenv.v1alpha");
