//! Results as a table for people, or as JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::Result;
use crate::fit::Fit;
use crate::replay::Figures;
use crate::size::Bytes;
use crate::trace::{Format, Trace};

/// A label and its value.
type Line = (&'static str, String);

/// One replay, with all that is said about it.
pub(super) struct Run<'a> {
    pub figures: Figures,
    pub trace: &'a Trace<'a>,
    pub backend: &'a str,
    pub budget: Option<u64>,
    pub verified: bool,
}

impl Run<'_> {
    pub fn lines(&self) -> Vec<Line> {
        let figures = &self.figures;
        let mut lines = about_trace(self.trace, figures);
        lines.extend([
            ("backend", self.backend.to_owned()),
            ("budget", self.budget.map_or("none".into(), |budget| Bytes(budget).to_string())),
            ("peak live", Bytes(figures.peak_live).to_string()),
            ("peak committed", Bytes(figures.peak_committed).to_string()),
        ]);
        lines.extend(recorded(self.trace));
        if figures.peak_live > 0 {
            lines.push(("overhead", format!("{:.4} times live", figures.overhead())));
        }
        lines.extend(counts(figures).map(|(name, count)| (name, count.to_string())));
        if self.verified {
            lines.push(("verified", format!("{} stamps checked, all intact", figures.checks)));
        }
        lines
    }

    pub fn json(&self) -> String {
        let run = json!({ "backend": self.backend, "budget_bytes": self.budget, "verified": self.verified });
        format!("{}\n", merged([figures_json(&self.figures), trace_json(self.trace), run]))
    }
}

pub(super) fn table(lines: &[Line]) -> String {
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    lines.iter().map(|(label, value)| format!("{label:width$}  {value}\n")).collect()
}

/// `with_request` is the budget that would have served the file's failed request too.
pub(super) fn fit_table(fit: &Fit, with_request: Option<Result<u64>>, trace: &Trace<'_>) -> String {
    let mut lines = about_trace(trace, &fit.unlimited);
    lines.push(("peak live", Bytes(fit.unlimited.peak_live).to_string()));
    lines.extend(recorded(trace));
    let how = if fit.exhaustive { "" } else { ", found by bisection" };
    lines.push((
        "smallest budget",
        format!("{}MiB ({} bytes{how})", fit.smallest >> 20, fit.smallest),
    ));
    let budget = |bytes: u64| format!("{}MiB ({bytes} bytes)", bytes >> 20);
    if fit.safe > fit.smallest {
        lines
            .push(("safe budget", format!("{}: some smaller ones find no room", budget(fit.safe))));
    }
    lines.extend(with_request.map(|found| {
        ("with that request", found.map_or_else(|error| format!("no budget: {error}"), budget))
    }));
    let mut text = table(&lines) + "\n";
    let mut row = |budget: &str, cells: Vec<String>| {
        text +=
            &cells.iter().fold(format!("{budget:>10}"), |row, cell| format!("{row} {cell:>10}"));
        text.push('\n');
    };
    let cells = |figures: &Figures| {
        let sizes =
            [format!("{}MiB", figures.peak_committed >> 20), format!("{:.3}", figures.overhead())];
        sizes.into_iter().chain(counts(figures).map(|(_, count)| count.to_string())).collect()
    };
    let names =
        ["committed", "over live"].into_iter().chain(counts(&fit.unlimited).map(|(name, _)| name));
    row("budget", names.map(str::to_owned).collect());
    for (budget, figures) in &fit.budgets {
        row(
            &format!("{}MiB", budget >> 20),
            figures.as_ref().map_or(vec!["no room".into()], cells),
        );
    }
    row("none", cells(&fit.unlimited));
    text
}

