//! Builds a tree with positions from the parser's events: aliases and merge keys resolved, within limits.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, Span, StrInput, Tag};

use super::{Position, Problem};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 64;
/// How much the aliases of a file may add to it, beyond doubling it.
const MAX_ALIAS_BYTES: usize = 16 << 20;
/// The size that a node counts for beyond its text, so that aliases of empty nodes are bounded too.
const NODE_BYTES: usize = 16;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) at: Position,
    pub(super) value: Value,
    /// Whether quotes, a block or a tag rule out that a scalar is a number or a boolean.
    pub(super) is_text: bool,
    /// The size and the nesting that the node would have with its aliases written out.
    bytes: usize,
    depth: usize,
}

/// A scalar stays text until a reader asks for a type, so `1.10` and `no` can be strings.
#[derive(Clone)]
pub(super) enum Value {
    Null,
    Scalar(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) key: Rc<str>,
    pub(super) at: Position,
    pub(super) value: Node,
}

pub(super) fn parse(text: &str) -> (Vec<Node>, Vec<Problem>) {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        alias_budget: MAX_ALIAS_BYTES + text.len(),
        document_start: None,
        in_items: false,
        problems: Vec::new(),
    };
    let mut documents = Vec::new();
    if let Err(fatal) = builder.documents(&mut documents) {
        builder.problems.extend(fatal.at.and_then(|at| no_break_space(text, at)));
        builder.problems.push(fatal);
    }
    (documents, builder.problems)
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    alias_budget: usize,
    document_start: Option<Marker>,
    /// Whether the parser is in the `items` of a list of documents, where the size limit applies to each item.
    in_items: bool,
    problems: Vec<Problem>,
}

impl<'a> Builder<'a> {
    fn documents(&mut self, documents: &mut Vec<Node>) -> Result<(), Problem> {
        loop {
            match self.event()? {
                (Event::StreamEnd { .. }, _) => return Ok(()),
                (Event::DocumentStart { .. }, span) => {
                    self.document_start = Some(span.start);
                    documents.extend(self.children(0)?);
                    self.document_start = None;
                    self.anchors.clear();
                }
                _ => {}
            }
        }
    }

    fn event(&mut self) -> Result<(Event<'a>, Span), Problem> {
        let (event, span) = self
            .parser
            .next_event()
            .ok_or_else(|| Problem { at: None, message: "invalid YAML: it ends too early".into() })?
            .map_err(|error| match error.kind() {
                // The parser reads ahead, and may meet its own limit before a node meets ours.
                ErrorKind::RecursionLimitExceeded => too_deep(position(error.marker())),
                _ => problem(position(error.marker()), format!("invalid YAML: {}", printable(&error.info()))),
            })?;
        let offset = |marker: &Marker| marker.byte_offset().unwrap_or(marker.index());
        match &self.document_start {
            Some(start) if offset(&span.end).saturating_sub(offset(start)) > MAX_DOCUMENT_BYTES => {
                Err(problem(position(start), "this document is over the limit of 1 MiB"))
            }
            _ => Ok((event, span)),
        }
    }

