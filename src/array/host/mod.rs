//! Arrays to and from the host's own memory, and arrays that live there.

mod copies;
mod display;
mod in_place;
mod pinned;
mod rectangle;
mod registered;
mod settings;

pub use self::{
    pinned::PinnedBox,
    rectangle::Rectangle,
    registered::{Refused, Registered, RegisteredMut},
};