pub(super) fn fit_json(fit: &Fit, with_request: Option<Result<u64>>, trace: &Trace<'_>) -> String {
    let budgets = fit.budgets.iter().map(|(budget, figures)| {
        let head = json!({ "budget_bytes": budget, "served": figures.is_some() });
        merged(figures.iter().map(figures_json).chain([head]))
    });
    let result = json!({
        "smallest_budget_bytes": fit.smallest,
        "exhaustive": fit.exhaustive,
        "safe_budget_bytes": fit.safe,
        "budgets_tried": fit.tried,
        "budget_with_failed_request_bytes": with_request.and_then(Result::ok),
        "peak_live_bytes": fit.unlimited.peak_live,
        "budgets": budgets.collect::<Value>(),
        "no_budget": figures_json(&fit.unlimited),
    });
    format!("{}\n", merged([result, trace_json(trace)]))
}

fn counts(figures: &Figures) -> [(&'static str, u64); 5] {
    let Figures { commits, decommits, events, waits, stalls, .. } = *figures;
    [
        ("commits", commits),
        ("decommits", decommits),
        ("events", events),
        ("waits", waits),
        ("stalls", stalls),
    ]
}

fn about_trace(trace: &Trace<'_>, figures: &Figures) -> Vec<Line> {
    let (notes, streams) = (trace.notes(), trace.names().streams());
    let mut format = trace.format().to_string();
    if let Some(device) = &notes.device {
        let _ = write!(format, ", {device}");
    }
    let devices = notes.account.iter().flat_map(|account| &account.devices).map(|it| &*it.device);
    let others = Vec::from_iter(devices.filter(|&name| Some(name) != notes.device.as_deref()));
    if !others.is_empty() {
        let _ = write!(format, " (--trace-device picks {})", others.join(" or "));
    }
    let plural = if streams == 1 { "" } else { "s" };
    let mut lines = vec![
        ("format", format),
        ("operations", format!("{} on {streams} stream{plural}", figures.operations)),
    ];
    if notes.unmatched_frees > 0 {
        lines.push((
            "unmatched frees",
            format!("{}, of buffers that the file never allocates", notes.unmatched_frees),
        ));
    }
    if notes.missing_frees > 0 {
        lines.push((
            "missing frees",
            format!("{}, made up where an address comes again", notes.missing_frees),
        ));
    }
    lines
}

/// How the run went under the file's own allocator.
fn recorded(trace: &Trace<'_>) -> Vec<Line> {
    let notes = trace.notes();
    let label =
        if trace.format() == Format::Intervals { "its offsets reach" } else { "PyTorch reserved" };
    let mut lines = Vec::from_iter(notes.reserved.map(|bytes| (label, Bytes(bytes).to_string())));
    let Some(account) = &notes.account else { return lines };
    if account.live_before > 0 {
        lines.push((
            "live at the start",
            format!("{}, counted in the peak", Bytes(account.live_before)),
        ));
    }
    if let Some(failure) = &account.failure {
        let last = if account.failures > 1 {
            format!(", the last of {}", account.failures)
        } else {
            String::new()
        };
        lines.push((
            "failed request",
            format!("{}{last}; fencepool explain says why", Bytes(failure.requested)),
        ));
    }
    lines
}

fn figures_json(figures: &Figures) -> Value {
    let sizes = json!({
        "operations": figures.operations,
        "peak_live_bytes": figures.peak_live,
        "peak_committed_bytes": figures.peak_committed,
        "overhead": (figures.overhead() * 1e4).round() / 1e4,
    });
    merged([sizes, counts(figures).into_iter().collect()])
}

fn trace_json(trace: &Trace<'_>) -> Value {
    let notes = trace.notes();
    let account = notes.account.as_ref();
    json!({
        "format": trace.format().to_string(),
        "streams": trace.names().streams(),
        "trace_device": notes.device,
        "unmatched_frees": notes.unmatched_frees,
        "missing_frees": notes.missing_frees,
        "recorded_reserved_bytes": notes.reserved,
        // Scripts add this to the peak, so it is what the peak leaves out.
        "live_at_start_bytes": account.map(|_| 0),
        "live_before_bytes": account.map(|account| account.live_before),
        "has_history": account.is_none_or(|account| !account.one_moment),
        "failed_request_bytes": account.and_then(|it| it.failure.as_ref()).map(|it| it.requested),
    })
}

fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    objects.into_iter().filter_map(|object| object.as_object().cloned()).flatten().collect()
}
