//! A remote agent that runs a command many times in the conversation's sandbox, to see whether it is flaky.

mod steps;

#[allow(unreachable_pub, dead_code, clippy::all)]
mod ax {
    tonic::include_proto!("ax");

    pub mod v1 {
        tonic::include_proto!("ax.v1");
    }
}

use anyhow::Context;
use ax::agent_message::Type;
use ax::agent_service_server::{AgentService, AgentServiceServer};
use ax::{AgentMessage, AgentStart, HealthCheckRequest, HealthCheckResponse, content};
use steps::Steps;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

const USAGE: &str = "Give a number of runs and a command, such as: 20 pytest -q tests/test_queue.py";

async fn hunt(steps: &mut Steps, request: &str) -> Result<String, Status> {
    let parsed = request.trim().split_once(' ').and_then(|(runs, command)| Some((runs.parse::<u32>().ok()?, command)));
    let Some((runs @ 1.., command)) = parsed else { return Ok(USAGE.into()) };
    let (mut failures, mut first) = (0, String::new());
    for run in 1..=runs {
        // After a crash, a run that had finished is answered from the log.
        let outcome = steps.sandbox(&format!("run {run}"), command).await?;
        if outcome.exit_code != 0 {
            failures += 1;
            if failures == 1 {
                first = format!(" Run {run} exited with {}:\n{}{}", outcome.exit_code, outcome.stdout, outcome.stderr);
            }
        }
    }
    Ok(format!("{failures} of {runs} runs failed.{first}"))
}

/// The user's latest text. The planner puts a summary of the conversation before it.
fn request_in(start: &AgentStart) -> &str {
    let text = start.messages.iter().rev().filter(|message| message.role == "user").find_map(|message| {
        match message.content.as_ref()?.r#type.as_ref()? {
            content::Type::Text(text) => Some(text.text.as_str()),
            _ => None,
        }
    });
    text.and_then(|text| text.rsplit("\nPrompt:\n").next()).unwrap_or_default()
}

struct FlakeHunter;

#[tonic::async_trait]
impl AgentService for FlakeHunter {
    type ConnectStream = tokio_stream::Once<Result<AgentMessage, Status>>;

    async fn connect(&self, call: Request<Streaming<AgentMessage>>) -> Result<Response<Self::ConnectStream>, Status> {
        let (metadata, _, mut frames) = call.into_parts();
        let mut frame = frames.message().await?.unwrap_or_default();
        let Some(Type::Start(start)) = frame.r#type.replace(Type::End(Default::default())) else {
            return Err(Status::invalid_argument("the first frame is `start`"));
        };
        let mut steps = Steps::open(&metadata).await?;
        let report = hunt(&mut steps, request_in(&start)).await?;
        steps.say(report).await?;
        Ok(Response::new(tokio_stream::once(Ok(frame))))
    }

    async fn health_check(&self, _: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(HealthCheckResponse { healthy: true, message: String::new() }))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:50052".into());
    let parsed = address.parse().with_context(|| format!("usage: flake-hunter [IP:PORT], not {address:?}"))?;
    let incoming = TcpIncoming::bind(parsed).with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("Serving on {}", incoming.local_addr()?);
    // Each call brings the whole conversation.
    let service = AgentServiceServer::new(FlakeHunter).max_decoding_message_size(usize::MAX);
    Ok(Server::builder().serve_with_incoming(service, incoming).await?)
}
