//! Takes one rustdoc JSON file for each feature, and prints each public item under the first that
//! has it, so that moving an item behind a feature shows as a change.

use std::collections::HashSet;
use std::path::PathBuf;

/// Traits that stable Rust cannot name, and that come and go with the compiler.
const UNSTABLE: [&str; 3] =
    ["marker::Freeze", "marker::UnsafeUnpin", "marker::StructuralPartialEq"];

fn main() -> Result<(), public_api::Error> {
    println!("# fencepool's public API on Linux. `./tasks api --write` makes this file.");
    let mut listed = HashSet::new();
    for path in std::env::args_os().skip(1).map(PathBuf::from) {
        let api = public_api::Builder::from_rustdoc_json(&path).omit_blanket_impls(true).build()?;
        println!("\n# {}", path.file_stem().unwrap_or_default().display());
        for item in api.items().map(ToString::to_string) {
            if !UNSTABLE.iter().any(|name| item.contains(name)) && listed.insert(item.clone()) {
                println!("{item}");
            }
        }
    }
    Ok(())
}
