//! The explanation in words.

use super::{Answer, Explanation, SLIGHT, Section};
use crate::size::Bytes;
use crate::trace::{Format, Gain, Holding, Origin, Share};

/// Rows of a table of call sites, or of streams.
const ROWS: usize = 8;
/// Characters of a frame that are shown.
const FRAME: usize = 200;

impl Explanation<'_> {
    /// The whole answer.
    pub fn answer(&self) -> Answer {
        let account = &self.account;
        let (verdict, facts) = match &account.failure {
            Some(failure) => self.about_failure(failure),
            None => self.about_peak(),
        };
        let moment = if account.one_moment { "in the snapshot" } else { "at the peak" };
        let at_failure = account
            .failure
            .as_ref()
            .filter(|failure| account.peak_live - failure.live > account.peak_live / SLIGHT);
        let sections = [
            Some(Section::leading(facts)),
            self.devices(),
            self.streams(),
            self.sites(moment, account.peak_live, &account.sites),
            at_failure
                .and_then(|failure| self.sites("at the failure", failure.live, &failure.sites)),
            self.growth(),
            Some(Section::leading(self.advice())),
        ];
        let said = |section: &Section| !section.sentences.is_empty();
        Answer { verdict, sections: sections.into_iter().flatten().filter(said).collect() }
    }

    pub(super) fn subject(&self) -> &str {
        self.notes.device.as_deref().unwrap_or("The run")
    }

    fn about_peak(&self) -> (String, Vec<String>) {
        let (account, subject) = (&self.account, self.subject());
        let (peak, mut facts) = (Bytes(account.peak_live), Vec::new());
        let reserved = self.notes.reserved.filter(|_| self.notes.device.is_some()).map(Bytes);
        if account.one_moment {
            let when = if account.entries == 0 { "when" } else { "around the time that" };
            let fragmented = account.streams.iter().flatten().map(|held| held.fragmented).sum();
            facts.push(
                "The snapshot has no history, so it shows one moment: not the peak, nor \
                 any failure."
                    .into(),
            );
            facts.extend(reserved.map(|reserved| {
                format!(
                    "PyTorch had reserved {reserved}, of which {} was fragmented: free, \
                     in segments that are partly in use.",
                    Bytes(fragmented)
                )
            }));
            return (format!("{subject} had {peak} live {when} the snapshot was taken."), facts);
        }
        if account.live_before > 0 {
            let before = Bytes(account.live_before);
            facts.push(format!(
                "{before} was live before the recording began, and is counted. An \
                 earlier peak would not show."
            ));
        } else if self.notes.account.is_none() && self.notes.unmatched_frees > 0 {
            facts.push(format!(
                "The trace frees {} that it never allocates. It gives no size for \
                 those, so they are not counted.",
                counted(self.notes.unmatched_frees, "buffer")
            ));
        }
        facts.extend(reserved.map(|reserved| format!("PyTorch reserved at most {reserved}.")));
        (
            format!(
                "{subject} peaked at {peak} live, and the file shows no request that \
                 failed."
            ),
            facts,
        )
    }

    fn devices(&self) -> Option<Section> {
        let devices = &self.account.devices;
        let rows = devices.iter().map(|summary| {
            let reserved = summary.reserved.map_or("-".into(), size);
            [
                size(summary.peak_live),
                reserved,
                summary.failures.to_string(),
                summary.device.clone(),
            ]
        });
        let title =
            format!("The file has {} devices, and --trace-device picks one:", devices.len());
        let header = ["peak live", "reserved", "failures", "device"];
        (devices.len() > 1).then(|| Section::table(title, header, rows))
    }

    /// Left out where it would only repeat the sentences.
    fn streams(&self) -> Option<Section> {
        let (account, streams) = (&self.account, self.account.streams.as_ref()?);
        let failed = account.failure.as_ref().map(|failure| failure.stream);
        if streams.is_empty() || !account.one_moment && (failed.is_none() || streams.len() == 1) {
            return None;
        }
        let rows = streams.iter().take(ROWS).map(|holding| {
            let Holding { stream, reserved, used, pending, fragmented, cached, private, .. } =
                *holding;
            let name =
                format!("{stream}{}", if failed == Some(stream) { ", which asked" } else { "" });
            [
                size(reserved),
                size(used),
                size(pending),
                size(fragmented),
                size(cached),
                size(private),
                name,
            ]
        });
        let moment = if failed.is_some() { "at the failure" } else { "in the snapshot" };
        let which = if streams.len() > ROWS {
            format!("the largest {ROWS} of {} streams", streams.len())
        } else {
            "stream".into()
        };
        let header =
            ["reserved", "in use", "pending", "fragmented", "cached", "private, idle", "stream"];
        Some(Section::table(format!("What PyTorch held {moment}, by {which}:"), header, rows))
    }

    fn sites(&self, moment: &str, live: u64, shares: &[Share]) -> Option<Section> {
        if shares.is_empty() {
            let lacks = format!("The file has no call sites for what was live {moment}.");
            return (self.format == Format::Snapshot && live > 0).then(|| Section::of([lacks]));
        }
        let row = |bytes: u64, buffers: String, name: String| {
            [
                size(bytes),
                format!("{:.0}%", 100.0 * bytes as f64 / live.max(1) as f64),
                buffers,
                name,
            ]
        };
        let listed = &shares[..shares.len().min(ROWS)];
        let rest = live - listed.iter().map(|share| share.bytes).sum::<u64>();
        let rows = listed.iter().map(|it| row(it.bytes, it.buffers.to_string(), shown(&it.origin)));
        let rows = rows.chain((rest > 0).then(|| row(rest, String::new(), "(all others)".into())));
        let title = format!("What held the {} that was live {moment}:", Bytes(live));
        Some(Section::table(title, ["bytes", "share", "buffers", "allocated at"], rows))
    }

    fn growth(&self) -> Option<Section> {
        let Some(growth) = &self.account.growth else {
            let short = "No regular steps were found, so the file does not show what grows.";
            return (self.account.entries > 1).then(|| Section::of([short.to_owned()]));
        };
        let steps = counted(growth.steps, "step");
        let marked = growth.begun_by.as_ref().map_or("a size that repeats".into(), shown);
        let how = format!(
            "Steps are counted by the allocations of {marked}. In a short recording \
             they may be layers."
        );
        if growth.sites.is_empty() {
            return Some(Section::of([format!("Nothing grew steadily over {steps}."), how]));
        }
        let rows = growth.sites.iter().take(ROWS).map(|Gain { origin, bytes, per_step }| {
            let name = if growth.begun_by.is_some() { shown(origin) } else { "(unknown)".into() };
            [size(*per_step), size(*bytes), name]
        });
        let title = format!("What grew from step to step, over {steps}:");
        let table = Section::table(title.clone(), ["a step", "in all", "allocated at"], rows);
        Some(Section { sentences: vec![how, title], ..table })
    }
}

fn size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A frame is the user's text: it keeps its end, which says most, and cannot steer a terminal.
pub(super) fn shown(origin: &Origin) -> String {
    let text = origin.to_string();
    let extra = text.chars().count().saturating_sub(FRAME);
    let mut shown = String::from(if extra > 0 { "..." } else { "" });
    for c in text.chars().skip(extra) {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}
