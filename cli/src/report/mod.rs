//! `--report`: one self-contained page. The data goes in as JSON, and page.js draws it.

mod history;

use std::io::{self, Write};

use history::Life;
pub use history::{History, id};
use serde_json::{Value, json};

use crate::explain::Answer;
use crate::size::Bytes;
use crate::trace::{Account, Failure, Trace};

/// Rows in the table of what was live at the peak.
const PEAK_ROWS: usize = 1000;
/// Past this many buffers on the map, their ids are left out to keep the page light.
const NAMED_BOXES: usize = 100_000;
/// A run of addresses this long that nothing ever used is cut out of the map.
const GAP: u64 = 64 << 20;

/// What the page says above its pictures.
#[derive(Debug)]
pub struct Heading<'a> {
    /// The name of the trace.
    pub title: &'a str,
    /// Labels and values.
    pub figures: &'a [(&'static str, String)],
    /// The budget, if there was one.
    pub budget: Option<u64>,
    /// Why the replay stopped early, if it did.
    pub failure: Option<String>,
    /// What the file says of its own run.
    pub answer: Option<&'a Answer>,
}

/// Writes the page.
///
/// # Errors
///
/// Those of `out`.
pub fn write(
    mut out: impl Write,
    mut history: History,
    heading: &Heading<'_>,
    trace: &Trace<'_>,
) -> io::Result<()> {
    history.finish();
    let names = trace.names();
    let (peak, rest) = history.at_peak.split_at(history.at_peak.len().min(PEAK_ROWS));
    let data = json!({
        "title": heading.title,
        "figures": heading.figures,
        "budget": heading.budget,
        "failure": heading.failure,
        "answer": heading.answer.map(answer),
        "recorded": trace.notes().account.as_ref().map(|account| recorded(account, &history)),
        "rows": history.rows,
        "streams": (0..names.streams()).map(|stream| names.stream(stream)).collect::<Vec<_>>(),
        "rowsPerPoint": 1u64 << history.stride,
        "points": history.points.iter().map(|p| [p.live, p.pending, p.committed, p.waits, p.stalls]).collect::<Vec<_>>(),
        "boxesLeftOut": history.boxes_left_out,
        "names": (history.boxes.len() <= NAMED_BOXES).then(|| history.boxes.iter().map(|life| &life.name).collect::<Vec<_>>()),
        "peak": {
            "row": history.peak_row,
            "largest": peak.iter().map(|life| json!([life.name, life.size, life.stream, life.born, life.freed])).collect::<Value>(),
            "others": rest.len(),
            "otherBytes": rest.iter().map(|life| life.size).sum::<u64>(),
        },
    });
    let (head, tail) = include_str!("page.html").split_once("<!-- data -->\n").unwrap_or_default();
    out.write_all(head.as_bytes())?;
    // With no `<` in it, no text from the trace can end the element or open a comment.
    let data = data.to_string().replace('<', "\\u003c");
    writeln!(out, "<script type=\"application/json\" id=\"data\">{data}</script>")?;
    write_map(&mut out, &history)?;
    write!(out, "<script>\n{}</script>\n{tail}", include_str!("page.js"))?;
    out.flush()
}

fn answer(answer: &Answer) -> Value {
    let sections = answer
        .sections
        .iter()
        .map(|it| json!({ "sentences": it.sentences, "table": it.table, "leads": it.leads }));
    json!({ "verdict": answer.verdict, "sections": sections.collect::<Value>() })
}

/// The run under the file's own allocator: the most that it held in each point's rows, and the
/// request that it could not serve.
fn recorded(account: &Account, history: &History) -> Value {
    let mut changes = account.reserved.iter().peekable();
    let mut held = changes.peek().map_or(0, |&&(_, bytes)| bytes);
    let reserved = (1..=history.points.len()).map(|point| {
        let (first, last) = (((point - 1) << history.stride) + 1, point << history.stride);
        let mut most = 0;
        // A change after one row holds for the next, and the last point shows any after it.
        let in_point = |&&(rows, _): &&(usize, u64)| rows < last || point == history.points.len();
        while let Some(&(rows, bytes)) = changes.next_if(in_point) {
            most = most.max(bytes).max(if rows >= first { held } else { 0 });
            held = bytes;
        }
        most.max(held)
    });
    let failure = account.failure.as_ref().map(|failure| {
        let Failure { rows, live, requested, .. } = *failure;
        let label = format!("{} failed", Bytes(requested));
        json!({ "row": rows, "live": live, "requested": requested, "label": label })
    });
    let known = account.reserved.iter().any(|&(_, bytes)| bytes > 0);
    json!({
        "start": account.rows_before,
        "reserved": known.then(|| reserved.collect::<Value>()),
        "failure": failure,
    })
}

/// The map is most of a large page, so it is one flat list of small numbers.
fn write_map(out: &mut impl Write, history: &History) -> io::Result<()> {
    let spans = spans(&history.boxes);
    let listed: Value =
        spans.iter().map(|span| json!([span.height, format!("{:#x}", span.start)])).collect();
    write!(
        out,
        "<script type=\"application/json\" id=\"map-data\">{{\"spans\":{listed},\"boxes\":["
    )?;
    let mut row = 0;
    for (at, life) in history.boxes.iter().enumerate() {
        let span = &spans[spans.partition_point(|span| span.start <= life.address) - 1];
        let height = span.height + life.address - span.start;
        let length = life.freed.unwrap_or(history.rows + 1) - life.born;
        let tag = life.stream << 2 | u32::from(life.stalled) << 1 | u32::from(life.waited);
        let comma = if at == 0 { "" } else { "," };
        write!(
            out,
            "{comma}{},{length},{},{},{tag}",
            life.born - row,
            height / 256,
            life.size / 256
        )?;
        row = life.born;
    }
    writeln!(out, "]}}</script>")
}

/// A run of addresses, and how far up the map it starts.
struct Span {
    start: u64,
    end: u64,
    height: u64,
}

fn spans(boxes: &[Life]) -> Vec<Span> {
    let mut ranges: Vec<_> =
        boxes.iter().map(|life| (life.address, life.address + life.size)).collect();
    ranges.sort_unstable();
    let mut spans: Vec<Span> = Vec::new();
    for (start, end) in ranges {
        match spans.last_mut() {
            Some(last) if start.saturating_sub(last.end) < GAP => last.end = last.end.max(end),
            last => {
                let height = last.map_or(0, |last| last.height + last.end - last.start);
                spans.push(Span { start, end, height });
            }
        }
    }
    spans
}
