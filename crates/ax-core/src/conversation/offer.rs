//! The MCP tools and the skills that a planner's model is offered. They are logged whenever they change, so what a call
//! means, and whether it needs an approval, is known without any server.

use std::collections::HashSet;

use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Tool;
use crate::event::ConversationEvent::{SkillsFound, ToolsListed};
use crate::event::{Event, ServerTool, Skill, SkillList, ToolList};
use crate::message::ToolCall;

pub const ACTIVATE_SKILL: &str = "activate_skill";
pub const RUN_SKILL_SCRIPT: &str = "run_skill_script";
/// Where a sandbox has the skills that are not among its own files.
pub const SKILLS: &str = "/skills";
/// The only parameter of a tool that is offered without its schema. It holds all the arguments as JSON text.
pub const PACKED: &str = "arguments_json";
/// The longest tool name that every provider accepts.
const LONGEST_NAME: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Offer {
    pub tools: ToolList,
    pub skills: SkillList,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ServerCall {
    pub tool: ServerTool,
    pub arguments: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Script {
    pub skill: Skill,
    /// Below the skill's `scripts` folder.
    pub file: String,
    pub args: Vec<String>,
}

impl Offer {
    pub(super) fn apply(&mut self, event: &Event) {
        match event {
            Event::Conversation(ToolsListed(list)) => self.tools.clone_from(list),
            Event::Conversation(SkillsFound(list)) => self.skills.clone_from(list),
            _ => {}
        }
    }

    /// `None` if nothing on offer has the call's name.
    pub(super) fn parse(&self, ToolCall { name, arguments, .. }: &ToolCall) -> Option<serde_json::Result<Tool>> {
        match name.as_str() {
            ACTIVATE_SKILL | RUN_SKILL_SCRIPT if self.skills.skills.is_empty() => None,
            ACTIVATE_SKILL => Some(self.skill(&arguments["name"]).map(Tool::Skill)),
            RUN_SKILL_SCRIPT => Some(self.script(arguments).map(Tool::Script)),
            _ => Some(self.tools.tools.iter().find(|tool| tool.name == *name)?.call(arguments).map(Tool::Server)),
        }
    }

    fn skill(&self, name: &Value) -> serde_json::Result<Skill> {
        let skills = &self.skills.skills;
        skills.iter().find(|skill| *name == *skill.name).cloned().ok_or_else(|| {
            let known: Vec<&str> = skills.iter().map(|skill| skill.name.as_str()).collect();
            serde_json::Error::custom(format!("there is no skill {name}, only {}", known.join(", ")))
        })
    }

    fn script(&self, arguments: &Value) -> serde_json::Result<Script> {
        #[derive(Deserialize)]
        struct Arguments {
            script: String,
            args: Option<Vec<String>>,
        }

        let (Arguments { script, args }, skill) =
            (Arguments::deserialize(arguments)?, self.skill(&arguments["skill"])?);
        let file = script.trim_start_matches("./");
        let file = file.strip_prefix("scripts/").unwrap_or(file);
        if file.split('/').any(|part| matches!(part, "" | "..")) {
            return Err(serde_json::Error::custom("script must be a file in the skill's scripts folder"));
        }
        Ok(Script { skill, file: file.into(), args: args.unwrap_or_default() })
    }
}

impl ServerTool {
    fn call(&self, arguments: &Value) -> serde_json::Result<ServerCall> {
        let arguments = match arguments[PACKED].as_str().filter(|_| self.packed) {
            Some(text) => serde_json::from_str(text)?,
            None => Map::deserialize(arguments)?,
        };
        Ok(ServerCall { tool: self.clone(), arguments })
    }

    fn is(&self, other: &Self) -> bool {
        (&self.server, &self.tool) == (&other.server, &other.tool)
    }

    fn natural_name(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let prefix = (!self.server.starts_with(|c: char| c.is_ascii_alphabetic())).then_some('_');
        prefix.into_iter().chain(format!("{}__{}", self.server, self.tool).chars().map(plain)).collect()
    }
}

impl ToolList {
    /// Assigns names to `tools`, the list that replaces this one, avoiding the names in `taken`. A name that would
    /// clash gets a hash as its suffix. A tool keeps its name while it is listed, so that no other tool inherits its
    /// approvals.
    pub fn name(&self, tools: &mut [ServerTool], taken: impl IntoIterator<Item = String>) {
        let mut taken: HashSet<String> = taken.into_iter().collect();
        for tool in tools.iter_mut() {
            if let Some(known) = self.tools.iter().find(|known| known.is(tool) && !taken.contains(&known.name)) {
                (tool.name, tool.packed) = (known.name.clone(), known.packed);
                taken.insert(tool.name.clone());
            }
        }
        taken.extend(self.tools.iter().map(|known| known.name.clone()));
        for tool in tools.iter_mut().filter(|tool| tool.name.is_empty()) {
            tool.name = tool.natural_name();
            if tool.name.len() > LONGEST_NAME || !taken.insert(tool.name.clone()) {
                let hash = blake3::hash(format!("{}\0{}", tool.server, tool.tool).as_bytes()).to_hex();
                tool.name.truncate(LONGEST_NAME - 9);
                tool.name = format!("{}_{}", tool.name, &hash[..8]);
            }
        }
    }

    /// The list to retry with after a provider's `complaint` about a schema, with the offending tools offered without
    /// theirs. If the complaint names no tool, that applies to all. None if the list would not change.
    pub fn without_schemas(&self, complaint: &str) -> Option<Self> {
        let words: HashSet<&str> = complaint.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).collect();
        let names_one = self.tools.iter().any(|tool| words.contains(tool.name.as_str()));
        let mut list = self.clone();
        list.tools.iter_mut().for_each(|tool| tool.packed |= !names_one || words.contains(tool.name.as_str()));
        (list != *self).then_some(list)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn named(after: &ToolList, pairs: impl IntoIterator<Item = (String, String)>) -> ToolList {
        let tool = |(server, tool)| ServerTool { server, tool, ..ServerTool::default() };
        let mut tools: Vec<_> = pairs.into_iter().map(tool).collect();
        after.name(&mut tools, ["a__a".into()]);
        ToolList { tools, problems: Vec::new() }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn names_are_valid_and_unique_and_never_pass_from_one_tool_to_another(
            lists in prop::array::uniform2(prop::collection::btree_set(("[a1_.]{1,2}", "[a_.é]{1,2}|a{70}[ab]"), 0..40)),
        ) {
            let [first, second] = lists;
            let first = named(&ToolList::default(), first);
            let second = named(&first, second);
            let names: HashSet<_> = second.tools.iter().map(|tool| tool.name.as_str()).collect();
            prop_assert!(names.len() == second.tools.len() && !names.contains("a__a"));
            for tool in &second.tools {
                prop_assert!(tool.name.len() <= 64 && !tool.name.starts_with('1') && !tool.name.contains(['.', 'é']));
                prop_assert!(first.tools.iter().all(|old| old.is(tool) == (old.name == tool.name)));
            }
        }
    }
}
