//! Turns cases into tests and runs them.
// A toolbox: which tools are in use depends on the features.
#![allow(dead_code, unused_imports, unused_macros)]

mod case;
mod child;
mod data;
mod fixture;
pub mod heap;
mod kernels;
pub mod libcuda;
pub mod logs;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
    sync::{PoisonError, RwLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Completion, Trial};
use streambox::{Backend, Strategy};

pub(crate) use self::data::assert_error;
pub use self::{
    case::{Case, Outcome, Stop, case, skip},
    child::{command_for, rerun, rerun_with_few_addresses},
    data::{assert_same, noise},
    fixture::{Fixture, assert_released},
    kernels::{MOMENT, mix_slices, mixed},
};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub const BACKENDS: &[Backend] =
    &[Backend::Host, Backend::Simulated, Backend::Cuda, Backend::OpenCl];
pub const HOST: &[Backend] = &[Backend::Host];
pub const SIMULATED: &[Backend] = &[Backend::Simulated];
pub const CUDA: &[Backend] = &[Backend::Cuda];
pub const OPENCL: &[Backend] = &[Backend::OpenCl];
/// Where `run_on_host` works.
pub const CPU: &[Backend] = &[Backend::Host, Backend::Simulated];
/// Where [`Fixture::stall`] works.
pub const STALLABLE: &[Backend] = &[Backend::Host, Backend::Cuda];
/// Where [`Fixture::mix`] works.
pub const WITH_KERNELS: &[Backend] = &[Backend::Host, Backend::Simulated, Backend::Cuda];

pub const STRATEGIES: &[Strategy] = &[Strategy::Cached, Strategy::Direct, Strategy::Mapped];
/// The strategies that keep freed memory.
pub const CACHING: &[Strategy] = &[Strategy::Cached, Strategy::Mapped];

/// The number in `STREAMBOX_TEST_{name}`, if that is set.
pub fn setting(name: &str) -> Option<u64> {
    let name = format!("STREAMBOX_TEST_{name}");
    let text = std::env::var(&name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number")))
}

/// Runs `body`, and turns its panic into a failure.
pub fn catching<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Err(Stop::Failed(format!("panicked: {}", text.unwrap_or("no message"))))
    })
}

/// Panics without printing, for cases about unwinding.
pub fn unwind(message: &'static str) -> ! {
    std::panic::resume_unwind(Box::new(message))
}

/// One case on one back end under one strategy.
struct Test {
    case: Case,
    backend: Backend,
    strategy: Strategy,
}

impl Test {
    fn name(&self) -> String {
        let strategy = format!("{:?}", self.strategy).to_lowercase();
        format!("{}::{strategy}::{}", self.backend, self.case.name)
    }

    /// Processes take turns on a GPU. One that opens it beside busy cases can take half a minute, and
    /// then be told that there is no memory.
    fn is_exclusive(&self) -> bool {
        self.case.exclusive || self.case.child && self.backend == Backend::Cuda
    }

    fn run_here(&self) -> Outcome {
        let seeded = self.backend == Backend::Simulated;
        let first = setting("SEED").unwrap_or(0);
        let seeds = match self.case.seeds {
            seeds @ 2.. if seeded => setting("SEEDS").unwrap_or(seeds),
            _ => 1,
        };
        (first..first + seeds).try_for_each(|seed| {
            let outcome = catching(|| {
                let mut fixture = Fixture::new(self.backend, self.strategy, seed)?;
                fixture.exclusive = self.case.exclusive || self.case.child;
                (self.case.body)(&fixture)?;
                if self.case.leaks { Ok(()) } else { fixture.check_clean() }
            });
            outcome.map_err(|stop| if seeded { stop.during(format!("seed {seed}")) } else { stop })
        })
    }

    /// Waits for the device to be free enough, and runs under the watchdog.
    fn run(&self) -> Outcome {
        static DEVICES: [RwLock<()>; BACKENDS.len()] = [const { RwLock::new(()) }; BACKENDS.len()];
        let device = &DEVICES[BACKENDS.iter().position(|&b| b == self.backend).unwrap()];
        let alone = match self.backend {
            _ if self.case.huge => true,
            // Each is a new device, so only the machine's memory is shared.
            Backend::Simulated => false,
            // A case may run another's clean-up, or trim its pool. Only a GPU's time is too dear
            // to rule that out.
            Backend::Host | Backend::OpenCl if setting("SHARE") != Some(1) => true,
            _ => self.is_exclusive(),
        };
        let _alone = alone.then(|| device.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!alone).then(|| device.read().unwrap_or_else(PoisonError::into_inner));

        let start = Instant::now();
        let outcome = if self.case.child {
            child::run(self)
        } else {
            watched(self.name(), || self.run_here())
        };
        if start.elapsed() > time_limit() / 2 {
            eprintln!("\nnear the time limit: {} took {:.1?}", self.name(), start.elapsed());
        }
        outcome
    }

