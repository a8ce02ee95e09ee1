//! One test, loom model or shuttle scenario, in a process of its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wait_timeout::ChildExt;

use crate::switch::{ENDLESS, LAP};

/// These are left out, since every mutant that survives would pay for them: longer models, and a
/// test whose shorter twin stays.
const LONGEST_MODEL: Duration = Duration::from_secs(1);
const LONG_TEST: &str = "reuse::events_and_metadata_stay_bounded_over_100_000_hand_overs";

pub struct Check {
    pub program: PathBuf,
    pub name: String,
    /// Or a scenario.
    pub is_model: bool,
    /// With no mutant.
    pub time: Duration,
    laps: usize,
    pub reached: BTreeSet<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Passed,
    Failed,
    Hung,
}

impl Check {
    /// The names in a test program, or in the models'.
    pub fn list(program: &Path, is_model: bool) -> Result<Vec<Self>> {
        let listed = String::from_utf8(Command::new(program).arg("--list").output()?.stdout)?;
        let names = listed.lines().filter_map(|line| match is_model {
            true => line.split('\t').next(),
            false => line.strip_suffix(": test").filter(|&name| name != LONG_TEST),
        });
        let (time, program) = (Duration::ZERO, program.to_owned());
        let check = |name: &str| Self {
            program: program.clone(),
            name: name.into(),
            is_model,
            time,
            laps: 0,
            reached: [].into(),
        };
        Ok(names.map(check).collect())
    }

    fn launch(
        &self,
        program: &Path,
        (key, value): (&str, &str),
        limit: Duration,
    ) -> Result<Ending> {
        let mut command = Command::new(program);
        command.args(["--exact", &self.name]).env(key, value);
        command.envs([("RUST_BACKTRACE", "0"), ("PROPTEST_MAX_SHRINK_ITERS", "0")]);
        if key == "MUTANT" {
            command.env("LAPS", (30 + 10 * self.laps).to_string());
        }
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let Some(status) = child.wait_timeout(limit)? else {
            child.kill().and_then(|()| child.wait())?;
            return Ok(Ending::Hung);
        };
        Ok(match status.code() {
            Some(0) => Ending::Passed,
            Some(ENDLESS) => Ending::Hung,
            _ => Ending::Failed,
        })
    }

    /// Times it with no mutant, and notes which switches it comes to.
    pub fn measure(mut self, scratch: &Path) -> Result<Option<Self>> {
        let (file, start) = (scratch.join(format!("{}.reached", self.name)), Instant::now());
        fs::write(&file, "")?;
        let is_loom = self.is_model && !self.name.starts_with("shuttle::");
        let limit = if is_loom { LONGEST_MODEL } else { Duration::from_secs(300) };
        match self.launch(&self.program, ("REACHED", &file.to_string_lossy()), limit)? {
            Ending::Hung if is_loom => return Ok(None),
            ending => ensure!(ending == Ending::Passed, "{} fails with no mutant", self.name),
        }
        self.time = start.elapsed();
        let numbers = fs::read(&file)?;
        let numbers = numbers.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
        self.laps = numbers.clone().filter(|&number| number == LAP).count();
        self.reached = numbers.map(usize::from).collect();
        fs::remove_file(file)?;
        Ok(Some(self))
    }

    pub fn with_switch(&self, number: usize) -> Result<Ending> {
        let limit = Duration::from_secs(3) + 10 * self.time;
        self.launch(&self.program, ("MUTANT", &number.to_string()), limit)
    }

    /// In another build of its program, which is not optimised.
    pub fn in_program(&self, program: &Path) -> Result<Ending> {
        self.launch(program, ("MUTANT", ""), Duration::from_secs(5) + 50 * self.time)
    }
}
