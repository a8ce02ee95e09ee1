//! A log is safe, and agrees with the figures, by a checker that reads only the trace and the log.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use fencepool_cli::trace::{Op, Trace};
use serde_json::{Value, json};

use crate::support::{Folder, HEADER, MIB, example, random_trace, sample};

/// For each stream, the step up to which its work is covered. The host is the stream "".
type Clock = HashMap<String, u64>;

#[derive(Default)]
struct Checker {
    now: u64,
    clocks: HashMap<String, Clock>,
    trace_events: HashMap<u32, Clock>,
    log_events: HashMap<String, Clock>,
    /// For each stream, the last step at which it may touch some bytes.
    touches: Vec<(Range<u64>, String, u64)>,
    live: HashMap<u32, (Range<u64>, Vec<String>)>,
    mappings: BTreeMap<u64, u64>,
    figures: HashMap<&'static str, u64>,
}

impl Checker {
    fn covered_by(&self, stream: &str) -> Clock {
        let mut clock = self.clocks.get(stream).cloned().unwrap_or_default();
        clock.insert(stream.into(), self.now);
        clock
    }

    fn join(&mut self, stream: &str, other: Clock) {
        for (name, step) in other {
            let own = self.clocks.entry(stream.into()).or_default().entry(name).or_default();
            *own = step.max(*own);
        }
    }

    fn take_over(&mut self, bytes: &Range<u64>, stream: &str) -> Result<(), &'static str> {
        let overlaps = |other: &Range<u64>| other.start < bytes.end && bytes.start < other.end;
        if self.live.values().any(|(other, _)| overlaps(other)) {
            return Err("overlaps a live buffer");
        }
        let clocks = [self.covered_by(stream), self.covered_by("")];
        for (other, by, step) in
            self.touches.extract_if(.., |(other, ..)| overlaps(other)).collect::<Vec<_>>()
        {
            if clocks.iter().all(|clock| clock.get(&by) < Some(&step)) {
                return Err("not ordered after an earlier touch");
            }
            let rest = [other.start..bytes.start, bytes.end..other.end]
                .into_iter()
                .filter(|rest| !rest.is_empty());
            self.touches.extend(rest.map(|rest| (rest, by.clone(), step)));
        }
        Ok(())
    }

    fn row(&mut self, op: Op, name: impl Fn(u32) -> String, streams: u32) {
        self.now += 1;
        match op {
            Op::Use { buffer, stream } | Op::Free { buffer, stream } => {
                self.live.entry(buffer).and_modify(|(_, users)| users.push(name(stream)));
                if let Some((bytes, users)) =
                    matches!(op, Op::Free { .. }).then(|| self.live.remove(&buffer)).flatten()
                {
                    self.touches
                        .extend(users.into_iter().map(|user| (bytes.clone(), user, self.now)));
                }
            }
            Op::Record { event, stream } => {
                drop(self.trace_events.insert(event, self.covered_by(&name(stream))))
            }
            Op::Wait { event, stream } => {
                self.join(&name(stream), self.trace_events[&event].clone())
            }
            Op::Sync { stream } => {
                for stream in stream.map_or(0..streams, |stream| stream..stream + 1) {
                    self.join("", self.covered_by(&name(stream)));
                }
            }
            _ => {}
        }
    }

    fn entry(
        &mut self,
        entry: &[&str],
        op: Op,
        name: impl Fn(u32) -> String,
    ) -> Result<(), &'static str> {
        self.now += 1;
        let (number, stream, event) =
            (|at: usize| entry[at].parse::<u64>().unwrap(), entry[4], entry[5]);
        let counted = match (entry[1], op) {
            ("commit", _) => self
                .mappings
                .insert(number(2), number(3))
                .map_or(Ok("commits"), |_| Err("committed twice"))?,
            ("decommit", _) => {
                self.take_over(&(number(2)..number(2) + number(3)), "")?;
                (self.mappings.remove(&number(2)) == Some(number(3)))
                    .then_some("decommits")
                    .ok_or("not a whole commit")?
            }
            ("record", _) => {
                self.log_events.insert(event.into(), self.covered_by(stream));
                if matches!(op, Op::Record { .. } | Op::Sync { .. }) { "" } else { "events" }
            }
            (action @ ("wait" | "stall"), _) => {
                self.join(stream, self.log_events[event].clone());
                if action == "wait" { "waits" } else { "stalls" }
            }
            ("place", Op::Alloc { buffer, size, stream }) if size > 0 => {
                let bytes = number(2)..number(2) + size.next_multiple_of(256);
                let mapped = |page| {
                    self.mappings
                        .range(..=page)
                        .next_back()
                        .is_some_and(|(start, size)| page < start + size)
                };
                if bytes.start % 256 != 0
                    || !bytes.clone().step_by(2 << 20).chain([bytes.end - 1]).all(mapped)
                {
                    return Err("not aligned, or not committed");
                }
                self.take_over(&bytes, &name(stream))?;
                self.touches.push((bytes.clone(), name(stream), self.now));
                self.live.insert(buffer, (bytes, Vec::new()));
                ""
            }
            _ => return Err("no such entry"),
        };
        *self.figures.entry(counted).or_default() += 1;
        let live = self.live.values().map(|(bytes, _)| bytes.end - bytes.start).sum();
        for (key, now) in
            [("peak_live_bytes", live), ("peak_committed_bytes", self.mappings.values().sum())]
        {
            let peak = self.figures.entry(key).or_default();
            *peak = u64::max(*peak, now);
        }
        Ok(())
    }
}

