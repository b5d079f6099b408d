//! Validates an object of any kind.

use ax_core::id::ObjectId;

use crate::error::Result;
use crate::object::{Kind, Object};
use crate::{content, folder};

/// Validates the object's body, and returns the objects that it refers to.
pub(crate) fn references(object: &Object) -> Result<Vec<ObjectId>> {
    match object.kind {
        Kind::Chunk => Ok(Vec::new()),
        Kind::Extents => Ok(content::decode_extents(&object.body)?.iter().map(|extent| extent.chunk).collect()),
        Kind::Page | Kind::DetailedPage | Kind::Index => folder::Part::decode(object)?.references(),
        Kind::Pages => folder::decode_page_list(&object.body),
    }
}
