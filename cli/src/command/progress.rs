//! A bar on standard error, if that is a terminal and the work takes long enough to need one.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const QUIET: Duration = Duration::from_millis(400);

/// Takes the bar away when dropped.
pub(super) struct Progress(Rc<Bar>);

struct Bar {
    bar: ProgressBar,
    hidden_until: Cell<Option<Instant>>,
}

impl Progress {
    pub fn new() -> Self {
        Self(Rc::new(Bar {
            bar: ProgressBar::hidden(),
            hidden_until: Cell::new(Some(Instant::now() + QUIET)),
        }))
    }

    /// Begins a stage, of a known length or not.
    pub fn start(&self, stage: &str, length: Option<u64>) {
        let template = match length {
            Some(_) => format!("{stage} {{wide_bar}} {{percent:>3}}%, {{eta}} left"),
            None => format!("{{spinner}} {stage}, {{elapsed}}"),
        };
        let bar = &self.0.bar;
        bar.set_style(ProgressStyle::with_template(&template).unwrap_or_else(|_| bar.style()));
        bar.reset();
        bar.set_length(length.unwrap_or(0));
    }

    /// Begins a stage that advances as `input` is read.
    pub fn reading(&self, input: Box<dyn Read>, length: Option<u64>) -> impl Read + use<> {
        self.start("reading", length);
        Counted { input, bar: self.0.clone() }
    }

    pub fn reach(&self, position: u64) {
        self.0.reach(position);
    }

    pub fn tick(&self) {
        self.0.advance(1);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.bar.finish_and_clear();
    }
}

impl Bar {
    fn reach(&self, position: u64) {
        if self.hidden_until.get().is_some_and(|time| time <= Instant::now()) {
            self.hidden_until.set(None);
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.set_position(position);
    }

    fn advance(&self, count: u64) {
        self.reach(self.bar.position() + count);
    }
}

struct Counted {
    input: Box<dyn Read>,
    bar: Rc<Bar>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&count| self.bar.advance(count as u64))
    }
}
