//! `ax mcp`: sandboxes as the tools of an MCP server. The flags set what the sandboxes may reach, and no tool can widen
//! that.

mod command;
mod sandboxes;
mod tools;

use anyhow::{Context, Result};
use futures::StreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, RoleServer, ServerInitializeError};
use rmcp::{ErrorData, ServerHandler, ServiceExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use self::sandboxes::Sandboxes;
use self::tools::{Answer, Call};
use crate::client::Client;
use crate::exit::{self, Code};
use crate::profile::SandboxFlags;

#[derive(clap::Args)]
#[command(after_help = r#"In an assistant's .mcp.json:
  {"mcpServers": {"ax": {"command": "ax", "args": ["mcp", "--dir", "."]}}}"#)]
pub(super) struct Args {
    #[command(flatten)]
    sandbox: SandboxFlags,
}

/// Passes tool calls to the command's own task. rmcp needs a handler that threads can share, and a [`Client`] is not
/// one.
struct Handler {
    instructions: String,
    tools: Vec<rmcp::model::Tool>,
    jobs: mpsc::UnboundedSender<Job>,
}

struct Job {
    call: Call,
    cancelled: CancellationToken,
    answer: oneshot::Sender<Answer>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let (sandboxes, (jobs, queue)) = (Sandboxes::new(client, &self.sandbox)?, mpsc::unbounded_channel());
        let handler = Handler {
            instructions: tools::instructions(&self.sandbox, &sandboxes.prefix),
            tools: tools::list()?,
            jobs,
        };
        let service = match handler.serve((tokio::io::stdin(), tokio::io::stdout())).await {
            Err(ServerInitializeError::ConnectionClosed(_)) => return Ok(exit::DONE),
            service => service.context("standard input does not speak MCP; have an MCP client start this command")?,
        };
        let work = UnboundedReceiverStream::new(queue).for_each_concurrent(None, async |job: Job| {
            let answer = sandboxes.answer(job.call, &job.cancelled).await;
            drop(job.answer.send(answer.unwrap_or_else(|error| Answer::failure(exit::explain(&error)))));
        });
        // An assistant may stop its servers with a signal in place of closing their input.
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            () = work => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            ended = service.waiting() => drop(ended?),
        }
        sandboxes.end().await?;
        Ok(exit::DONE)
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("ax", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.clone()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if self.tools.iter().all(|tool| tool.name != request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None));
        }
        // Wrong arguments give a tool result and not a protocol error, so that the model can read the reason.
        let Answer { text, is_error } = match Call::parse(&request.name, request.arguments.unwrap_or_default()) {
            Err(why) => Answer::failure(format!("Wrong arguments: {why}")),
            Ok(call) => {
                let (answer, answered) = oneshot::channel();
                drop(self.jobs.send(Job { call, cancelled: context.ct, answer }));
                answered.await.map_err(|_| ErrorData::internal_error("ax mcp is stopping", None))?
            }
        };
        let content = vec![ContentBlock::text(text)];
        Ok(if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }.into())
    }
}
