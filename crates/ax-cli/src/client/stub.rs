//! One connection to a server, with a client for each service of `ax.v1`.

use std::ops::{Deref, DerefMut};

use ax_proto::v1::MAX_FRAME_BYTES;
use ax_proto::v1::ax_client::AxClient;
use ax_proto::v1::builds_client::BuildsClient;
use ax_proto::v1::sandboxes_client::SandboxesClient;
use tonic::transport::Channel;

use super::remote::Bearer;

pub(crate) type Transport = tonic::service::interceptor::InterceptedService<Channel, Bearer>;

/// It dereferences to `ax`, which has most of the calls.
#[derive(Clone)]
pub(crate) struct Stub {
    pub(crate) ax: AxClient<Transport>,
    pub(crate) builds: BuildsClient<Transport>,
    pub(crate) sandboxes: SandboxesClient<Transport>,
    pub(crate) transport: Transport,
}

impl Stub {
    pub(super) fn new(channel: Channel, bearer: Bearer) -> Self {
        let transport = Transport::new(channel, bearer);
        Self {
            ax: AxClient::new(transport.clone()).max_decoding_message_size(MAX_FRAME_BYTES),
            builds: BuildsClient::new(transport.clone()).max_decoding_message_size(MAX_FRAME_BYTES),
            sandboxes: SandboxesClient::new(transport.clone()).max_decoding_message_size(MAX_FRAME_BYTES),
            transport,
        }
    }
}

impl Deref for Stub {
    type Target = AxClient<Transport>;

    fn deref(&self) -> &Self::Target {
        &self.ax
    }
}

impl DerefMut for Stub {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.ax
    }
}
