//! A case, and where and how it runs.

use std::{fmt, panic::Location, sync::Arc};

use streambox::{Backend, Strategy};

use super::{BACKENDS, Fixture, STRATEGIES};

/// How a case ends, if not by panicking.
pub type Outcome<T = ()> = Result<T, Stop>;

/// Why a case stopped early. `?` makes one of any error, and remembers the line.
#[derive(Debug)]
pub enum Stop {
    Failed(String),
    Skipped(String),
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Failed(format!("{}: {error}", Location::caller()))
    }
}

impl Stop {
    /// Says in which circumstances a failure came about.
    pub fn during(self, what: impl fmt::Display) -> Self {
        match self {
            Self::Failed(message) => Self::Failed(format!("{what}: {message}")),
            skipped => skipped,
        }
    }
}

/// Ends a case that cannot run here. It is reported as ignored, with the reason.
pub fn skip<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Stop::Skipped(reason.into()))
}

type Body = dyn Fn(&Fixture) -> Outcome + Send + Sync;

/// A test, before it is multiplied by back ends and strategies.
#[derive(Clone)]
pub struct Case {
    pub(super) name: String,
    pub(super) body: Arc<Body>,
    pub(super) backends: &'static [Backend],
    pub(super) strategies: &'static [Strategy],
    pub(super) seeds: u64,
    pub(super) leaks: bool,
    pub(super) huge: bool,
    pub(super) exclusive: bool,
    pub(super) provokes: bool,
    pub(super) child: bool,
    pub(super) env: Vec<(&'static str, &'static str)>,
    pub(super) runs: usize,
}

/// A case named after its function, for every back end and strategy.
pub fn case<F: Fn(&Fixture) -> Outcome + Send + Sync + 'static>(body: F) -> Case {
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    Case {
        name: path.split_once("::").map_or(path, |(_crate, name)| name).to_owned(),
        body: Arc::new(body),
        backends: BACKENDS,
        strategies: STRATEGIES,
        seeds: 4,
        leaks: false,
        huge: false,
        exclusive: false,
        provokes: false,
        child: false,
        env: Vec::new(),
        runs: 1,
    }
}

impl Case {
    /// Replaces the last part of the name, for cases that one function makes.
    pub fn named(self, name: &str) -> Self {
        let path = self.name.split('<').next().unwrap_or_default();
        let module = path.rsplit_once("::").map_or("", |(module, _)| module);
        Self { name: format!("{module}::{name}"), ..self }
    }

    /// Runs only on these back ends.
    pub fn on(self, backends: &'static [Backend]) -> Self {
        Self { backends, ..self }
    }

    /// Runs only under these strategies.
    pub fn under(self, strategies: &'static [Strategy]) -> Self {
        Self { strategies, ..self }
    }

    /// For a case to which the strategy is of no matter. It runs under `Direct` alone, where a
    /// sanitizer sees the ends of each array.
    pub fn any_strategy(self) -> Self {
        self.under(&[Strategy::Direct])
    }

    /// For a case to which the simulated device's schedule is of no matter.
    pub fn one_seed(self) -> Self {
        Self { seeds: 1, ..self }
    }

    /// For a cheap case that only some of the simulated device's schedules would fail.
    pub fn many_seeds(self) -> Self {
        Self { seeds: 24, ..self }
    }

    /// Lifts the checks that follow a case: that the stream is sound and the pool has nothing live.
    pub fn leaks(self) -> Self {
        Self { leaks: true, ..self }
    }

    /// Takes gibibytes.
    pub fn huge(self) -> Self {
        Self { huge: true, seeds: 1, exclusive: true, ..self }
    }

    /// No other case runs on the device meanwhile.
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    /// Makes the real driver return an error, or a kernel fault.
    pub fn provokes(self) -> Self {
        Self { provokes: true, ..self }
    }

    /// Runs on the main thread of a new process, which must exit with status 0 and an empty stderr.
    /// On CUDA that makes it [`exclusive`](Self::exclusive).
    pub fn child(self) -> Self {
        Self { child: true, seeds: 1, ..self }
    }

    /// Runs as a [`child`](Self::child) that has this variable set.
    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.env.push((name, value));
        self.child()
    }

    /// Runs as a [`child`](Self::child) this often, but just twice where a driver has to start.
    pub fn runs(self, runs: usize) -> Self {
        Self { runs, ..self.child() }
    }

    pub(super) fn tags(&self) -> String {
        let tags = [
            (self.huge, "huge"),
            (self.exclusive, "exclusive"),
            (self.child, "child"),
            (self.provokes, "provokes"),
        ];
        Vec::from_iter(tags.into_iter().filter_map(|(set, tag)| set.then_some(tag))).join(",")
    }
}