    /// Reads the nodes up to the end of the enclosing list, mapping or document, which is `depth` levels deep.
    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut nodes: Vec<Node> = Vec::new();
        loop {
            let (event, span) = self.event()?;
            if depth == 1 {
                self.in_items = matches!(event, Event::SequenceStart { .. })
                    && nodes.last().is_some_and(|key| matches!(&key.value, Value::Scalar(key) if &**key == "items"));
            } else if depth == 2 && self.in_items {
                self.document_start = Some(span.start);
            }
            match event {
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::DocumentEnd { .. } => return Ok(nodes),
                event if event.is_node() => nodes.push(self.node(&event, position(&span.start), depth)?),
                _ => {}
            }
        }
    }

    fn node(&mut self, event: &Event<'a>, at: Position, depth: usize) -> Result<Node, Problem> {
        if let Some(tag) = event.tag().filter(|tag| !is_plain_data(tag)) {
            let message = format!("the tag {:?} is not supported; write the value itself", tag.original());
            self.problems.push(problem(at, message));
        }
        let node = match event {
            Event::Scalar { value, style, tag, .. } => {
                let is_text = !matches!(style, ScalarStyle::Plain { .. })
                    || tag.as_ref().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let is_null = !is_text && matches!(&**value, "" | "~" | "null" | "Null" | "NULL");
                let bytes = NODE_BYTES + value.len();
                let value = if is_null { Value::Null } else { Value::Scalar((**value).into()) };
                Node { at, value, is_text, bytes, depth: 0 }
            }
            Event::Alias { anchor_id, .. } => self.alias(*anchor_id, at)?,
            _ if depth == MAX_DEPTH => return Err(too_deep(at)),
            _ => {
                let children = self.children(depth + 1)?;
                let bytes = NODE_BYTES + children.iter().map(|child| child.bytes).sum::<usize>();
                let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
                let value = match event {
                    Event::MappingStart { .. } => Value::Map(self.entries(&children).into()),
                    _ => Value::List(children.into()),
                };
                Node { at, value, is_text: false, bytes, depth }
            }
        };
        if depth + node.depth > MAX_DEPTH {
            return Err(too_deep(at));
        }
        if let Some(anchor) = event.anchor_id() {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, at: Position) -> Result<Node, Problem> {
        let node = self.anchors.get(&anchor).ok_or_else(|| problem(at, "this alias is inside its own anchor"))?;
        self.alias_budget = (self.alias_budget.checked_sub(node.bytes))
            .ok_or_else(|| problem(at, "alias expansion is over the limit of 16 MiB"))?;
        Ok(Node { at, ..node.clone() })
    }

    /// Pairs keys with values. A mapping's own keys win over those it merges, and an earlier merge over a later.
    fn entries(&mut self, children: &[Node]) -> Vec<Entry> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for [key, value] in children.as_chunks().0 {
            match &key.value {
                Value::Scalar(name) if &**name == "<<" && !key.is_text => match &value.value {
                    Value::List(sources) => merged.extend(sources.iter()),
                    _ => merged.push(value),
                },
                Value::Scalar(name) if seen.insert(name.clone()) => {
                    entries.push(Entry { key: name.clone(), at: key.at, value: value.clone() });
                }
                Value::Scalar(name) => self.problems.push(problem(key.at, format!("duplicate key {name:?}; keep one"))),
                _ => self.problems.push(problem(key.at, "a key must be text; put it in quotes")),
            }
        }
        for source in merged {
            match &source.value {
                Value::Map(more) => entries.extend(more.iter().filter(|entry| seen.insert(entry.key.clone())).cloned()),
                _ => self.problems.push(problem(source.at, "\"<<\" takes a mapping or a list of mappings")),
            }
        }
        entries
    }
}

/// Whether a tag only names a plain type. Any other, such as `!env` or `!!binary`, asks for a value that is not the one
/// written.
fn is_plain_data(tag: &Tag) -> bool {
    ["str", "int", "float", "bool", "null", "seq", "map"].iter().any(|name| tag.is_yaml_core_schema_tag(name))
}

/// Looks for a no-break space near a syntax error. Text pasted from a web page has them, they are invisible, and the
/// parser fails only on the next line.
fn no_break_space(text: &str, failure: Position) -> Option<Problem> {
    (1..=failure.line).zip(text.lines()).skip(failure.line.saturating_sub(2)).find_map(|(line, content)| {
        let column = 1 + content.chars().position(|c| c == '\u{a0}')?;
        Some(problem(Position { line, column }, "this is a no-break space (U+00A0); type a plain space"))
    })
}

/// Replaces control characters, because the parser's message quotes the character that it stopped at.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn position(marker: &Marker) -> Position {
    Position { line: marker.line(), column: marker.col() + 1 }
}

fn too_deep(at: Position) -> Problem {
    problem(at, format!("nesting is over the limit of {MAX_DEPTH} levels"))
}

fn problem(at: Position, message: impl Into<String>) -> Problem {
    Problem { at: Some(at), message: message.into() }
}
