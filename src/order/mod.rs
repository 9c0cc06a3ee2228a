//! Program order across streams and threads.
//!
//! A [`Timeline`] is a queue that counts its operations, so a [`Point`] names one without an event.
//! Each array keeps a [`Record`] of the points that used it. An operation waits for the ones that
//! conflict with it and are on other timelines; on one stream there are none, and no events.
//!
//! Locks nest in one order: a record, then one timeline's list of marks or of waits.

mod capture;
mod errand;
mod event;
mod future;
#[cfg(all(test, streambox_loom))]
pub(crate) mod loom;
mod operation;
mod reaper;
mod record;
mod timeline;

pub(crate) use self::{
    capture::diverting,
    errand::Errand,
    operation::Touch,
    reaper::{Chore, Reaper},
    record::{Mode, Record},
    timeline::{Point, Timeline},
};
pub use self::{event::Event, future::EventFuture};
