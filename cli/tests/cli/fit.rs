//! `fencepool fit` agrees with `replay`.

use crate::support::{Folder, HEADER, MIB, random_trace};

#[test]
fn the_smallest_budget_serves_and_a_page_less_does_not() {
    let folder = Folder::with(random_trace(4, 1500, 4));
    let fit = folder.json("fit -");
    let smallest = fit["smallest_budget_bytes"].as_u64().unwrap();
    folder.fails(
        &format!("replay t --backend sim --budget {}", smallest - 2 * MIB),
        1,
        "cannot allocate",
    );
    let budgets = fit["budgets"].as_array().unwrap();
    assert_eq!(
        (&budgets[0]["budget_bytes"], &budgets[0]["served"]),
        (&smallest.into(), &true.into())
    );
    assert_eq!(budgets.last().unwrap()["budget_bytes"], fit["no_budget"]["peak_committed_bytes"]);
    let safe = fit["safe_budget_bytes"].as_u64().unwrap();
    assert!(
        budgets
            .iter()
            .all(|row| row["served"] == true || row["budget_bytes"].as_u64() < Some(safe))
    );
    for budget in [safe, safe + 2 * MIB] {
        folder.succeeds(&format!("replay t --backend sim --budget {budget}"));
    }
    for row in budgets.iter().filter(|row| row["served"] == true) {
        let replay =
            folder.json(&format!("replay t --backend sim --budget {}", row["budget_bytes"]));
        for key in ["peak_committed_bytes", "waits", "stalls", "decommits"] {
            assert_eq!(row[key], replay[key], "{key} in {row}");
        }
    }
}

#[test]
fn the_table_shows_what_each_budget_costs() {
    let table = Folder::with(format!("{HEADER}alloc,a,2MiB,s\nfree,a,,s\nalloc,a,2MiB,t\n"))
        .succeeds("fit t");
    let rows: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "smallest budget 2MiB (2097152 bytes)",
        "",
        "budget committed over live commits decommits events waits stalls",
        "2MiB 2MiB 1.000 1 0 1 1 0",
    ];
    assert_eq!(rows[3..7], expected);
    assert!(
        rows[7].starts_with("4MiB 4MiB 2.000 2 0") && rows[8].starts_with("none 4MiB"),
        "{table}"
    );
}
