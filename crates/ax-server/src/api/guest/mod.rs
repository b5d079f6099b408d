//! `ateenv.v1alpha`: processes and files in the sandbox of a Task that has `debug`. It is served inside that sandbox,
//! and on the server's own port to callers who name the Task in a header.

mod files;
mod processes;

use std::sync::Arc;

use ax_proto::guest::file_system_service_server::FileSystemServiceServer;
use ax_proto::guest::process_service_server::ProcessServiceServer;
use ax_proto::v1::MAX_FRAME_BYTES;

use tonic::Request;

use super::inside::Inside;
use crate::error::Result;
use crate::wire;
use ax_engine::ingress::Visit;
use ax_engine::requests::Requests;

#[derive(Clone)]
pub(super) enum Guests {
    /// A request is about the sandbox that it came from, whatever it names.
    Inside,
    Outside(Arc<Requests>),
}

impl Guests {
    pub(super) fn processes(&self) -> ProcessServiceServer<Self> {
        ProcessServiceServer::new(self.clone()).max_decoding_message_size(MAX_FRAME_BYTES)
    }

    pub(super) fn files(&self) -> FileSystemServiceServer<Self> {
        FileSystemServiceServer::new(self.clone()).max_decoding_message_size(MAX_FRAME_BYTES)
    }

    async fn visit<T>(&self, request: Request<T>) -> Result<(Visit, T)> {
        let (headers, extensions, message) = request.into_parts();
        let run = match self {
            Self::Inside => Inside::of(&extensions)?.0,
            Self::Outside(requests) => {
                let name = wire::named_task(&headers.into_headers())?;
                requests.runs.open(&requests.get(wire::caller(&extensions), &name).await?)
            }
        };
        Ok((Visit::of_task(&run).await?, message))
    }
}
