//! A semaphore's values as epochs of its slot.

/// The last epoch. `u64::MAX` stays free to mean "any".
const TOP: u64 = u64::MAX - 1;

/// The slot's epochs go on from its last tenant's, so the very highest values have no epoch of their
/// own. They share [`TOP`], which completes only at the highest value of all: late, never early.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// The slot's completed epoch when the semaphore had its initial value.
    pub base: u64,
    pub initial: u64,
}

impl Scale {
    /// The epoch whose completion means that the semaphore has reached `value`.
    pub fn needed(self, value: u64) -> u64 {
        match value.saturating_sub(self.initial) {
            0 => 0,
            steps => self.base.saturating_add(steps).min(TOP),
        }
    }

    /// The lowest value at which `epoch` has completed.
    pub fn value(self, epoch: u64) -> u64 {
        if epoch < TOP {
            self.initial.saturating_add(epoch.saturating_sub(self.base))
        } else {
            u64::MAX
        }
    }

    /// The last epoch that has completed when the semaphore is at `value`.
    #[inline]
    pub fn completed(self, value: u64) -> u64 {
        let top = if value == u64::MAX { TOP } else { TOP - 1 };
        self.base.saturating_add(value.saturating_sub(self.initial)).min(top)
    }
}

#[cfg(test)]
mod tests {
    use super::Scale;

    #[test]
    fn an_epoch_never_completes_before_its_value_and_is_exact_below_the_top() {
        let values = || (0..6).chain(u64::MAX - 12..=u64::MAX);
        for (base, initial) in [(0, 0), (5, 0), (5, 3), (0, 4), (7, u64::MAX - 4)] {
            let scale = Scale { base, initial };
            for (at, wanted) in values().flat_map(|at| values().map(move |wanted| (at, wanted))) {
                let at = at.max(initial);
                let complete = scale.completed(at) >= scale.needed(wanted);
                assert!(!complete || at >= wanted, "{scale:?}: {wanted} is early at {at}");
                assert_eq!(complete, at >= scale.value(scale.needed(wanted)));
                if wanted < u64::MAX - 8 || at == u64::MAX {
                    assert_eq!(complete, at >= wanted, "{scale:?}: {wanted} at {at}");
                }
            }
        }
    }
}
