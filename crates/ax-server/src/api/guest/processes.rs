//! `ateenv.v1alpha.ProcessService`.

use std::sync::Arc;
use std::time::Duration;

use ax_host::{Spooled, Stdio};
use ax_proto::guest::process_output::Output;
use ax_proto::guest::process_service_server::ProcessService;
use ax_proto::guest::{
    GetProcessRequest, Process, ProcessOutput, ProcessState, Signal, SignalProcessRequest, StartProcessRequest,
    StreamProcessOutputRequest, WriteProcessInputRequest, WriteProcessInputResponse,
};
use tokio::io::AsyncWriteExt;
use tonic::{Request, Status, Streaming};

use super::Guests;
use crate::error::{ApiError, Result};
use crate::replies::{Answer, Outbox, Replies, stream};
use ax_engine::ingress::Visit;

fn find(visit: &Visit, id: &str) -> Result<Arc<Spooled>> {
    Ok(visit.host().spooled(id)?)
}

fn describe(guest: &Spooled) -> Process {
    let exit = guest.progress().borrow().exit;
    Process {
        process_id: guest.handle.id().into(),
        command: guest.handle.argv().into(),
        pid: guest.handle.pid(),
        state: if exit.is_some() { ProcessState::Exited } else { ProcessState::Running }.into(),
        exit_code: exit.map_or(0, |(code, _)| code),
        started_at: Some(guest.handle.started().into()),
        finished_at: exit.map(|(_, time)| time.into()),
    }
}

async fn replay(guest: &Spooled, mut sent: [u64; 2], follow: bool, outbox: Outbox<ProcessOutput>) -> Result<()> {
    let mut changes = guest.progress();
    loop {
        let progress = *changes.borrow_and_update();
        for (stream, sent) in sent.iter_mut().enumerate() {
            while *sent < progress.spooled[stream] {
                let bytes = guest.read(stream, *sent, progress.spooled[stream]).await?;
                *sent += bytes.len() as u64;
                let output = if stream == 0 { Output::Stdout(bytes) } else { Output::Stderr(bytes) };
                outbox.send(ProcessOutput { output: Some(output) }).await?;
            }
        }
        if progress.exit.is_some() {
            return outbox.send(ProcessOutput { output: Some(Output::Exit(describe(guest))) }).await;
        }
        if !follow || changes.changed().await.is_err() {
            return Ok(());
        }
    }
}

#[tonic::async_trait]
impl ProcessService for Guests {
    async fn start_process(&self, request: Request<StartProcessRequest>) -> Answer<Process> {
        let (visit, request) = self.visit(request).await?;
        if request.command.is_empty() {
            return Err(Status::invalid_argument("command is empty"));
        }
        let timeout = request.timeout.map(Duration::try_from).transpose();
        let timeout = timeout.map_err(|_| Status::invalid_argument("timeout is negative"))?;
        let mut command = visit.command(request.command, Stdio::Pipes { stdin: request.stdin, merge_stderr: false });
        command.env.extend(request.env);
        command.cwd.push(request.cwd);
        let started = visit.host().spawn_spooled(command, timeout.filter(|timeout| !timeout.is_zero())).await;
        Ok(describe(&*started.map_err(ApiError::from)?).into())
    }

    async fn get_process(&self, request: Request<GetProcessRequest>) -> Answer<Process> {
        let (visit, request) = self.visit(request).await?;
        Ok(describe(&*find(&visit, &request.process_id)?).into())
    }

    type StreamProcessOutputStream = Replies<ProcessOutput>;

    async fn stream_process_output(
        &self,
        request: Request<StreamProcessOutputRequest>,
    ) -> Answer<Replies<ProcessOutput>> {
        let (visit, request) = self.visit(request).await?;
        let guest = find(&visit, &request.process_id)?;
        let [Ok(stdout), Ok(stderr)] = [request.stdout_offset, request.stderr_offset].map(u64::try_from) else {
            return Err(Status::invalid_argument("an offset is negative"));
        };
        Ok(stream(|outbox| async move {
            let _visit = visit;
            replay(&guest, [stdout, stderr], request.follow, outbox).await
        })
        .into())
    }

    async fn write_process_input(
        &self,
        request: Request<Streaming<WriteProcessInputRequest>>,
    ) -> Answer<WriteProcessInputResponse> {
        let (visit, mut requests) = self.visit(request).await?;
        let mut next = requests.message().await?;
        let guest = find(&visit, next.as_ref().map_or("", |first| &first.process_id))?;
        let closed = || Status::failed_precondition("the process was started without stdin, or its input is closed");
        let mut written = 0;
        while let Some(request) = next {
            let mut stdin = guest.stdin.lock().await;
            stdin.as_mut().ok_or_else(closed)?.write_all(&request.data).await.map_err(|_| closed())?;
            written += request.data.len();
            stdin.take_if(|_| request.close);
            drop(stdin);
            next = requests.message().await?;
        }
        Ok(WriteProcessInputResponse { bytes_written: written.try_into().unwrap_or(i64::MAX) }.into())
    }

    async fn signal_process(&self, request: Request<SignalProcessRequest>) -> Answer<Process> {
        let (visit, request) = self.visit(request).await?;
        let guest = find(&visit, &request.process_id)?;
        if request.signal() == Signal::Unspecified {
            return Err(Status::invalid_argument(format!("{} is not a signal", request.signal)));
        }
        guest.handle.signal(request.signal);
        Ok(describe(&guest).into())
    }
}
