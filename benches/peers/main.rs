//! fencepool beside its peers, interleaved in one run and through the public API.
//!
//! `cargo bench --bench peers -- [--json] [SECTION]...` runs the named sections, or all of them.
//! docs/performance.md explains each figure.

mod counts;
mod harness;
mod pending;
mod scale;
mod single;
mod threads;
mod trace;
mod wake;
mod workload;

use harness::Figures;

type Section = (&'static str, fn(&mut Figures));

const SECTIONS: [Section; 10] = [
    ("fixed", single::fixed),
    ("churn", single::churn),
    ("trace", trace::both),
    ("latency", single::latency),
    ("pending", pending::growth),
    ("handoff", threads::handoff),
    ("shared", threads::shared),
    ("wake", wake::ping_pongs),
    ("counts", counts::steady),
    ("scale", scale::flatness),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    if has(counts::TRACED) {
        return counts::traced();
    }
    let names: Vec<_> = arguments.iter().filter(|word| !word.starts_with("--")).collect();
    if let Some(name) = names.iter().find(|&&name| SECTIONS.iter().all(|(known, _)| known != name))
    {
        eprintln!("no section is called {name}: choose from {:?}", SECTIONS.map(|(name, _)| name));
        std::process::exit(2);
    }
    let mut figures = Figures::default();
    for (name, section) in SECTIONS.iter().filter(|(name, _)| names.is_empty() || has(name)) {
        println!("\n{name}");
        section(&mut figures);
    }
    if has("--json") {
        println!("{}", figures.json());
    }
}
