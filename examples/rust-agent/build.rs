//! Generates the agent's service and the client of ax from their protos, without `protoc`.

const PROTOS: &str = "../../proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTOS}");
    let files = protox::compile(["ax/ax.proto", "ax/v1/ax.proto"], [PROTOS])?;
    // The `connect` constructor that tonic would add to each client clashes with the RPCs named Connect.
    Ok(tonic_prost_build::configure().build_transport(false).compile_fds(files)?)
}
