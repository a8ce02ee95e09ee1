//! Parts of a typed buffer, and all that they have in common with it.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::tracked::Tracked;
use super::{CudaBuffer, CudaQueue};
use crate::queue::conflicts::{Access, Bytes};
use crate::{Error, ErrorKind, Result};

/// Some elements of a [`CudaBuffer`], to read. Uses of parts that do not overlap are not ordered.
#[derive(Debug)]
pub struct CudaView<'a, T> {
    tracked: &'a Tracked,
    span: Span<T>,
}

/// Some elements of a [`CudaBuffer`], to read and write. Uses of parts that do not overlap are not
/// ordered.
#[derive(Debug)]
pub struct CudaViewMut<'a, T> {
    tracked: &'a Tracked,
    span: Span<T>,
    exclusive: PhantomData<&'a mut fn() -> T>,
}

/// A buffer or a view that is ready for a kernel on one queue. Pass it to `LaunchArgs::arg`.
#[derive(Debug)]
#[must_use = "pass it to `LaunchArgs::arg`"]
pub struct KernelArgument<'a>(&'a CUdeviceptr);

// SAFETY: the pointer that is pushed is borrowed for as long as the launch, and the buffer with it.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArgument<'b>> for LaunchArgs<'a> {
    fn arg(&mut self, argument: KernelArgument<'b>) -> &mut Self {
        self.arg(argument.0)
    }
}

/// Where some elements are.
#[derive(Debug)]
pub(super) struct Span<T> {
    /// A kernel argument points here.
    address: CUdeviceptr,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> Span<T> {
    #[inline]
    pub fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    pub fn bytes(&self) -> Bytes {
        self.address..self.address + (self.len * size_of::<T>()) as u64
    }

    fn all(&self) -> Self {
        Self::new(self.address, self.len)
    }

    fn slice(&self, bounds: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough that a bound at the largest index does not wrap.
        let index = |bound: Bound<&usize>, (included, excluded), unbounded: usize| match bound {
            Bound::Included(&at) => at as u128 + included,
            Bound::Excluded(&at) => at as u128 + excluded,
            Bound::Unbounded => unbounded as u128,
        };
        let start = index(bounds.start_bound(), (0, 1), 0);
        let end = index(bounds.end_bound(), (1, 0), self.len);
        if start > end || end > self.len as u128 {
            let text = format!("{start}..{end} is not a range of {} elements", self.len);
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        Ok(Self::new(self.address + start as u64 * size_of::<T>() as u64, (end - start) as usize))
    }

    fn split_at(&self, mid: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..mid)?, self.slice(mid..)?))
    }

    fn transmute<S>(&self, len: usize) -> Option<Span<S>> {
        let fits = len.checked_mul(size_of::<S>())? <= self.len * size_of::<T>();
        let is_aligned = self.address.is_multiple_of(align_of::<S>() as u64);
        (fits && is_aligned).then(|| Span::new(self.address, len))
    }

    fn pointer<'a>(
        &self,
        tracked: &'a Tracked,
        stream: &'a CudaStream,
        access: Access,
    ) -> (CUdeviceptr, SyncOnDrop<'a>) {
        match tracked.declare_on_stream(stream, &self.bytes(), access) {
            Ok(guard) => (self.address, guard),
            Err(_) => (0, tracked.home.drains.refuse(stream)),
        }
    }
}

impl<'a, T> CudaViewMut<'a, T> {
    fn new(tracked: &'a Tracked, span: Span<T>) -> Self {
        Self { tracked, span, exclusive: PhantomData }
    }

    /// Another view may still be in use.
    fn end_loan(&self) {}
}

