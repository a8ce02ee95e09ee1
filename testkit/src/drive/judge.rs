//! Asks the oracle ahead of each request what could serve it, and judges the answer by that.

use fencepool::{Error, ErrorKind};

use super::verdict::{Answer, fault, need};
use super::world::World;
use crate::op::Ask;
use crate::oracle::{Lane, Outlook, Past, Standing};

/// A request that is about to be made.
pub struct Case {
    ask: Ask,
    is_first: bool,
    /// `None` if it is empty, or can never succeed.
    outlook: Option<Outlook>,
    /// The device's counts so far.
    commits: u64,
    waits: u64,
    faults: usize,
    stream_faults: u64,
}

impl World<'_> {
    pub fn standing(&self, requester: Option<Lane>) -> impl Fn(&Past) -> Standing {
        let (device, has_gates) = (&self.device, self.semaphores.is_used());
        move |past| device.epochs.standing(&device.oracle, requester, has_gates, past)
    }

    /// `ahead` sleepers were refused before it.
    pub fn open_case(&mut self, ask: Ask, requester: Option<Lane>, ahead: usize) -> Case {
        self.sync();
        self.device.member = self.setup.member(ask);
        let (device, footprint) = (&self.device, self.pool.conform(ask.request(self.setup.unit)));
        let need = footprint.ok().map(|it| need(self.setup, &device.oracle, ask, it));
        let need = need.filter(|need| need.size != 0);
        let outlook = need.map(|need| device.oracle.outlook(need, self.standing(requester)));
        self.merged |= ask.work.is_some() && outlook.is_some_and(|it| !it.is_settled);
        Case {
            ask,
            is_first: !self.setup.fair || ahead == 0,
            outlook,
            commits: device.commits,
            waits: device.waits,
            faults: device.faults_fired(),
            stream_faults: device.stream_faults,
        }
    }

    /// A range whose wait is called off by a failure goes back with one frontier for all its parts.
    fn close_case(&mut self, case: &Case) {
        self.sync();
        self.merged |= case.ask.allows_wait() && self.device.stream_faults != case.stream_faults;
    }

    /// The request got memory. `waits` says so if the log cannot.
    pub fn served(&mut self, case: &Case, waits: Option<bool>) {
        self.close_case(case);
        let waits = waits.unwrap_or(self.device.waits != case.waits);
        self.judge(case, Answer::Served { grew: self.device.commits != case.commits, waits });
    }

    /// An error is for a request that can never succeed, comes of a failure, or is a refusal.
    pub fn failed(&mut self, case: &Case, error: &Error) {
        self.close_case(case);
        let (ask, is_hit) = (case.ask, self.device.faults_fired() != case.faults);
        let never = self.pool.conform(ask.request(self.setup.unit)).err().map(|it| it.kind());
        match error.kind() {
            kind if never == Some(kind) => {}
            ErrorKind::TimedOut => self.judge(case, Answer::Asleep),
            ErrorKind::OutOfMemory if error.shortage().is_some() => {
                assert!(ask.pending_only, "{ask:?} did not wait: {error}");
                self.judge(case, Answer::NothingPending);
            }
            ErrorKind::Quarantined if self.is_troubled() => self.judge(case, Answer::Quarantined),
            // An injected fault has either kind, and stays with the queue that it fails.
            ErrorKind::Failed | ErrorKind::OutOfMemory if is_hit || self.is_troubled() => {}
            _ => panic!("{ask:?}: {error}"),
        }
    }

    pub fn judge(&mut self, case: &Case, answer: Answer) {
        self.close_case(case);
        let Case { ask, is_first, outlook, .. } = *case;
        let Some(mut outlook) = outlook else {
            let is_refusal = matches!(answer, Answer::Refused | Answer::Asleep);
            return assert!(!is_refusal, "{ask:?} is empty or can never succeed, yet waits");
        };
        // What is left of a merged run waits for all of it, and the log does not say what was merged.
        if self.merged {
            let waitable = outlook.waitable.filter(|_| !self.semaphores.is_used());
            outlook = Outlook {
                ready: None,
                waitable,
                can_grow: false,
                can_move: false,
                can_move_waiting: outlook.can_move_waiting && !self.semaphores.is_used(),
                is_settled: false,
                ..outlook
            };
        }
        if self.device.faults_fired() == case.faults && !(self.merged && self.is_troubled()) {
            self.judged.note(answer, self.is_troubled());
            if let Some(fault) = fault(self.setup.shape, (ask, is_first), outlook, answer) {
                panic!("{fault}: {answer:?} for {ask:?}, with {outlook:x?}");
            }
        }
    }
}

/// How many answers of each kind a run has judged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Judged {
    /// Requests that grew the pool.
    pub grew: u64,
    /// Requests that got memory to wait for on the device.
    pub waited: u64,
    /// Tries that found no room, and requests that slept.
    pub refused: u64,
    /// Those among them that came after a failure.
    pub refused_after_a_failure: u64,
    /// Requests that failed with no pending memory to wait for.
    pub nothing_pending: u64,
    /// Requests that failed for quarantine.
    pub quarantined: u64,
}

impl Judged {
    fn note(&mut self, answer: Answer, is_troubled: bool) {
        match answer {
            Answer::Served { grew, waits } => {
                self.grew += u64::from(grew);
                self.waited += u64::from(waits);
            }
            Answer::Refused | Answer::Asleep => {
                self.refused += 1;
                self.refused_after_a_failure += u64::from(is_troubled);
            }
            Answer::NothingPending => self.nothing_pending += 1,
            Answer::Quarantined => self.quarantined += 1,
        }
    }
}
