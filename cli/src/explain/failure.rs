//! A failed request in words.

use std::fmt::Write;

use super::cause::segment_for;
use super::words::{counted, shown};
use super::{Explanation, POSSIBLE, Reason, Room, SLIGHT};
use crate::size::Bytes;
use crate::trace::{Failure, Format};

impl Explanation<'_> {
    /// The verdict, and the facts behind it.
    pub(super) fn about_failure(&self, failure: &Failure) -> (String, Vec<String>) {
        let (requested, room) = (failure.requested, self.room());
        let cause = match self.reason() {
            Some(Reason::Live) if room.is_some_and(|room| room.lost_to_private(requested)) => {
                "the live tensors do not fit beside a private pool"
            }
            Some(Reason::Live) => "the live tensors do not fit",
            Some(Reason::Streams) => "enough was free, but other streams held it",
            Some(Reason::Fragmentation) if room.is_some_and(|room| room.has_piece(requested)) => {
                "enough was free, but fragmentation left it where PyTorch could not use it"
            }
            Some(Reason::Fragmentation) => "enough was free, but fragmentation left it in pieces",
            _ => "the file cannot tell why",
        };
        let mut asked = format!("It asked for {} ({})", Bytes(requested), failure.position);
        if let Some(origin) = &failure.origin {
            let _ = write!(asked, " at {}", shown(origin));
        }
        let segment = Bytes(segment_for(requested)).to_string();
        if self.format == Format::Snapshot && segment != Bytes(requested).to_string() {
            let _ = write!(asked, ". PyTorch's message rounds that up to a segment of {segment}");
        }
        let mut live = format!("{} was live", Bytes(failure.live));
        if let Some(reserved) = failure.reserved {
            let _ = write!(live, ", and PyTorch had reserved {}", Bytes(reserved));
        }
        if let Some(free) = failure.device_free {
            let _ = write!(live, ". The device had {} more", Bytes(free));
        }
        let mut facts = vec![asked + ".", live + "."];
        facts.extend(
            room.map_or_else(|| self.without_room(failure), |room| judged(requested, room)),
        );
        let had = self.obtainable();
        if requested > POSSIBLE {
            facts.push(
                "On any GPU the request is impossible: look for a wrong shape or an \
                 overflow."
                    .into(),
            );
        } else if let Some(had) = had.filter(|&had| had < requested) {
            facts.push(format!(
                "The request alone is more than the {} that PyTorch could get.",
                Bytes(had)
            ));
        }
        if let Some((had, most)) = had.zip(self.notes.reserved)
            && most.saturating_sub(had) > most / SLIGHT
        {
            facts.push(format!(
                "At another time PyTorch had {}, so another process or library held {} or \
                 more of that at the failure.",
                Bytes(most),
                Bytes(most - had)
            ));
        }
        if self.account.failures > 1 {
            facts.push(format!("This is the last of {} failed requests.", self.account.failures));
        }
        if failure.later > 0 {
            facts.push(format!(
                "The run went on to make {}, so it may have caught this failure and \
                 recovered.",
                counted(failure.later, "more allocation")
            ));
        }
        (format!("{} ran out of memory: {cause}.", self.subject()), facts)
    }

    fn without_room(&self, failure: &Failure) -> Vec<String> {
        let lacks = match failure.device_free {
            Some(_) => "what PyTorch had free",
            None => "what the device had free",
        };
        let lacks = format!("This {} does not say {lacks}, or in what pieces.", self.format);
        let idle = failure.reserved.map(|reserved| reserved.saturating_sub(failure.live));
        let hint = idle.filter(|&idle| idle >= failure.requested).map(|idle| {
            format!(
                "PyTorch held {} that no tensor used, which points to fragmentation or \
                 to other streams.",
                Bytes(idle)
            )
        });
        [lacks].into_iter().chain(hint).collect()
    }
}

/// The sums behind the cause.
fn judged(requested: u64, room: Room) -> Vec<String> {
    let Room { device, own, largest, pending, others, private } = room;
    let reason = room.judge(requested);
    let mut facts = vec![match reason {
        Reason::Live => format!(
            "All that was free came to {}, which is {} too little, so no allocator \
             helps.",
            Bytes(room.total()),
            Bytes(requested - room.total())
        ),
        Reason::Streams => {
            let parts = [
                (others, "was free only for other streams"),
                (pending, "was pending: freed, and waiting for a stream's work"),
            ];
            let parts = parts.iter().filter(|(bytes, _)| *bytes > 0);
            let parts =
                Vec::from_iter(parts.map(|(bytes, state)| format!("{} {state}", Bytes(*bytes))));
            format!("Its own stream had {} free, while {}.", Bytes(own), parts.join(", and "))
        }
        Reason::Fragmentation if device >= requested => format!(
            "The device had enough for the request, but not for its segment. Its own stream \
             had {} free, and no piece that PyTorch could use.",
            Bytes(own)
        ),
        Reason::Fragmentation if largest >= requested => format!(
            "Its own stream had {} free, with a piece of {}. But PyTorch keeps requests of up \
             to 1 MiB and larger ones in separate segments, and splits no block over \
             max_split_size_mb.",
            Bytes(own),
            Bytes(largest)
        ),
        Reason::Fragmentation => format!(
            "Its own stream had {} free, but the largest piece was {}.",
            Bytes(own),
            Bytes(largest)
        ),
        Reason::Unknown => "The device alone had enough. That points to a memory fraction \
            (torch.cuda.set_per_process_memory_fraction), or to another process \
            that held memory just then."
            .into(),
    }];
    if private > 0 {
        let enough = room.lost_to_private(requested);
        facts.push(format!(
            "{} was idle in a private pool, such as a CUDA graph's, which serves no \
             other request{}.",
            Bytes(private),
            if enough {
                ". That would have been enough: drop the graph, or let graphs share one \
                 pool"
            } else {
                ""
            }
        ));
    }
    facts
}
