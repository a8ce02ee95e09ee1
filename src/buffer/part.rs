//! Buffers that are cut from others, as a graph's are from its private memory.

use std::ops::Range;

use super::{Backing, Buffer, Shared};
use crate::timeline::{Frontier, Point, Slot};

impl Buffer {
    /// A buffer with uses of its own, which count as uses of `wholes` too. It keeps those alive.
    ///
    /// # Safety
    ///
    /// `wholes` are pooled, lie side by side in one slab and cover the bytes, which nothing else
    /// touches while this lives. `birth` is on `home`, and is ordered after their earlier uses.
    pub(crate) unsafe fn part_of(
        wholes: Box<[Self]>,
        bytes: (u64, u64),
        birth: Point,
        home: &'static Slot,
    ) -> Self {
        wholes.iter().for_each(|whole| whole.shared().uses().add_user(birth));
        // SAFETY: the backing keeps the wholes, so none is released before this is, and their earlier
        // uses are ahead of `birth`.
        Self::from_shared(unsafe {
            Shared::new(Backing::Carved(wholes.into()), bytes, birth, home)
        })
    }

    /// Everything so far that may touch it.
    pub(crate) fn touched(&self) -> Frontier {
        let shared = self.shared();
        shared.touched(&shared.uses())
    }

    /// The addresses of its slab, and whether that is a virtual range, which grows in place.
    pub(crate) fn surroundings(&self) -> (Range<u64>, bool) {
        let (size, offset) = self.locate().map_or((0, 0), |(slab, offset)| (slab.size(), offset));
        let is_paged = self.shared().shard().is_some_and(|shard| shard.backing.page.is_some());
        (self.address - offset..self.address - offset + size, is_paged)
    }

    /// Whether the pool knows that kernels on `stream` cannot touch it.
    #[cfg(feature = "cuda")]
    pub(crate) fn is_out_of_reach(&self, stream: &dyn crate::backend::Stream) -> bool {
        let memory = self.shared().shard().map(|shard| &shard.backing.memory);
        memory.is_some_and(|memory| memory.is_reached_by(stream) == Some(false))
    }
}