/// What takes a shared borrow. `$parts` is how long a part lasts.
macro_rules! reading {
    ($(<$($life:lifetime)?> $type:ty: $parts:lifetime, |$this:ident| $tracked:expr;)*) => {$(
        impl<$($life,)? T> $type {
            #[inline]
            fn tracked(&self) -> &$parts Tracked {
                let $this = self;
                $tracked
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.span.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.span.len == 0
            }

            /// The size of the elements together.
            pub fn num_bytes(&self) -> usize {
                self.span.len * size_of::<T>()
            }

            /// The stream of the queue that allocated it.
            pub fn stream(&self) -> &Arc<CudaStream> {
                &self.tracked().home.stream
            }

            /// Makes it an argument of a kernel that reads it, and is launched on `queue`'s stream.
            ///
            /// # Errors
            ///
            /// Those of [`Queue::wait`](crate::Queue::wait). [`Invalid`](ErrorKind::Invalid) if it
            /// conflicts with a capture that is under way, and that `queue` is not in.
            pub fn on<'a>(&'a self, queue: &'a CudaQueue) -> Result<KernelArgument<'a>> {
                self.tracked().begin_loan()?;
                self.tracked().declare(queue.home(), &self.span.bytes(), Access::Read)?;
                Ok(KernelArgument(&self.span.address))
            }

            /// All of it.
            pub fn as_view(&self) -> CudaView<$parts, T> {
                CudaView { tracked: self.tracked(), span: self.span.all() }
            }

            /// The elements in `bounds`.
            ///
            /// # Errors
            ///
            /// [`Invalid`](ErrorKind::Invalid) where cudarc panics: if they are not all there.
            pub fn slice(&self, bounds: impl RangeBounds<usize>) -> Result<CudaView<$parts, T>> {
                Ok(CudaView { tracked: self.tracked(), span: self.span.slice(bounds)? })
            }

            /// [`slice`](Self::slice), with `None` for its error.
            pub fn try_slice(&self, bounds: impl RangeBounds<usize>) -> Option<CudaView<$parts, T>> {
                self.slice(bounds).ok()
            }

            /// The first `mid` elements, and the rest.
            ///
            /// # Errors
            ///
            /// [`Invalid`](ErrorKind::Invalid) where cudarc panics: if there are fewer.
            pub fn split_at(&self, mid: usize) -> Result<(CudaView<$parts, T>, CudaView<$parts, T>)> {
                Ok((self.slice(..mid)?, self.slice(mid..)?))
            }

            /// [`split_at`](Self::split_at), with `None` for its error.
            pub fn try_split_at(
                &self,
                mid: usize,
            ) -> Option<(CudaView<$parts, T>, CudaView<$parts, T>)> {
                self.split_at(mid).ok()
            }

            /// Its first bytes as `len` elements of `S`. `None` if they do not fit or are not aligned.
            ///
            /// # Safety
            ///
            /// The bytes that are read through it are valid as `S`.
            pub unsafe fn transmute<S>(&self, len: usize) -> Option<CudaView<$parts, S>> {
                Some(CudaView { tracked: self.tracked(), span: self.span.transmute(len)? })
            }
        }

        impl<$($life,)? T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.span.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.tracked().home.stream
            }
        }

        impl<$($life,)? T> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.span.pointer(self.tracked(), stream, Access::Read)
            }
        }
    )*};
}

/// What takes the only borrow.
macro_rules! writing {
    ($($type:ty),*) => {$(
        impl<T> $type {
            /// Makes it an argument of a kernel that writes it, and is launched on `queue`'s stream.
            ///
            /// # Errors
            ///
            /// As for [`on`](Self::on).
            pub fn on_mut<'a>(&'a mut self, queue: &'a CudaQueue) -> Result<KernelArgument<'a>> {
                self.tracked().begin_loan()?;
                self.tracked().declare(queue.home(), &self.span.bytes(), Access::Write)?;
                Ok(KernelArgument(&self.span.address))
            }

            /// Marks the end of its reads and writes so far, with an event on each stream that has
            /// some. A later use on another stream then waits only up to here. Without this it waits
            /// for all that those streams have by then.
            ///
            /// On a whole buffer, and not a view, it also lets the pool [sleep](crate::Pool::sleep).
            ///
            /// # Errors
            ///
            /// The error of such a stream's queue, which fails if the driver cannot record.
            pub fn end_uses(&mut self) -> Result<()> {
                self.end_loan();
                self.tracked().end_uses(&self.span.bytes())
            }

            /// All of it.
            pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
                CudaViewMut::new(self.tracked(), self.span.all())
            }

            /// The elements in `bounds`.
            ///
            /// # Errors
            ///
            /// As for [`slice`](Self::slice).
            pub fn slice_mut(&mut self, bounds: impl RangeBounds<usize>) -> Result<CudaViewMut<'_, T>> {
                Ok(CudaViewMut::new(self.tracked(), self.span.slice(bounds)?))
            }

            /// [`slice_mut`](Self::slice_mut), with `None` for its error.
            pub fn try_slice_mut(
                &mut self,
                bounds: impl RangeBounds<usize>,
            ) -> Option<CudaViewMut<'_, T>> {
                self.slice_mut(bounds).ok()
            }

            /// The first `mid` elements, and the rest.
            ///
            /// # Errors
            ///
            /// As for [`split_at`](Self::split_at).
            pub fn split_at_mut(
                &mut self,
                mid: usize,
            ) -> Result<(CudaViewMut<'_, T>, CudaViewMut<'_, T>)> {
                let (tracked, (first, rest)) = (self.tracked(), self.span.split_at(mid)?);
                Ok((CudaViewMut::new(tracked, first), CudaViewMut::new(tracked, rest)))
            }

            /// [`split_at_mut`](Self::split_at_mut), with `None` for its error.
            pub fn try_split_at_mut(
                &mut self,
                mid: usize,
            ) -> Option<(CudaViewMut<'_, T>, CudaViewMut<'_, T>)> {
                self.split_at_mut(mid).ok()
            }

            /// As [`transmute`](Self::transmute), to write too.
            ///
            /// # Safety
            ///
            /// As for `transmute`, and the bytes that are written through it are valid as `T`.
            pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<CudaViewMut<'_, S>> {
                Some(CudaViewMut::new(self.tracked(), self.span.transmute(len)?))
            }
        }

        impl<T> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.span.pointer(self.tracked(), stream, Access::Write)
            }
        }
    )*};
}

reading! {
    <> CudaBuffer<T>: '_, |buffer| &buffer.tracked;
    <'v> CudaView<'v, T>: 'v, |view| view.tracked;
    <> CudaViewMut<'_, T>: '_, |view| view.tracked;
}

writing!(CudaBuffer<T>, CudaViewMut<'_, T>);
