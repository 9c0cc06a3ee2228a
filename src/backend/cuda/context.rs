//! Calls the driver in a device's primary context, and leaves the thread as it was.

use super::{
    api::{Api, Failure, Status, output},
    sys::{Attribute, CUcontext, code},
};
use crate::{
    backend::code::Version,
    error::{Error, Result},
    identity::{Backend, DeviceId},
    sys::{fork, log},
};

/// A device's primary context. It is never released, so whatever was made in it can be dropped at
/// any time, in any order.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub api: &'static Api,
    pub handle: CUcontext,
    pub device: i32,
    pub id: DeviceId,
}

impl Context {
    pub(super) fn retain(api: &'static Api, ordinal: usize) -> Status<Self> {
        // SAFETY: the call only writes its output.
        let device = output(|device| unsafe { api.cuDeviceGet(device, ordinal as i32) })?;
        // SAFETY: as above.
        let handle = output(|handle| unsafe { api.cuDevicePrimaryCtxRetain(handle, device) })?;
        Ok(Self { api, handle, device, id: DeviceId { backend: Backend::Cuda, ordinal } })
    }

    /// Makes calls that only enqueue work, with this context current.
    #[inline]
    pub(super) fn enqueue<T>(&self, calls: impl FnOnce(&Api) -> Status<T>) -> Result<T> {
        self.entered(calls).map_err(|failure| self.error(failure))
    }

    /// Runs several steps with this context current, so that none of them has to switch to it.
    #[inline]
    pub(super) fn within<T>(&self, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enqueue(|_| Ok(steps()))?
    }

    /// Makes any other calls, with this context current.
    ///
    /// By default, allocating, querying or waiting on any thread ruins a graph capture that is under
    /// way on an unrelated stream. These calls are exempted from that.
    #[inline]
    pub(super) fn call<T>(&self, calls: impl FnOnce(&Api) -> Status<T>) -> Result<T> {
        self.enqueue(|api| relaxed(api, calls))
    }

    /// As [`call`](Self::call), for one call that can find its context through its stream, whatever
    /// the thread's is. That saves three calls. Drivers do not promise it, so a call that is refused
    /// is made again in this context. Any other failure may be reported only once, and is final.
    #[inline]
    pub(super) fn call_on_stream<T>(&self, call: impl Fn(&Api) -> Status<T>) -> Result<T> {
        relaxed(self.api, &call).or_else(|failure| self.call_again(failure, &call))
    }

    /// As [`call_on_stream`](Self::call_on_stream), for a call that cannot ruin a capture.
    #[inline]
    pub(super) fn ask_stream<T>(&self, call: impl Fn(&Api) -> Status<T>) -> Result<T> {
        call(self.api).or_else(|failure| self.call_again(failure, &call))
    }

    #[cold]
    fn call_again<T>(&self, failure: Failure, call: &dyn Fn(&Api) -> Status<T>) -> Result<T> {
        match failure.code {
            code::INVALID_VALUE
            | code::INVALID_CONTEXT
            | code::INVALID_HANDLE
            | code::CONTEXT_IS_DESTROYED => self.call(call),
            _ => Err(self.error(failure)),
        }
    }

    /// Destroys a handle from a `Drop`, where a failure can only be logged.
    pub(super) fn release(&self, call: impl FnOnce(&Api) -> Status) {
        if fork::in_child() {
            return;
        }
        match self.call(call) {
            // The driver shuts down during exit, and takes everything with it.
            Ok(()) | Err(Error::Driver { code: code::DEINITIALIZED, .. }) => {}
            Err(error) => log::warn!("{error}"),
        }
    }

