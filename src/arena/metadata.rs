//! Typed arrays in bytes that the caller supplies.

use core::mem::MaybeUninit;

use crate::{Error, Result};

/// The bytes that `count` values take, wherever they start.
pub const fn room_for<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>()).saturating_add(align_of::<T>() - 1)
}

pub struct Metadata<'m>(pub &'m mut [MaybeUninit<u8>]);

impl<'m> Metadata<'m> {
    /// The values are never dropped.
    pub fn array<T>(&mut self, count: usize, make: impl Fn(usize) -> T) -> Result<&'m mut [T]> {
        let (bytes, rest) = core::mem::take(&mut self.0)
            .split_at_mut_checked(room_for::<T>(count))
            .ok_or(Error::invalid("the metadata is smaller than its size function says"))?;
        self.0 = rest;
        let padding = bytes.as_ptr().addr().wrapping_neg() & (align_of::<T>() - 1);
        // SAFETY: `bytes` is ours for `'m`, and has room for the padding and `count` aligned values,
        // each of which is written before the slice is made.
        unsafe {
            let first = bytes.as_mut_ptr().add(padding).cast::<T>();
            (0..count).for_each(|at| first.add(at).write(make(at)));
            Ok(core::slice::from_raw_parts_mut(first, count))
        }
    }
}
