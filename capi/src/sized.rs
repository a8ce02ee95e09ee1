//! Structs that can grow: the caller says how many bytes its header gives them.
//!
//! Fields are only appended, leave no padding, and mean by 0 what their absence meant.

use std::{ptr, slice};

use fencepool::{Error, ErrorKind, Result};

use crate::status::invalid;

/// Above any size that a struct will reach, so that one which was never set is not trusted.
const LARGEST: usize = 4096;

/// A struct that crosses the boundary with its size.
///
/// # Safety
///
/// It is made of integers, with no padding.
pub unsafe trait Growing: Default {
    /// Its size in the first release. This never changes.
    const FIRST_SIZE: usize;
}

fn check<T: Growing>(size: usize) -> Result<()> {
    match (T::FIRST_SIZE..=LARGEST).contains(&size) && size.is_multiple_of(8) {
        true => Ok(()),
        false => Err(invalid(format_args!(
            "the struct's size is given as {size}: give its `sizeof`, here {}",
            size_of::<T>()
        ))),
    }
}

/// Reads the caller's struct. A field that it lacks is 0, and one that we lack has to be.
///
/// # Safety
///
/// `size` bytes can be read at `theirs`.
pub unsafe fn read<T: Growing>(theirs: *const T, size: usize) -> Result<T> {
    check::<T>(size)?;
    // SAFETY: `size` bytes can be read there, bytes need no alignment, and `check` has bounded
    // the size.
    let theirs = unsafe { slice::from_raw_parts(theirs.cast::<u8>(), size) };
    let (known, newer) = theirs.split_at(size.min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        let cause = "the struct sets a field that is newer than this library";
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    let mut ours = T::default();
    // SAFETY: `known` fits, and any bytes make a `T`.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut ours).cast(), known.len()) };
    Ok(ours)
}

/// Fills the caller's struct, with 0 for a field that we lack.
///
/// # Safety
///
/// `size` bytes can be written at `theirs`.
pub unsafe fn write<T: Growing>(ours: &T, theirs: *mut T, size: usize) -> Result<()> {
    check::<T>(size)?;
    let theirs = theirs.cast::<u8>();
    // SAFETY: `size` bytes can be written there. No more is copied than both structs have, and
    // ours has no padding.
    unsafe {
        theirs.write_bytes(0, size);
        theirs.copy_from_nonoverlapping(ptr::from_ref(ours).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has grown from one field to two.
    // SAFETY: integers, with no padding.
    unsafe impl Growing for [u64; 2] {
        const FIRST_SIZE: usize = 8;
    }

    #[test]
    fn an_older_caller_is_touched_only_as_far_as_its_struct_goes() {
        let mut theirs = [1_u64, 2];
        // SAFETY: the array has 8 bytes and more.
        unsafe {
            assert_eq!(read(&raw const theirs, 8).unwrap(), [1, 0]);
            write(&[3, 4], &raw mut theirs, 8).unwrap();
        }
        assert_eq!(theirs, [3, 2]);
    }
}
