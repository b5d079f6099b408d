//! Keeps the compiler from looking into a large type.

use std::borrow::Borrow;
use std::ops::Deref;

/// The server and its runs refer to each other. For every future that holds one, rustc would walk that whole cycle again
/// to prove it `Send`, which takes most of this crate's compile time. Behind a trait object it is proved once.
pub(crate) struct Opaque<T>(Box<dyn Borrow<T> + Send + Sync>);

impl<T: Send + Sync + 'static> From<T> for Opaque<T> {
    fn from(value: T) -> Self {
        Self(Box::new(value))
    }
}

impl<T> Deref for Opaque<T> {
    type Target = T;

    fn deref(&self) -> &T {
        (*self.0).borrow()
    }
}
