//! The manual's commands and examples work as they are printed.

use std::fs;
use std::path::Path;

use crate::support::{Folder, example, sample};

fn page(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(name)).unwrap()
}

/// The page's fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn the_commands_on_the_replay_page_succeed() {
    let (page, folder) = (page("replay.md"), Folder::with(""));
    fs::create_dir_all(folder.path("examples/traces")).unwrap();
    for name in ["gpt2-train.csv", "relay-resnet50-train.csv"] {
        fs::write(folder.path("examples/traces").join(name), example(name)).unwrap();
    }
    for line in blocks(&page, "sh").flat_map(str::lines) {
        folder.succeeds(line.strip_prefix("cargo run --release -- ").expect(line));
    }
    assert!(folder.read("report.html").contains("relay-resnet50-train.csv"));
}

#[test]
fn the_replay_page_names_every_option_and_json_key() {
    let (page, folder) = (page("replay.md"), Folder::with("op,id,size,stream\nalloc,a,1,s\n"));
    let help = folder.succeeds("replay --help") + &folder.succeeds("fit --help");
    for option in help.split([' ', '\n']).filter(|word| word.starts_with("--")) {
        assert!(option == "--help" || page.contains(&format!("`{option}")), "{option}");
    }
    for json in [folder.json("replay t"), folder.json("fit t")] {
        for key in json.as_object().unwrap().keys() {
            assert!(page.contains(&format!("`{key}`")), "{key}");
        }
    }
}

#[test]
fn the_explain_page_shows_the_real_answer_and_names_every_json_key() {
    let (page, folder) = (page("explain.md"), Folder::with(sample("out-of-memory.pickle.gz")));
    let answer = folder.succeeds("explain t");
    // The budget depends on where the pool puts buffers, so the page stops before it.
    let shown = blocks(&page, "text").next().unwrap();
    assert!(shown.len() > 500 && answer.starts_with(shown), "{answer}");
    let json = folder.json("explain t");
    let parts = [&json["devices"], &json["sites"], &json["streams"], &json["growth"]["sites"]];
    for object in [&json, &json["oom"], &json["growth"]].into_iter().chain(parts.map(|it| &it[0])) {
        for key in object.as_object().unwrap().keys() {
            assert!(page.contains(&format!("`{key}`")), "{key}");
        }
    }
}

#[test]
fn the_trace_on_the_formats_page_replays() {
    let page = page("traces.md");
    let figures = Folder::with(blocks(&page, "csv").next().unwrap()).json("replay t --verify");
    assert_eq!([&figures["operations"], &figures["streams"]], [5, 2]);
}

#[test]
fn the_replays_of_the_readme_and_the_performance_page_succeed() {
    let folder = Folder::with("");
    fs::create_dir_all(folder.path("examples/traces")).unwrap();
    fs::write(folder.path("examples/traces/gpt2-train.csv"), example("gpt2-train.csv")).unwrap();
    for page in [page("../README.md"), page("performance.md")] {
        let lines = blocks(&page, "sh").flat_map(str::lines);
        let replays = lines.filter_map(|line| line.strip_prefix("cargo run --release -- "));
        let tables: String = replays.map(|arguments| folder.succeeds(arguments)).collect();
        assert!(tables.contains("peak committed"));
        assert!(blocks(&page, "text").all(|shown| tables.starts_with(shown)), "{tables}");
    }
}
