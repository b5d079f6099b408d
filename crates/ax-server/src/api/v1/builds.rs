//! `ax.v1.Builds`: builds images, and saves them as archives.

use std::sync::Arc;

use ax_build::Dockerfile;
use ax_core::id::Atespace;
use ax_engine::build::{self, Builder, Stopped, Update};
use ax_engine::caller::Caller;
use ax_engine::images::Catalog;
use ax_proto::v1::build_update::{self, Built, Failure, Step};
use ax_proto::v1::builds_server::Builds;
use ax_proto::v1::{BuildRequest, BuildUpdate, Piece, Ref};
use tokio::sync::mpsc;
use tonic::Request;

use super::optional;
use crate::api::split;
use crate::error::Result;
use crate::replies::{Answer, Outbox, Replies, answer, stream};

const BACKLOG: usize = 16;

pub(in crate::api) struct BuildsApi {
    pub(in crate::api) builder: Arc<Builder>,
    pub(in crate::api) images: Arc<Catalog>,
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

async fn build(
    builder: Arc<Builder>,
    caller: Caller,
    request: BuildRequest,
    outbox: Outbox<BuildUpdate>,
) -> Result<()> {
    let BuildRequest { name, dockerfile, dockerfile_name, target, no_cache, .. } = request;
    let send = |update| outbox.send(BuildUpdate { update: Some(update) });
    let dockerfile = match Dockerfile::parse(&dockerfile) {
        Ok(dockerfile) => dockerfile,
        Err(mistake) => return send(failure(&dockerfile_name, mistake.into())?).await,
    };
    let request = build::Request {
        atespace: request.atespace.parse()?,
        tags: Default::default(),
        context: optional(&request.context)?,
        arguments: request.arguments.into_iter().collect(),
        spec: ax_config::manifest::task_spec(&request.spec_json)?,
        folder: request.folder.into(),
        name,
        dockerfile,
        target,
        uncached_from: no_cache.then_some(0),
    };
    let (updates, mut unsent) = mpsc::channel(BACKLOG);
    let relaying = async {
        while let Some(update) = unsent.recv().await {
            send(match update {
                Update::Output(bytes) => build_update::Update::Output(bytes),
                Update::Note(line) => build_update::Update::Note(line),
                Update::Step(build::Step { stage, number, count: all, line, instruction, is_cached, task }) => {
                    let (number, count, cached) = (count(number), count(all), is_cached);
                    build_update::Update::Step(Step { stage, number, count, line, instruction, cached, task })
                }
            })
            .await?;
        }
        Ok(())
    };
    let building = async { Result::<_>::Ok(builder.build(caller, &request, updates).await) };
    send(match tokio::try_join!(building, relaying)?.0 {
        Ok(build::Stored { name, digest }) => build_update::Update::Built(Built { name, digest }),
        Err(stopped) => failure(&dockerfile_name, stopped)?,
    })
    .await
}

fn failure(file: &str, stopped: Stopped) -> Result<build_update::Update> {
    let file = if file.is_empty() { "Dockerfile" } else { file };
    match stopped {
        Stopped::Error(error) => Err(error.into()),
        Stopped::Failed { line, message, task } => {
            let message = if line == 0 { format!("{file}: {message}") } else { format!("{file}:{line}: {message}") };
            Ok(build_update::Update::Failed(Failure { message, line, task }))
        }
    }
}

async fn save(images: Arc<Catalog>, caller: Caller, image: Ref, outbox: Outbox<Piece>) -> Result<()> {
    let (atespace, (pieces, mut unsent)) = (image.atespace.parse::<Atespace>()?, mpsc::channel(2));
    let relaying = async {
        while let Some(data) = unsent.recv().await {
            outbox.send(Piece { data }).await?;
        }
        Result::<()>::Ok(())
    };
    tokio::try_join!(async { Ok(images.save(caller, &atespace, &image.name, pieces).await?) }, relaying).map(drop)
}

#[tonic::async_trait]
impl Builds for BuildsApi {
    type BuildStream = Replies<BuildUpdate>;
    type SaveStream = Replies<Piece>;

    async fn build(&self, request: Request<BuildRequest>) -> Answer<Self::BuildStream> {
        let (caller, request) = split(request);
        answer(async { Ok(stream(|outbox| build(self.builder.clone(), caller, request, outbox))) }).await
    }

    async fn save(&self, request: Request<Ref>) -> Answer<Self::SaveStream> {
        let (caller, image) = split(request);
        answer(async { Ok(stream(|outbox| save(self.images.clone(), caller, image, outbox))) }).await
    }
}