const FIGURES: [&str; 7] = [
    "peak_live_bytes",
    "peak_committed_bytes",
    "commits",
    "decommits",
    "events",
    "waits",
    "stalls",
];

/// The figures that the log shows. Its names of streams need no quotes.
fn check(trace: &[u8], log: &str) -> Result<[Value; 7], String> {
    let log = log.strip_prefix("row,action,address,size,stream,event\n").ok_or("no header")?;
    let mut entries = log.lines().map(|line| line.split(',').collect::<Vec<_>>()).peekable();
    let (mut trace, mut checker, mut number) =
        (Trace::open(trace, None).unwrap(), Checker::default(), 0);
    while let Some(row) = trace.next_row().unwrap() {
        number += 1;
        let name = |stream| trace.names().stream(stream).into_owned();
        checker.row(row.op, name, trace.names().streams());
        while let Some(entry) = entries.next_if(|entry| entry[0] == number.to_string()) {
            checker
                .entry(&entry, row.op, name)
                .map_err(|fault| format!("row {number}: {fault}"))?;
        }
    }
    assert_eq!(entries.next(), None);
    Ok(FIGURES.map(|key| json!(checker.figures.get(key).unwrap_or(&0))))
}

#[track_caller]
fn replay_and_check(trace: &[u8], options: &str) -> Value {
    let folder = Folder::with(trace);
    let json = folder.json(&format!("replay t --backend sim --log l{options}"));
    assert_eq!(check(trace, &folder.read("l")), Ok(FIGURES.map(|key| json[key].clone())));
    json
}

#[test]
fn the_sample_log_is_safe_and_is_not_without_its_waits() {
    let (trace, log) = (sample("trace.csv"), String::from_utf8(sample("log.csv")).unwrap());
    assert_eq!(check(&trace, &log), Ok([5_000_448, 8 * MIB, 5, 1, 2, 1, 1].map(Value::from)));
    let without = |line| check(&trace, &log.replace(line, "")).unwrap_err();
    assert_eq!(without("10,wait,,,main,2\n"), "row 10: not ordered after an earlier touch");
    assert_eq!(without("15,stall,,,,0\n"), "row 15: not ordered after an earlier touch");
    replay_and_check(&trace, "");
}

#[test]
fn random_traces_give_safe_logs_with_and_without_a_budget() {
    for (seed, streams) in [(1, 2), (2, 5), (3, 24)] {
        let trace = random_trace(seed, 2000, streams);
        let free = replay_and_check(trace.as_bytes(), "");
        assert_eq!([&free["waits"], &free["stalls"], &free["decommits"]], [0; 3]);
        let budget = free["peak_live_bytes"].as_u64().unwrap() * 3 / 2 + 8 * MIB;
        let held = replay_and_check(trace.as_bytes(), &format!(" --budget {budget}"));
        assert!(held["peak_committed_bytes"].as_u64() <= Some(budget));
    }
}

#[test]
fn a_relay_needs_no_event_or_wait_of_the_pools_own() {
    let json = replay_and_check(&example("relay-resnet50-train.csv"), "");
    assert_eq!([&json["events"], &json["waits"], &json["stalls"]], [0; 3]);
}

#[test]
fn a_stream_name_is_quoted_where_csv_needs_it() {
    let folder = Folder::with(format!("{HEADER}record,e,,\"a,\"\"b\"\"\"\n"));
    folder.succeeds("replay t --backend sim --log l");
    assert!(folder.read("l").contains("\n1,record,,,\"a,\"\"b\"\"\","), "{}", folder.read("l"));
}
