//! The decoder that the model proxy shares with the rest of the gateway.

pub(super) use crate::encoding::{Decoder, MAX_PLAIN};
