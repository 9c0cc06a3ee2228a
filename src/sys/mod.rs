//! What the crate needs of its process and thread, and of no device.
//!
//! | File | Job |
//! |---|---|
//! | `fork` | notices a forked child, where calls fail and drops leak |
//! | `exit` | stops background threads before the drivers are unloaded |
//! | `sync` | locks and atomics, for which loom can stand in |
//! | `callback`, `log` | run users' code so that it neither unwinds through ours nor holds our locks |
//! | `blocking` | whether this thread may wait for a device |
//! | `quota` | counts bytes under a limit |
//! | `env` | reads variables |
//! | `machine` | the cores, memory and addresses that the process may use |

pub(crate) mod blocking;
pub(crate) mod callback;
pub(crate) mod env;
pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod log;
#[cfg(all(test, streambox_loom))]
pub(crate) mod loom;
pub(crate) mod machine;
pub(crate) mod quota;
pub(crate) mod sync;
