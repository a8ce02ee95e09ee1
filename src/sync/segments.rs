//! An array that grows without moving, and is read without a lock.

use std::sync::OnceLock;

/// Chunks for each doubling, which keeps the unused tail under 1/32 of the whole.
const STEPS: usize = 32;
const STEP_BITS: u32 = STEPS.ilog2();
/// The smallest chunk holds 4 elements.
const FIRST_BITS: u32 = 2;
const LEVELS: usize = (u32::BITS - STEP_BITS - FIRST_BITS + 1) as usize;

type Chunk<T> = OnceLock<Box<[T]>>;

pub struct Segments<T>([OnceLock<Box<[Chunk<T>; STEPS]>>; LEVELS]);

/// The level and chunk of an index, and the logarithm of that chunk's length.
#[inline]
fn locate(index: u32) -> (usize, usize, u32) {
    let level = u32::BITS - (index >> (STEP_BITS + FIRST_BITS)).leading_zeros();
    let bits = FIRST_BITS + level.saturating_sub(1);
    (level as usize, (index >> bits) as usize % STEPS, bits)
}

impl<T> Segments<T> {
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (level, step, _) = locate(index);
        let chunk = self.0[level].get()?[step].get()?;
        chunk.get(index as usize & (chunk.len() - 1))
    }

    /// The element at `index`, made along with its neighbours if it is not there yet.
    pub fn get_or_grow(&self, index: u32) -> &T
    where
        T: Default,
    {
        let (level, step, bits) = locate(index);
        let chunks = self.0[level].get_or_init(Default::default);
        let chunk = chunks[step].get_or_init(|| (0..1 << bits).map(|_| T::default()).collect());
        &chunk[index as usize & (chunk.len() - 1)]
    }
}

impl<T> Default for Segments<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}
