//! Many Tasks at once, and collecting what they leave.

mod each;
mod results;
