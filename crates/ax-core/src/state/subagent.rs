//! The first events of a sub-agent's conversation.

use super::State;
use crate::event::ConversationEvent::TurnStarted;
use crate::event::{Agent, Creation, Event, Parent, Preparation, TurnStart};
use crate::id::RunId;
use crate::message::Message;
use crate::resource::Kind;
use crate::spec::{Binding, Budget, HOME, ROOT, TMP, WORKSPACE};

pub struct SubAgent {
    pub agent: Agent,
    pub inputs: Vec<Message>,
    /// Whether the planner called it as a tool.
    pub delegated: bool,
}

impl State {
    /// How deep a child of this run would be nested.
    pub fn child_depth(&self) -> u32 {
        self.summary.parent.as_ref().map_or(0, |parent| parent.depth) + 1
    }

    /// The log of a new sub-agent of this conversation, whose id is `run` and whose name is `name`.
    pub fn subagent_events(
        &self,
        run: RunId,
        name: &str,
        SubAgent { agent, inputs, delegated }: SubAgent,
    ) -> Vec<Event> {
        let summary = &self.summary;
        let mut child = Creation::new(Kind::Conversation, summary.tags.clone(), summary.spec.clone());
        child.files = self.files.clone().into_iter().filter(|(path, _)| path == WORKSPACE).collect();
        let copied_home = self.first_files.get(HOME).filter(|_| !child.spec.profile.copies.is_empty());
        child.files.extend(copied_home.map(|home| (HOME.into(), *home)));
        if self.snapshot.is_some() {
            // It gets the Snapshot's workspaces as they are now, and its other volumes as they were at the start.
            for (path, &first) in &self.given_files {
                let now = self.files.get(path).filter(|_| ![HOME, TMP, ROOT].contains(&path.as_str()));
                child.files.insert(path.clone(), now.copied().unwrap_or(first));
            }
            child.snapshot.clone_from(&self.snapshot);
        }
        if self.system.as_ref().is_some_and(|system| system.has_own_workspace) && !self.files.contains_key(WORKSPACE) {
            // The workspace is the image's own, so its changes are among those to the root.
            child.files.extend(self.files.get(ROOT).map(|root| (ROOT.into(), *root)));
        }
        child.uses_image_user = self.uses_image_user;
        child.folder = self.folders.given().into();
        child.private_network = summary.private_network;
        // It draws on this conversation's budget, and has no limit of its own but for the time of its turn.
        child.spec.profile.budget = Budget { timeout: child.spec.profile.budget.timeout.take(), ..Budget::default() };
        child.draws_on = Some(run);
        let parent = Parent::conversation(run, name.into(), self.child_depth(), delegated);
        child.parent = Some(Parent { trace: Some(self.trace_context(run)), ..parent });
        let bound = self.share_workspaces(&mut child);
        let approve_all = self.open_turn().is_some_and(|turn| turn.approve_all);
        let turn = TurnStart { agent, inputs, approve_all, idempotency_key: String::new() };
        [vec![Event::Created(Box::new(child))], bound, vec![Event::Conversation(TurnStarted(Box::new(turn)))]].concat()
    }

    /// Gives `child` this conversation's Workspaces as they are now, and returns the events that follow its creation.
    fn share_workspaces(&self, child: &mut Creation) -> Vec<Event> {
        let summary = &self.summary;
        if summary.spec.workspaces.is_empty() {
            return Vec::new();
        }
        let paths: Vec<_> = summary.spec.workspaces.iter().map(Binding::effective_path).collect();
        let set_up = self.first_files.iter().filter(|(path, _)| [HOME, ROOT].contains(&path.as_str()));
        let bound = self.files.iter().filter(|(path, _)| paths.contains(path));
        child.files.extend(set_up.chain(bound).map(|(path, files)| (path.clone(), *files)));
        child.by_owner = summary.by_owner;
        let preparation = Preparation {
            files: child.files.clone(),
            defaults: summary.defaults.clone(),
            mcp_egress: summary.mcp_egress.clone(),
            names_host: summary.granted,
            workspaces: self.workspaces.clone(),
            ..Preparation::default()
        };
        preparation.events(self.prepared.as_deref().unwrap_or_default())
    }
}
