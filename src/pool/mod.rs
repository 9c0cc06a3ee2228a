//! Where arrays get their memory.
//!
//! A [`Pool`] has an [`Arena`] for each stream that allocates from it. An arena's free blocks are
//! free *in that stream's order*: its earlier work may still be using them. So they pass to the same
//! stream's next array with no event. Each is stamped with the epoch at which it was freed, and once
//! that has ended any other arena can take it. One arena has no stream, and holds only idle memory.
//!
//! | File | Job |
//! |---|---|
//! | `tlsf/` | splitting and merging, in integers |
//! | `extent`, `free_lists` | memory on its way between arenas, and the memory that one of them holds |
//! | `arena`, `pending` | one stream's free lists, and the dropped blocks that others still use |
//! | `shared` | the pool: its arenas, and what they add up to |
//! | `allocate`, `recover` | a request that its arena cannot serve, from the cheapest memory to the error |
//! | `release` | giving memory back: on `trim`, after a `synchronize`, and as streams and pools drop |
//! | `source/` | a file for each [`Strategy`]: how memory comes from the driver and goes back |
//! | `upstream`, `budget`, `pages` | the driver's memory, counted and limited |
//! | `loan`, `admission` | the blocks that sub-pools get, and the line of those that wait for one |
//! | `spill` | the arrays that may move to the host, and which go first |
//! | `suspend`, `mappings` | sleep, and the table of pages that it goes through |
//! | `disown` | memory that another library takes over |
//! | `peers` | the other devices that may use its memory |
//! | `registry` | the pools and other caches of one device |
//!
//! Locks nest in one order: a pool's `releasing`, its `arenas`, its source's own, one arena's
//! `pending`, one arena's `state`. No thread waits for the device under any but the first.
//! A sub-pool's locks come before its parent's. Under `arenas`, `releasing` may only be tried.

mod admission;
mod allocate;
mod arena;
mod budget;
mod disown;
mod extent;
mod free_lists;
mod loan;
mod mappings;
mod options;
mod pages;
mod peers;
mod pending;
mod recover;
mod registry;
mod release;
mod shared;
mod source;
mod spill;
mod stats;
mod suspend;
pub(crate) mod tlsf;
mod upstream;

pub(crate) use self::{
    admission::Waiters,
    arena::{Arena, ArenaState},
    extent::Extent,
    free_lists::{Placement, Taken},
    loan::Loan,
    options::Options,
    pages::GrowingRange,
    registry::{Cache, Registry},
    shared::Pool,
    spill::{Residency, Spill},
    suspend::Link,
};
pub use self::{options::Strategy, stats::PoolStats};

const _: () = assert!(tlsf::GRAIN == crate::backend::ALIGN);