    /// Runs foreign code, which may unwind or change the context itself, with this one current.
    ///
    /// Changing a thread's context takes a lock that all threads share, and asking for it does not.
    /// So where it is current already, this only asks.
    #[inline]
    pub(super) fn lend(&self, body: &mut dyn FnMut()) -> Result<()> {
        let previous = self.current().map_err(|failure| self.error(failure))?;
        if previous != self.handle {
            let _restore = self.switch_from(previous).map_err(|failure| self.error(failure))?;
            body();
        } else {
            let _restore = RestoreIfChanged(self);
            body();
        }
        Ok(())
    }

    #[inline]
    fn entered<T>(&self, calls: impl FnOnce(&Api) -> Status<T>) -> Status<T> {
        let previous = self.current()?;
        let _restore = (previous != self.handle).then(|| self.switch_from(previous)).transpose()?;
        calls(self.api)
    }

    #[inline]
    fn current(&self) -> Status<CUcontext> {
        // SAFETY: the call only writes its output.
        output(|current| unsafe { self.api.cuCtxGetCurrent(current) })
    }

    #[inline]
    fn switch_from(&self, previous: CUcontext) -> Status<Restore> {
        // SAFETY: the context is never released.
        unsafe { self.api.cuCtxSetCurrent(self.handle) }?;
        Ok(Restore { api: self.api, previous })
    }

    #[cold]
    pub(super) fn error(&self, Failure { call, code }: Failure) -> Error {
        Error::Driver { device: self.id, call, code, message: self.api.describe(code) }
    }

    /// Reads the failure of a call that asked for `bytes`. The driver calls an absurd size invalid.
    #[cold]
    pub(super) fn refusal(&self, error: Error, bytes: usize) -> Error {
        const ABSURD: u64 = 1 << 40;
        match error {
            Error::Driver { code, .. }
                if code == code::OUT_OF_MEMORY
                    || code == code::INVALID_VALUE && bytes as u64 >= ABSURD =>
            {
                Error::exhausted(self.id, bytes)
            }
            other => other,
        }
    }

    /// An attribute of the device, unless the driver does not know it.
    pub(super) fn attribute(&self, which: Attribute) -> Option<usize> {
        // SAFETY: the call only writes its output.
        let value =
            output(|out| unsafe { self.api.cuDeviceGetAttribute(out, which as i32, self.device) });
        value.ok()?.try_into().ok()
    }

    pub(super) fn supports(&self, ability: Attribute) -> bool {
        self.attribute(ability).is_some_and(|value| value != 0)
    }

    pub(super) fn compute_capability(&self) -> Option<Version> {
        let major = self.attribute(Attribute::ComputeCapabilityMajor)?;
        let minor = self.attribute(Attribute::ComputeCapabilityMinor)?;
        Some(Version(major as u32, minor as u32))
    }
}

/// Gives the thread its context back, or none if it had none.
struct Restore {
    api: &'static Api,
    previous: CUcontext,
}

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        if !fork::in_child() {
            // SAFETY: the context was current on this thread a moment ago. Setting it fails only
            // if the driver has shut down since.
            let _ = unsafe { self.api.cuCtxSetCurrent(self.previous) };
        }
    }
}

/// As [`Restore`], for a context that is likely to be current still.
struct RestoreIfChanged<'a>(&'a Context);

impl Drop for RestoreIfChanged<'_> {
    #[inline]
    fn drop(&mut self) {
        let &Context { api, handle: previous, .. } = self.0;
        if !fork::in_child() && self.0.current().is_ok_and(|current| current != previous) {
            drop(Restore { api, previous });
        }
    }
}

#[inline]
fn relaxed<T>(api: &Api, calls: impl FnOnce(&Api) -> Status<T>) -> Status<T> {
    const CAPTURE_MODE_RELAXED: i32 = 2;
    let mut mode = CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps a valid mode with the thread's own.
    let mut exchange = || unsafe { api.cuThreadExchangeStreamCaptureMode(&raw mut mode) };
    exchange()?;
    let status = calls(api);
    // What the calls did must be reported even if the driver has shut down since.
    let _ = exchange();
    status
}
