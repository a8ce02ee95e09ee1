//! Builds the tests and the models in copies of the repository.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::list::Mutant;
use crate::switch::{self, Places, Standing};

pub struct Copy(PathBuf);

/// What cargo made, or the places of each error.
type Built = std::result::Result<Vec<PathBuf>, Vec<Value>>;

/// How a mutant is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Switched,
    /// In a build of its own.
    Alone,
    /// It does not compile.
    Unviable,
    /// An earlier run has settled it.
    Done,
}

impl Copy {
    /// Copies the files that git knows or would take, apart from the library's.
    pub fn new(name: &str) -> Result<Self> {
        let copy = Self(std::path::absolute(Path::new("target/mutants").join(name))?);
        copy.update(&BTreeMap::new(), |path| !path.starts_with("src/"))?;
        Ok(copy)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Files that are already right are left alone, so that cargo does not build them again.
    fn update(&self, changed: &BTreeMap<&str, String>, only: fn(&str) -> bool) -> Result<()> {
        let listed =
            Command::new("git").args(["ls-files", "-co", "--exclude-standard"]).output()?;
        for path in String::from_utf8(listed.stdout)?.lines().filter(|path| only(path)) {
            let Ok(original) = fs::read(path) else { continue };
            let bytes = changed.get(path).map_or(&original[..], String::as_bytes);
            let copy = self.0.join(path);
            if fs::read(&copy).ok().is_none_or(|old| old != bytes) {
                fs::create_dir_all(copy.with_file_name(""))?;
                fs::write(copy, bytes)?;
            }
        }
        Ok(())
    }

    fn cargo(&self, folder: &str, arguments: &str) -> Result<Built> {
        let mut cargo = Command::new("cargo");
        cargo.current_dir(self.0.join(folder)).env("RUSTC_BOOTSTRAP", "1");
        cargo.args(arguments.split(' ')).args(["--config", "profile.dev.debug=false"]);
        let output = cargo.arg("--message-format=json").output()?;
        let text = String::from_utf8(output.stdout)?;
        let messages = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        if output.status.success() {
            return Ok(Ok(messages
                .filter_map(|it| Some(it["executable"].as_str()?.into()))
                .collect()));
        }
        let is_error = |it: &Value| it["level"] == "error" && it["spans"][0].is_object();
        let errors: Vec<_> = messages.map(|it| it["message"].clone()).filter(is_error).collect();
        match errors.is_empty() {
            true => bail!("{}", String::from_utf8_lossy(&output.stderr)),
            false => Ok(Err(errors)),
        }
    }

    /// The test programs with one mutant in them, unless that does not compile.
    pub fn alone(&self, mutant: &Mutant) -> Result<Option<Vec<PathBuf>>> {
        let mut text = fs::read_to_string(&mutant.file)?;
        text.replace_range(mutant.span.clone(), &mutant.new);
        self.update(&[(mutant.file.as_str(), text)].into(), |path| path.starts_with("src/"))?;
        Ok(self.cargo("", "test --no-run -p fencepool --lib --test it")?.ok())
    }

    /// The test programs with every mutant that can be switched. It drops those that the compiler
    /// objects to, until it has no objection.
    pub fn switched(
        &self,
        mutants: &[Mutant],
        mut ways: Vec<Way>,
    ) -> Result<(Vec<PathBuf>, Vec<Way>)> {
        let mut files = BTreeMap::new();
        for (number, mutant) in mutants.iter().enumerate() {
            if !files.contains_key(mutant.file.as_str()) {
                let text = fs::read_to_string(&mutant.file)?;
                files.insert(mutant.file.as_str(), (Places::of(&text)?, text, Vec::new()));
            }
            let (places, text, switches) = files.get_mut(mutant.file.as_str()).context("a file")?;
            match places.switch(text, number, mutant) {
                Some(switch) => switches.push((number, switch)),
                None if ways[number] == Way::Switched => ways[number] = Way::Alone,
                None => {}
            }
        }
        let root = [switch::PRELUDE, &fs::read_to_string("src/lib.rs")?, switch::SWITCH].concat();
        loop {
            let (mut changed, mut standings) = (BTreeMap::new(), BTreeMap::new());
            for (&file, (_, text, switches)) in &files {
                let kept = switches.iter().filter(|(number, _)| ways[*number] == Way::Switched);
                let kept: Vec<_> = kept.map(|(number, switch)| (*number, switch)).collect();
                let (text, standing) = switch::rewrite(text, &kept);
                changed.insert(file, text);
                standings.insert(file, standing);
            }
            changed.insert("src/lib.rs", root.clone());
            self.update(&changed, |path| path.starts_with("src/"))?;
            let build =
                "test --no-run -p fencepool --lib --test it --config profile.dev.opt-level=1";
            match self.cargo("", build)? {
                Ok(programs) => return Ok((programs, ways)),
                Err(errors) => blame(&errors, &standings, &mut ways)?,
            }
        }
    }

    /// The models or the scenarios, with the switches that [`switched`](Self::switched) left.
    pub fn models(&self, folder: &str, program: &str) -> Result<PathBuf> {
        match self.cargo(folder, &format!("build --bin {program}"))? {
            Ok(programs) => programs.into_iter().next().context("cargo built no program"),
            Err(errors) => bail!("the models do not build: {}", errors[0]["rendered"]),
        }
    }
}

/// An error in a mutant's own text shows that it is unviable. If there is none of those, the switches
/// around an error are to blame, and their mutants are built alone.
fn blame(
    errors: &[Value],
    standings: &BTreeMap<&str, Vec<Standing>>,
    ways: &mut [Way],
) -> Result<()> {
    let around = |error: &Value, part: fn(&Standing) -> &Range<usize>| {
        let spans = error["spans"].as_array().into_iter().flatten();
        let found = spans.filter_map(|span| {
            let (start, end) = (span["byte_start"].as_u64()?, span["byte_end"].as_u64()?);
            let all = standings.get(span["file_name"].as_str()?)?.iter();
            all.filter(|it| part(it).start <= start as usize && end as usize <= part(it).end)
                .min_by_key(|it| part(it).len())
        });
        found.map(|standing| standing.number).next()
    };
    let own: Vec<_> = errors.iter().filter_map(|error| around(error, |it| &it.own)).collect();
    own.iter().for_each(|&number| ways[number] = Way::Unviable);
    for error in errors.iter().filter(|_| own.is_empty()) {
        let rendered = error["rendered"].as_str().unwrap_or("");
        ways[around(error, |it| &it.whole).with_context(|| rendered.to_owned())?] = Way::Alone;
    }
    Ok(())
}
