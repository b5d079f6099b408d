//! The state of a conversation.
