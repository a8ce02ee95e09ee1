//! The atomic types, each on a [`Word`]. Narrow ones use its top bits, so that sums wrap.

use super::Ordering;
use super::word::Word;

macro_rules! atomic {
    ($name:ident($kind:ty), $pack:expr, $unpack:expr, [$($update:ident)*]) => {
        #[derive(Debug)]
        pub struct $name(pub(super) Word);

        impl $name {
            pub(super) fn pack(value: $kind) -> u64 {
                $pack(value)
            }

            #[track_caller]
            pub fn new(value: $kind) -> Self {
                Self(Word::new(Self::pack(value)))
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $kind {
                $unpack(self.0.load(order))
            }

            pub fn store(&self, value: $kind, order: Ordering) {
                let value = Self::pack(value);
                self.0.write(|word| (word.store(value, order), value));
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                old: $kind,
                new: $kind,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$kind, $kind> {
                let values = (Self::pack(old), Self::pack(new));
                self.0.compare_exchange(values, success, failure).map($unpack).map_err($unpack)
            }

            $(pub fn $update(&self, value: $kind, order: Ordering) -> $kind {
                let value = Self::pack(value);
                $unpack(self.0.write(|word| {
                    let old = word.$update(value, order);
                    // loom does not say what it wrote, so one of `std`'s takes the same step.
                    let new = std::sync::atomic::AtomicU64::new(old);
                    new.$update(value, order);
                    (old, new.into_inner())
                }))
            })*
        }

        impl Default for $name {
            #[track_caller]
            fn default() -> Self {
                Self::new(Default::default())
            }
        }
    };
}

atomic!(AtomicBool(bool), u64::from, |word| word != 0, [swap fetch_and fetch_or]);
atomic!(
    AtomicU32(u32),
    |value| u64::from(value) << 32,
    |word| (word >> 32) as u32,
    [swap fetch_add fetch_sub fetch_and fetch_or fetch_max fetch_min]
);
atomic!(
    AtomicU64(u64),
    u64::from,
    u64::from,
    [swap fetch_add fetch_sub fetch_and fetch_or fetch_max fetch_min]
);

impl AtomicBool {
    /// After [`ideal_locks`](super::execution::ideal_locks), waits to set it, and returns `true`.
    pub fn take_as_ideal_lock(&self) -> bool {
        let is_ideal = super::execution::with(|all| all.has_ideal_locks);
        is_ideal.then(|| self.0.take_lock()).is_some()
    }
}
