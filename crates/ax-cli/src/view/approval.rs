//! Formats everything that the user is asked to approve.

use anyhow::Result;
use ax_core::egress::{HeldRequest, is_for_request};
use ax_core::event::ConversationEvent::ChildStarted;
use ax_core::event::Event;
use ax_core::summary::PendingApproval;
use ax_core::visible;
use ax_proto::v1::Ref;
use ax_proto::v1::follow_request::Until;

use crate::client::{Client, Follower};

/// How many bytes of a request's body a question shows. `ax describe` shows all of it.
pub(crate) const MAX_BODY_BYTES: usize = 16 << 10;
pub(crate) const CLIENT_GONE: &str = "Its client has gone. An answer applies only if the same request comes again.";

/// Returns the question that `run` asks. For a held request, that is the request with up to `longest` bytes of its
/// body. The text is not yet escaped for printing.
pub(crate) async fn in_full(client: &Client, run: &Ref, asked: &PendingApproval, longest: usize) -> Result<String> {
    let Some((asker, pending)) = asker(client, run.clone(), asked.clone()).await? else {
        return Ok(asked.action.clone());
    };
    let mut question = asked.action.clone();
    if let Some(seq) = pending.request_seq {
        let mut follower = Follower::new(client, asker.clone(), seq.0.saturating_sub(1), Until::Now);
        if let Some(Event::RequestHeld(held)) = follower.next_event().await?.map(|(entry, _)| entry.event) {
            question = request(client, &asker, &held, longest);
        }
    }
    Ok(if pending.client_gone { format!("{CLIENT_GONE}\n{question}") } else { question })
}

/// Returns the run that asks, which is a sub-agent if `run` passed the question on. Returns `None` if that sub-agent no
/// longer waits for the answer.
async fn asker(client: &Client, mut run: Ref, mut asked: PendingApproval) -> Result<Option<(Ref, PendingApproval)>> {
    while asked.id.contains('/') && is_for_request(&asked.id) {
        let (mut follower, mut found) = (Follower::new(client, run.clone(), 0, Until::Now), None);
        while let Some((entry, _)) = follower.next_event().await? {
            if let Event::Conversation(ChildStarted { call, conversation, run: uid, .. }) = entry.event
                && let Some(own) = asked.id.strip_prefix(&format!("{call}/"))
            {
                found = Some((Ref { name: conversation, uid: uid.to_string(), ..run.clone() }, own.to_owned()));
            }
        }
        let Some((child, id)) = found else { return Ok(None) };
        let pending = client.get(&child).await?.run()?.status.pending_approval;
        let Some(pending) = pending.filter(|pending| pending.id == id) else { return Ok(None) };
        (run, asked) = (child, pending);
    }
    Ok(Some((run, asked)))
}

/// Formats a held request. ax's own remarks come first, so that the request cannot imitate them.
pub(crate) fn request(client: &Client, asker: &Ref, held: &HeldRequest, longest: usize) -> String {
    let (body, more) = visible::start(held.body.bytes(), longest);
    let mut lines = Vec::from_iter((!held.warning.is_empty()).then(|| held.warning.clone()));
    if more > 0 {
        let hint = client.hint(&["describe", &format!("{}/{}", asker.kind.to_lowercase(), asker.name)]);
        lines.push(format!("The last {more} bytes of the body are left out here; `{hint}` shows all of it."));
    }
    if !held.credentials.is_empty() {
        lines.push(format!("The gateway adds credentials: {}", held.credentials.join(", ")));
    }
    lines.push(format!("{} {}", held.method, held.url));
    lines.extend(held.headers.iter().map(|(name, value)| format!("{name}: {value}")));
    if !body.is_empty() {
        lines.extend([String::new(), visible::decoded(body)]);
    }
    lines.join("\n")
}
