//! Pools that the compiler builds, each with metadata that only it can reach.

/// Declares pools as `static` items. The compiler builds them, so no code runs at start-up or on
/// first use, and an argument that [`Fixed::new`](crate::arena::Fixed::new) or
/// [`Heap::new`](crate::arena::Heap::new) would refuse is a compile error.
///
/// The arguments are constants: the arena and a block's size, or the arena, the number of
/// reservations and a lock that nobody holds. An attribute, such as `link_section`, is the pool's and
/// not its metadata's. To place that, give your own to `new`.
///
/// ```
/// use fencepool::arena::Arena;
/// use fencepool::{Frontier, Os, Platform};
///
/// fencepool::static_pool! {
///     static FRAMES: Fixed<Os> = Fixed::new(Arena::new(0x6000_0000, 4096, 64), 1024);
///     static SCRATCH: Heap<Os> = Heap::new(Arena::new(0, 4096, 64), 16, <Os as Platform>::Lock::new());
/// }
///
/// assert_eq!(FRAMES.allocate(1024, &Frontier::new())?.address(), 0x6000_0000);
/// assert_eq!(SCRATCH.allocate(100, &Frontier::new())?.size(), 128);
/// # Ok::<(), fencepool::Error>(())
/// ```
///
/// ```compile_fail,E0080
/// # use fencepool::{Os, arena::Arena};
/// fencepool::static_pool! {
///     static UNEVEN: Fixed<Os> = Fixed::new(Arena::new(0, 4096, 64), 1000);
/// }
/// ```
#[macro_export]
macro_rules! static_pool {
    () => {};
    (
        $(#[$attribute:meta])*
        $visibility:vis static $name:ident: Fixed<$platform:ty> =
            Fixed::new($arena:expr, $block_size:expr $(,)?);
        $($rest:tt)*
    ) => {
        $(#[$attribute])*
        $visibility static $name: $crate::arena::Fixed<'static, $platform> = {
            const __FENCEPOOL_SHAPE: ($crate::arena::Arena, u64) = ($arena, $block_size);
            {
                use $crate::arena::__private::FixedMetadata;
                const BLOCKS: usize = FixedMetadata::<0>::blocks(__FENCEPOOL_SHAPE);
                static METADATA: FixedMetadata<BLOCKS> = FixedMetadata::new();
                // SAFETY: nothing else can name the metadata, and a static is built once.
                unsafe { METADATA.pool(__FENCEPOOL_SHAPE) }
            }
        };
        $crate::static_pool! { $($rest)* }
    };
    (
        $(#[$attribute:meta])*
        $visibility:vis static $name:ident: Heap<$platform:ty> =
            Heap::new($arena:expr, $reservations:expr, $lock:expr $(,)?);
        $($rest:tt)*
    ) => {
        $(#[$attribute])*
        $visibility static $name: $crate::arena::Heap<'static, $platform> = {
            const __FENCEPOOL_SHAPE: ($crate::arena::Arena, usize) = ($arena, $reservations);
            let lock: <$platform as $crate::Platform>::Lock = $lock;
            {
                use $crate::arena::__private::HeapMetadata;
                const NODES: usize = HeapMetadata::<0>::nodes(__FENCEPOOL_SHAPE);
                static mut METADATA: HeapMetadata<NODES> = HeapMetadata::new(__FENCEPOOL_SHAPE.0);
                // SAFETY: nothing else can name the metadata, and a static is built once.
                unsafe { HeapMetadata::pool(&mut *&raw mut METADATA, __FENCEPOOL_SHAPE, lock) }
            }
        };
        $crate::static_pool! { $($rest)* }
    };
}

use super::fixed::count_blocks;
use super::heap::{Slices, count_nodes};
use super::{Arena, Fixed, Heap};
use crate::Platform;
use crate::pool::{Block, Death, Epochs, Flat};
use crate::range::{Bins, Holder, Node, PRESET, Row, preset_bins, preset_nodes};
use crate::sync::shim::AtomicU32;

const fn or_refuse(count: Result<usize, &'static str>) -> usize {
    match count {
        Ok(count) => count,
        Err(cause) => panic!("{}", cause),
    }
}

pub struct FixedMetadata<const BLOCKS: usize>([Block<Epochs>; BLOCKS]);

impl<const BLOCKS: usize> FixedMetadata<BLOCKS> {
    pub const fn blocks((arena, block_size): (Arena, u64)) -> usize {
        or_refuse(count_blocks(arena, block_size))
    }

    pub const fn new() -> Self {
        let (mut blocks, mut at) = ([const { Block::on(None, Epochs::new()) }; BLOCKS], 1);
        while at < BLOCKS {
            blocks[at - 1] = Block::on(Some(at as u32), Epochs::new());
            at += 1;
        }
        Self(blocks)
    }

    /// # Safety
    ///
    /// It is called once, with the shape that gave `BLOCKS`.
    pub const unsafe fn pool<P: Platform>(&self, (arena, size): (Arena, u64)) -> Fixed<'_, P> {
        Fixed::over(arena, size, &self.0)
    }
}

pub struct HeapMetadata<const NODES: usize> {
    nodes: [Node; NODES],
    bins: [Bins<Row>; 2],
    deaths: [Death<Flat>; NODES],
    links: [AtomicU32; NODES],
}

impl<const NODES: usize> HeapMetadata<NODES> {
    pub const fn nodes((arena, reservations): (Arena, usize)) -> usize {
        or_refuse(count_nodes(arena, reservations))
    }

    pub const fn new(arena: Arena) -> Self {
        let mut nodes = [Node::BLANK; NODES];
        nodes.split_at_mut(PRESET).0.copy_from_slice(&preset_nodes(arena.address, arena.size));
        Self {
            nodes,
            bins: [preset_bins(Holder::IDLE, arena.size), preset_bins(Holder::LIMBO, arena.size)],
            deaths: [const { Death::new() }; NODES],
            links: [const { AtomicU32::new(0) }; NODES],
        }
    }

    /// # Safety
    ///
    /// It is called once, with the shape that gave `NODES` and the arena of `new`.
    pub const unsafe fn pool<P: Platform>(
        &mut self,
        (arena, reservations): (Arena, usize),
        lock: P::Lock,
    ) -> Heap<'_, P> {
        let cells = Slices { deaths: &self.deaths, links: &self.links };
        Heap::over(arena, reservations, (&mut self.nodes, &mut self.bins, cells), lock)
    }
}
