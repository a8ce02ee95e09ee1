//! `--report`, as a file and in a browser.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, HEADER, MIB, random_trace};
use crate::torch::Gpu;

const MARKUP: &str = "</script><!--<script><img src=x><b>&amp;";

/// Two streams take turns in one page, so the second has to wait.
fn turns() -> Folder {
    let rows = format!(
        "alloc,first,1MiB,{MARKUP}\nfree,first,,{MARKUP}\nalloc,{MARKUP},2MiB,t\nsync\nsync\n"
    );
    let folder = Folder::with(format!("{HEADER}{rows}"));
    folder.succeeds("replay t --backend sim --budget 2MiB --report r.html");
    folder
}

fn embedded(page: &str, id: &str) -> Value {
    let start = page.split_once(&format!("id=\"{id}\">")).unwrap().1;
    serde_json::from_str(start.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn the_page_holds_each_row_and_no_markup_from_the_trace() {
    let page = turns().read("r.html");
    let data = embedded(&page, "data");
    assert_eq!(data["streams"], json!([MARKUP, "t"]));
    assert_eq!(
        data["peak"],
        json!({ "row": 3, "largest": [[MARKUP, 2 * MIB, 1, 3, null]], "others": 0, "otherBytes": 0 })
    );
    let points =
        json!([[MIB, 0, 2 * MIB, 0, 0], [0, MIB, 2 * MIB, 0, 0], [2 * MIB, 0, 2 * MIB, 1, 0]]);
    assert_eq!(data["points"].as_array().unwrap()[..3], points.as_array().unwrap()[..]);
    assert!(!page.contains("<img") && !page.contains("://"));
}

#[test]
fn merged_points_keep_the_peaks_and_every_wait() {
    let folder = Folder::with(random_trace(5, 40_000, 3));
    let figures = folder.json("replay t --backend sim --budget 48MiB --report r.html");
    let data = embedded(&folder.read("r.html"), "data");
    let column = |at: usize| {
        data["points"].as_array().unwrap().iter().map(move |point| point[at].as_u64().unwrap())
    };
    assert_eq!((column(0).count(), &data["rowsPerPoint"]), (10_000, &json!(4)));
    assert_eq!(figures["peak_live_bytes"], column(0).max().unwrap());
    assert_eq!(figures["peak_committed_bytes"], column(2).max().unwrap());
    assert_eq!([&figures["waits"], &figures["stalls"]], [column(3).sum::<u64>(), column(4).sum()]);
    let at_peak =
        data["peak"]["largest"].as_array().unwrap().iter().map(|row| row[1].as_u64().unwrap());
    assert_eq!(figures["peak_live_bytes"], at_peak.sum::<u64>());
}

#[test]
fn a_report_does_not_change_the_replay() {
    let folder = Folder::with(random_trace(8, 6000, 4));
    for budget in ["1GiB", "48MiB"] {
        let replay = format!("replay t --backend sim --budget {budget}");
        let plain = folder.run(&format!("{replay} --log plain"));
        assert_eq!(folder.run(&format!("{replay} --log drawn --report r.html")), plain);
        assert!(folder.read("drawn") == folder.read("plain"), "the logs differ under {budget}");
    }
}

#[test]
fn a_sync_ends_the_pending_bytes_of_its_own_stream() {
    let rows = "alloc,a,1MiB,s\nalloc,b,512KiB,t\nuse,b,,s\nfree,a,,s\nfree,b,,t\nalloc,c,2MiB,u\nsync,,,s\nsync";
    let folder = Folder::with(format!("{HEADER}{rows}"));
    folder.succeeds("replay t --backend sim --report r.html");
    let data = embedded(&folder.read("r.html"), "data");
    let pending: Value =
        data["points"].as_array().unwrap().iter().map(|at| at[1].clone()).collect();
    assert_eq!(pending, json!([0, 0, 0, MIB, 3 * MIB / 2, 3 * MIB / 2, MIB / 2, 0]));
}

/// PyTorch holds 4, then 10, then 6 MiB, and fails.
fn failed_run(command: &str) -> Folder {
    let mut gpu = Gpu::default();
    let old = gpu.alloc(4 * MIB, "a.py");
    gpu.history.clear();
    gpu.alloc(6 * MIB, &format!("{MARKUP}.py"));
    gpu.free(old);
    gpu.trim();
    gpu.fail(8 * MIB, 0);
    gpu.alloc(2 * MIB, "a.py");
    let folder = Folder::with(gpu.file());
    folder.succeeds(&format!("{command} t --report r.html"));
    folder
}

#[test]
fn the_page_of_a_snapshot_has_what_pytorch_held_and_its_failure() {
    for command in ["explain", "replay"] {
        let page = failed_run(command).read("r.html");
        let data = embedded(&page, "data");
        assert_eq!(data["recorded"]["reserved"], json!([4 * MIB, 10 * MIB, 10 * MIB, 8 * MIB]));
        assert_eq!([&data["recorded"]["start"], &data["recorded"]["failure"]["row"]], [1, 3]);
        assert!(data["answer"].to_string().contains(MARKUP) && !page.contains("<img"));
    }
}

/// Opens the folder's report in Chromium, with probe.js. The probe runs into any error of the page's.
fn browse(folder: &Folder) -> Value {
    let probe = format!("<script>{}</script>", include_str!("probe.js"));
    std::fs::write(folder.path("probed.html"), folder.read("r.html") + &probe).unwrap();
    let mut chromium = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--window-size=1200,1400",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // It will not start as root with its sandbox on.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&folder.path("t").metadata().unwrap()) == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    let output = chromium
        .args(["--enable-logging=stderr", "--dump-dom"])
        .arg(folder.path("probed.html"))
        .output();
    let output = output.expect("chromium is on PATH, or CHROMIUM names it");
    let (page, log) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(!log.contains("Uncaught") && !log.contains("Content Security Policy"), "{log}");
    let bytes = page
        .split_once("<pre id=\"probe\">")
        .unwrap_or_else(|| panic!("{log}"))
        .1
        .split_once('<')
        .unwrap()
        .0;
    serde_json::from_slice(&bytes.split(' ').map(|byte| byte.parse().unwrap()).collect::<Vec<u8>>())
        .unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_draws_the_pictures_and_shows_markup_as_text() {
    let seen = browse(&turns());
    assert_eq!(seen["injected"], 0);
    assert_eq!(seen["peak"], json!([[MARKUP, "■t", "2 MiB", "100.0%", "3", "never"]]));
    assert!(
        seen["legend"].as_array().unwrap().contains(&json!(format!("■stream {MARKUP}"))),
        "{seen}"
    );
    let area = |value: &Value| value.as_f64().unwrap();
    // In MiB times rows: 7 live against 1 pending, and 6 on one stream against 1 on the other.
    assert!((6.8..7.2).contains(&(area(&seen["live"]) / area(&seen["pending"]))), "{seen}");
    assert!(
        (5.8..6.2).contains(&(area(&seen["streams"][1]) / area(&seen["streams"][0]))),
        "{seen}"
    );
    let described = seen["box"].as_str().unwrap();
    assert!(described.starts_with(&format!("buffer {MARKUP}\n2 MiB at 0x")), "{described}");
    assert!(
        described.ends_with("stream t\nrows 3 to the end\nits stream waited for the memory"),
        "{described}"
    );
    assert_eq!(seen["before"], "row 5\ncommitted 2 MiB\npending 0 B\nlive 2 MiB");
    assert_eq!(seen["zoomed"], "row 1\ncommitted 2 MiB\npending 0 B\nlive 1 MiB");
    assert_eq!(seen["after"], seen["before"]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_the_verdict_and_call_sites_as_text() {
    let seen = browse(&failed_run("explain"));
    let answer = seen["answer"].as_array().unwrap();
    assert_eq!(answer[0], "cuda:0 ran out of memory: the live tensors do not fit.");
    assert!(answer.contains(&json!(format!("{MARKUP}.py:1:f"))) && seen["injected"] == 0, "{seen}");
    assert!(seen["recorded"].as_u64() > Some(1000) && seen["alarm"].as_u64() > Some(500), "{seen}");
    assert!(seen["before"].as_str().unwrap().contains("PyTorch reserved 8 MiB"), "{seen}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_run_that_finds_no_room_is_drawn_up_to_there() {
    let folder = Folder::with(format!("{HEADER}alloc,a,2MiB,s\nalloc,b,1,s\n"));
    folder.fails("replay t --backend sim --budget 2MiB --report r.html", 1, "line 3");
    let seen = browse(&folder);
    assert!(
        seen["failure"]
            .as_str()
            .unwrap()
            .starts_with("The replay stopped at line 3: cannot allocate"),
        "{seen}"
    );
    assert_eq!(seen["peak"][0][0], "a");
}

#[test]
#[ignore = "needs Chromium"]
fn a_page_of_over_a_million_rows_is_small_and_still_zooms() {
    let pairs = (0..510_000)
        .map(|id| format!("alloc,a,{},{1}\nfree,a,,{1}\n", id % 999 * 4096 + 1, id / 999 % 2));
    let folder = Folder::with(HEADER.to_owned() + &pairs.collect::<String>());
    folder.succeeds("replay t --backend sim --report r.html");
    assert!(folder.read("r.html").len() < 12 << 20);
    let seen = browse(&folder);
    assert!(
        seen["note"].as_str().unwrap().ends_with("The 10,000 smallest boxes are not drawn."),
        "{seen}"
    );
    assert!(
        seen["live"].as_u64() > Some(10_000) && seen["streams"][1].as_u64() > Some(10_000),
        "{seen}"
    );
    let row = |key: &str| {
        seen[key]
            .as_str()
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap()
            .replace(',', "")
            .parse::<u64>()
            .unwrap()
    };
    assert!(row("before") > 900_000 && row("zoomed") < 200_000, "{seen}");
}
