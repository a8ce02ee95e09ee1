//! Interleaved timing, and the figures that a run collects.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Figures(Vec<(String, f64)>);

impl Figures {
    pub fn add(&mut self, key: impl Into<String>, value: f64) {
        let key = key.into();
        println!("  {key:<48}{value:>10.2}");
        self.0.push((key, value));
    }

    pub fn json(&self) -> String {
        let fields: Vec<_> =
            self.0.iter().map(|(key, value)| format!("\"{key}\":{value:.3}")).collect();
        format!("{{{}}}", fields.join(","))
    }
}

/// Runs one batch, and returns the nanoseconds that each of its steps took.
pub type Contender<'a> = (&'a str, &'a mut dyn FnMut() -> f64);

/// Times `steps` calls of `step`.
#[inline]
pub fn batch(steps: usize, mut step: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..steps).for_each(|_| step());
    start.elapsed().as_nanos() as f64 / steps as f64
}

/// Gives the contenders a batch each in turn, for a second and at least 30 rounds, and returns the
/// fastest batch of each: on a shared machine, noise only adds time.
pub fn race<const N: usize>(mut contenders: [Contender<'_>; N]) -> [f64; N] {
    let (start, mut times) = (Instant::now(), [const { Vec::new() }; N]);
    while start.elapsed() < Duration::from_secs(1) || times[0].len() < 30 {
        for ((_, run), times) in contenders.iter_mut().zip(&mut times) {
            times.push(run());
        }
    }
    for ((name, _), times) in contenders.iter().zip(&mut times) {
        times.sort_by(f64::total_cmp);
        println!(
            "  {name:<48}{:>10.1} ns fastest{:>10.1} median",
            times[0],
            times[times.len() / 2]
        );
    }
    times.map(|times| times[0])
}