    fn into_trial(self) -> Trial {
        let ignored = self.case.huge && self.backend != Backend::Cuda;
        let (name, tags) = (self.name(), self.case.tags());
        let trial = Trial::ignorable_test(name, move || match self.run() {
            Ok(()) => Ok(Completion::Completed),
            Err(Stop::Skipped(reason)) => Ok(Completion::ignored_with(reason)),
            Err(Stop::Failed(message)) => {
                // The summary never comes if a later case hangs.
                eprintln!("\nerror: {}: {message}", self.name());
                Err(message.into())
            }
        });
        trial.with_kind(tags).with_ignored_flag(ignored)
    }
}

/// How long a case may take. A run whose length was asked for may take that long.
fn time_limit() -> Duration {
    let long = setting("PROGRAMS").or(setting("OPERATIONS")).is_some();
    let default = if long { 86_400 } else { 180 + setting("SECONDS").unwrap_or(0) };
    Duration::from_secs(setting("TIMEOUT").unwrap_or(default))
}

/// Runs `body`. If it hangs, names it and ends the process, past exit handlers that could hang too.
fn watched<T>(name: String, body: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(time_limit()) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("\nerror: {name} still runs after {:?}: giving up", time_limit());
            _exit(102);
        }
    });
    body()
}

pub fn run(cases: impl Iterator<Item = Case>) -> ExitCode {
    // With the default of 8 hardware queues, a stalled CUDA stream can hold up an unrelated one.
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };

    let mut tests = Vec::new();
    for case in cases {
        // Neighbours are on different back ends, and so can run side by side.
        for &strategy in case.strategies {
            let pages = |backend| backend == Backend::Cuda || cfg!(unix) && CPU.contains(&backend);
            let backends =
                case.backends.iter().filter(|&&b| pages(b) || strategy != Strategy::Mapped);
            tests.extend(backends.map(|&backend| Test { case: case.clone(), backend, strategy }));
        }
    }
    if let Some(status) = child::take_over(&tests) {
        return status;
    }
    // Last, so that they do not keep draining the other threads.
    tests.sort_by_key(|test| (test.is_exclusive(), test.case.huge));

    let arguments = Arguments::from_args();
    let mut trials = Vec::from_iter(tests.into_iter().map(|t| (t.backend, t.into_trial())));
    let absent = match absent_backends(|backend| {
        let wanted = |(b, trial): &(_, _)| *b == backend && !arguments.is_filtered_out(trial);
        !arguments.list && trials.iter().any(wanted)
    }) {
        Ok(absent) => absent,
        Err(message) => {
            eprintln!("error: {message}");
            return ExitCode::FAILURE;
        }
    };
    for (_, trial) in trials.iter_mut().filter(|(backend, _)| absent.contains(backend)) {
        let stub = Trial::ignorable_test(trial.name(), || Ok(Completion::ignored()));
        *trial = stub.with_kind(trial.kind());
    }
    libtest_mimic::run(&arguments, trials.into_iter().map(|(_, trial)| trial).collect()).exit_code()
}

/// Opens the back ends that are wanted or required, and says which of them are not there.
fn absent_backends(wanted: impl Fn(Backend) -> bool) -> Result<Vec<Backend>, String> {
    let list = std::env::var("STREAMBOX_REQUIRE").unwrap_or_default();
    let find = |name| {
        let backend = BACKENDS.iter().find(|backend| backend.to_string() == name);
        backend.ok_or(format!("STREAMBOX_REQUIRE names {name:?}, which is none of {BACKENDS:?}"))
    };
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let required = names.map(str::to_lowercase).map(find).collect::<Result<Vec<_>, _>>()?;

    let mut absent = Vec::new();
    for backend in BACKENDS.iter().filter(|&b| wanted(*b) || required.contains(&b)) {
        match watched(format!("opening {backend}"), || fixture::open(*backend, 0)) {
            Ok(device) if required.contains(&backend) => {
                eprintln!("{device} is {}", device.info().map_err(|e| e.to_string())?.name);
            }
            Ok(_) => {}
            Err(error) if required.contains(&backend) => {
                return Err(format!("STREAMBOX_REQUIRE asks for {backend}, but: {error}"));
            }
            Err(error) => {
                eprintln!("skipping {backend}: {error}");
                absent.push(*backend);
            }
        }
    }
    Ok(absent)
}
