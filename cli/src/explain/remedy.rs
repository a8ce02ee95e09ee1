//! What to do: the budget that fencepool would need, and what else would help.

use super::{Explanation, POSSIBLE, Reason, SLIGHT};
use crate::Cause;
use crate::size::Bytes;
use crate::trace::{Format, advice};

const LESS: &str = "a smaller batch, lower precision, activation checkpointing, or sharding";

impl Explanation<'_> {
    pub(super) fn advice(&self) -> Vec<String> {
        let (account, reason) = (&self.account, self.reason());
        let mut advice = Vec::new();
        if account.growth.as_ref().is_some_and(|growth| !growth.sites.is_empty()) {
            advice.push(
                "What grows with every step fills any budget in the end. Unless those \
                 steps are layers, look for what keeps it, such as a list of outputs or \
                 a loss that is not detached."
                    .into(),
            );
        }
        advice.extend(self.need.as_ref().map(|need| match need {
            Ok(budget) => self.against_recorded(*budget),
            Err(error) if error.cause() == Cause::NoRoom => {
                format!("fencepool would not help: {error}.")
            }
            Err(error) => format!("What fencepool would need is not known: {error}."),
        }));
        let requested = account.failure.as_ref().map_or(0, |failure| failure.requested);
        match reason {
            Some(Reason::Live) if requested <= POSSIBLE => {
                let remedy = if self.obtainable().is_some_and(|had| had < requested) {
                    "Make that one tensor smaller, or compute it in parts".into()
                } else {
                    format!("Hold less at once: {LESS}")
                };
                advice.push(format!(
                    "{remedy}. If the card has much more than PyTorch got, another process \
                     holds the rest."
                ));
            }
            Some(Reason::Fragmentation) if !account.expandable => advice.push(
                "With PyTorch's own allocator, try \
                 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
                    .into(),
            ),
            Some(Reason::Streams) => advice
                .push("With PyTorch's own allocator, make the large tensors on one stream.".into()),
            _ => {}
        }
        advice.extend(self.nearly_full());
        let undecided = reason == Some(Reason::Unknown) && self.format == Format::Profiler;
        if account.one_moment || undecided {
            advice.push(format!("To see more, {}.", advice::RECORD));
        }
        advice
    }

    /// On a full device the last request is often a small one, which a better allocator would
    /// serve only to fail at the next.
    fn nearly_full(&self) -> Option<String> {
        let failure = self.account.failure.as_ref()?;
        let spare = self.room()?.total().checked_sub(failure.requested)?;
        let all = failure.reserved?.saturating_add(failure.device_free?);
        (spare < all / SLIGHT).then(|| {
            format!(
                "The device was nearly full: this request would have left {} of {}. If the run \
                 needs more than that, it has to hold less at once: {LESS}.",
                Bytes(spare),
                Bytes(all)
            )
        })
    }

    /// Sets the budget beside what the file's own allocator had.
    fn against_recorded(&self, budget: u64) -> String {
        let need = format!("a budget of {}MiB", budget >> 20);
        let need = if budget >= 1 << 30 { format!("{need} ({})", Bytes(budget)) } else { need };
        let Some(failure) = &self.account.failure else {
            return match self.notes.reserved.filter(|_| self.notes.device.is_some()) {
                Some(held) if held.saturating_sub(budget) > held / SLIGHT => {
                    format!(
                        "fencepool would run this in {need}, which is {} less than PyTorch \
                         reserved.",
                        Bytes(held - budget)
                    )
                }
                Some(_) => format!(
                    "fencepool would not help: it would need {need}, and save little or \
                     nothing."
                ),
                None => format!("fencepool would run this in {need}."),
            };
        };
        let next = match failure.later {
            0 => " What the run would have asked for next is not in the file.",
            _ => "",
        };
        match self.obtainable() {
            Some(had) if budget <= had => format!(
                "fencepool would have served this request in {need}, of the {} that \
                 PyTorch could get.{next}",
                Bytes(had)
            ),
            Some(had) => format!(
                "fencepool would not help: it would need {need}, and PyTorch could get \
                 {}.",
                Bytes(had)
            ),
            None => format!("To serve this request too, fencepool would need {need}."),
        }
    }
}
