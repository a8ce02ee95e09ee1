//! References that are owned by an address: a hash table whose readers take no lock.
//!
//! 1. A live entry owns one strong count. Whoever clears `live` takes that count over.
//! 2. The table itself holds only weak ones, so retiring it never runs a value's destructor.
//! 3. A slot that has been filled is never emptied, so no probe ends early. Dead entries are
//!    overwritten, or left behind when the table is rebuilt.

use std::sync::{Arc, Weak};

use super::published::{Guard, Published, pin};
use super::shim::Ordering::Relaxed;
use super::shim::{AtomicBool, FULL_SIZE, Mutex};

const SMALLEST: usize = if FULL_SIZE { 64 } else { 2 };

struct Entry<T: ?Sized> {
    address: u64,
    value: Weak<T>,
    live: AtomicBool,
}

/// Its length is a power of two, and it is half full at most.
type Slots<T> = Box<[Published<Arc<Entry<T>>>]>;

pub struct Registry<T: ?Sized> {
    slots: Published<Slots<T>>,
    /// How many slots are filled. Insertions hold it.
    filled: Mutex<usize>,
}

fn probe<T>(slots: &[T], address: u64) -> impl Iterator<Item = &T> {
    let hash = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    let (wrapped, first) = slots.split_at(hash & (slots.len() - 1));
    first.iter().chain(wrapped)
}

impl<T: ?Sized + Send + Sync + 'static> Registry<T> {
    fn find<'a>(&'a self, address: u64, guard: &'a Guard) -> Option<&'a Arc<Entry<T>>> {
        let mut entries = probe(self.slots.get(guard)?, address).map_while(|slot| slot.get(guard));
        entries.find(|entry| entry.address == address && entry.live.load(Relaxed))
    }

    /// Another reference to what `address` owns.
    pub fn get(&self, address: u64) -> Option<Arc<T>> {
        self.find(address, &pin())?.value.upgrade()
    }

    /// Takes the reference that `address` owns. Of callers that race, one gets it.
    pub fn take(&self, address: u64) -> Option<Arc<T>> {
        let guard = pin();
        let entry = self.find(address, &guard)?;
        // SAFETY: rule 1.
        entry.live.swap(false, Relaxed).then(|| unsafe { Arc::from_raw(entry.value.as_ptr()) })
    }

    /// Makes `address` own a reference to `value`, unless it owns one already.
    pub fn insert(&self, address: u64, value: &Arc<T>) -> bool {
        let (mut filled, guard) = (self.filled.lock(), pin());
        if self.find(address, &guard).is_some() {
            return false;
        }
        let live = AtomicBool::new(true);
        let entry = Arc::new(Entry { address, value: Arc::downgrade(value), live });
        std::mem::forget(value.clone());
        match self.slots.get(&guard) {
            Some(slots) if *filled < slots.len() / 2 => *filled += place(slots, entry, &guard),
            old => {
                let old = old.into_iter().flatten().filter_map(|slot| slot.get(&guard));
                let live: Vec<_> =
                    old.filter(|old| old.live.load(Relaxed)).cloned().chain([entry]).collect();
                let len = (4 * (live.len() - 1)).next_power_of_two().max(SMALLEST);
                let slots: Slots<T> = (0..len).map(|_| Published::default()).collect();
                *filled = live.into_iter().map(|entry| place(&slots, entry, &guard)).sum();
                self.slots.set(slots, &guard);
            }
        }
        true
    }
}

/// Returns how many empty slots that filled.
fn place<T>(slots: &Slots<T>, entry: Arc<Entry<T>>, guard: &Guard) -> usize
where
    T: ?Sized + Send + Sync + 'static,
{
    for slot in probe(slots, entry.address) {
        let old = slot.get(guard);
        if old.is_none_or(|old| !old.live.load(Relaxed)) {
            slot.set(entry, guard);
            return old.is_none().into();
        }
    }
    0
}

impl<T: ?Sized> Default for Registry<T> {
    fn default() -> Self {
        Self { slots: Published::default(), filled: Mutex::default() }
    }
}
