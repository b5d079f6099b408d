//! An event's JSON is one flat object, whose `type` is unique across all the enums of events.
//!
//! Serde's `untagged` would try each enum in turn on a copy of the object, and would hide why all of them failed. This
//! module reads the `type` first, and hands the object to the one enum that has it.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{BatchEvent, ConversationEvent, Event, JobEvent, SandboxEvent, TaskEvent};

const TYPE: &str = "type";

/// The values of `type` that each enum has.
struct Tags {
    common: &'static [&'static str],
    job: &'static [&'static str],
    task: &'static [&'static str],
    sandbox: &'static [&'static str],
    batch: &'static [&'static str],
    conversation: &'static [&'static str],
}

static TAGS: LazyLock<Tags> = LazyLock::new(|| Tags {
    common: tags_of(Event::deserialize),
    job: tags_of(JobEvent::deserialize),
    task: tags_of(TaskEvent::deserialize),
    sandbox: tags_of(SandboxEvent::deserialize),
    batch: tags_of(BatchEvent::deserialize),
    conversation: tags_of(ConversationEvent::deserialize),
});

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Job(event) => event.serialize(serializer),
            Self::Task(event) => event.serialize(serializer),
            Self::Sandbox(event) => event.serialize(serializer),
            Self::Batch(event) => event.serialize(serializer),
            Self::Conversation(event) => event.serialize(serializer),
            common => Self::serialize(common, serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EventVisitor)
    }
}

/// Reads an event from `fields`, whose next value is that of the key `type`.
fn read<'de, A: MapAccess<'de>>(mut fields: A) -> Result<Event, A::Error> {
    let Text(tag) = fields.next_value()?;
    let (tag, tags) = (&*tag, &*TAGS);
    let object = MapAccessDeserializer::new(WithTag { tag: Some(tag), fields });
    match tag {
        _ if tags.common.contains(&tag) => Event::deserialize(object),
        _ if tags.conversation.contains(&tag) => ConversationEvent::deserialize(object).map(Event::Conversation),
        _ if tags.task.contains(&tag) => TaskEvent::deserialize(object).map(Event::Task),
        _ if tags.sandbox.contains(&tag) => SandboxEvent::deserialize(object).map(Event::Sandbox),
        _ if tags.job.contains(&tag) => JobEvent::deserialize(object).map(Event::Job),
        _ if tags.batch.contains(&tag) => BatchEvent::deserialize(object).map(Event::Batch),
        _ => Err(Error::custom(format_args!("unknown event type `{tag}`"))),
    }
}

struct EventVisitor;

impl<'de> Visitor<'de> for EventVisitor {
    type Value = Event;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event, which is an object with a `type`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Event, A::Error> {
        let Text(first) = fields.next_key()?.ok_or_else(|| Error::missing_field(TYPE))?;
        if first == TYPE {
            return read(fields);
        }
        // ax writes `type` first, but another program may have reordered the keys of an export.
        let mut all: Vec<(String, Value)> = vec![(first.into(), fields.next_value()?)];
        while let Some(field) = fields.next_entry()? {
            all.push(field);
        }
        let position = all.iter().position(|(key, _)| key == TYPE).ok_or_else(|| Error::missing_field(TYPE))?;
        all[..=position].rotate_right(1);
        self.visit_map(MapDeserializer::new(all.into_iter())).map_err(Error::custom)
    }
}

/// A string that borrows from the input where it can.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Puts the `type` that was already read back in front of the other `fields`.
struct WithTag<'a, A> {
    tag: Option<&'a str>,
    fields: A,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for WithTag<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        match self.tag {
            Some(_) => seed.deserialize(StrDeserializer::new(TYPE)).map(Some),
            None => self.fields.next_key_seed(seed),
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        match self.tag.take() {
            Some(tag) => seed.deserialize(StrDeserializer::new(tag)),
            None => self.fields.next_value_seed(seed),
        }
    }
}

type Probe = MapDeserializer<'static, std::iter::Once<(&'static str, &'static str)>, KnownTags>;

/// Returns an enum's tags, so that no list of them is kept by hand. Serde reveals them when it rejects an unknown one.
fn tags_of<T>(deserialize: fn(Probe) -> Result<T, KnownTags>) -> &'static [&'static str] {
    deserialize(MapDeserializer::new(std::iter::once((TYPE, "")))).err().map_or(&[], |known| known.0)
}

#[derive(Debug, thiserror::Error)]
#[error("the known tags are {0:?}")]
struct KnownTags(&'static [&'static str]);

impl Error for KnownTags {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(&[])
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self(expected)
    }
}

#[cfg(test)]
mod tests;
