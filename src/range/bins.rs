//! Segregated lists of nodes by size, with a bitmap of those that are not empty.
//!
//! Which way a split or a merge goes is as good as random, so these steps select between a real node
//! and `NIL` instead of branching.

use core::hint::select_unpredictable as select;

use super::Node;
use super::node::{NIL, SPARE};

/// Each doubling of size has 32 bins.
const STEP_BITS: u32 = 5;
const WORDS: usize = 32;
const BINS: usize = 64 * WORDS;
/// How many nodes of one bin a search for the best fit looks at.
const GLANCE: usize = 8;

/// From this size up, a fair fit wastes enough to make the best one worth looking for.
pub const LARGE: u64 = 1 << 20;

pub struct Bins {
    /// Bit `b` is set if and only if bin `b` has a node. Bin 0 is `NIL`'s, and never has.
    words: [u64; WORDS],
    heads: [u32; BINS],
}

/// Rounds down: a node is at least as large as the smallest size of its bin. This is a float's
/// exponent and leading bits, which are exact for every size, and cheaper than a count of zeros.
#[inline(always)]
pub fn bin_of(size: u64) -> usize {
    ((size as i64 as f64).to_bits() >> (f64::MANTISSA_DIGITS - 1 - STEP_BITS)) as usize % BINS
}

impl Bins {
    pub const EMPTY: Self = Self { words: [0; WORDS], heads: [NIL; BINS] };

    /// A node that fits `size` well, or `NIL`.
    #[inline(always)]
    pub fn choose(&self, nodes: &[Node], size: u64) -> u32 {
        // The newest node of the size's own bin is often the very range that had this size before.
        let own = bin_of(size);
        let newest = self.heads[own];
        let node = &nodes[newest as usize];
        let room = nodes[node.next as usize].start.wrapping_sub(node.start);
        let above = self.heads[self.above(own) % BINS];
        let index = select((newest != NIL) & (room >= size), newest, above);
        let node = &nodes[index as usize];
        let choice = (node.right != NIL) | (index != newest) & (newest != NIL);
        match size >= LARGE && choice | nodes[node.next as usize].fresh {
            true => self.closest(nodes, size, index),
            false => index,
        }
    }

    /// The best fit for `size`, of which `first` is a fair one. A node that ends where the used memory
    /// does comes last: it alone can grow to serve any size.
    #[inline(never)]
    fn closest(&self, nodes: &[Node], size: u64, first: u32) -> u32 {
        let (mut bin, mut best) = (bin_of(size), ((true, u64::MAX, 0), first));
        while best.0.0 && bin != 0 {
            for index in self.bin(nodes, bin).take(GLANCE) {
                let node = &nodes[index as usize];
                let after = &nodes[node.next as usize];
                let rank = (after.fresh, after.start - node.start, node.start);
                if rank.1 >= size && rank < best.0 {
                    best = (rank, index);
                }
            }
            bin = self.above(bin);
        }
        best.1
    }

    /// Nodes that are near the smallest of at least `size`. Some may be too small.
    pub fn near<'a>(&'a self, nodes: &'a [Node], size: u64) -> impl Iterator<Item = u32> {
        let own = bin_of(size);
        [own, self.above(own)].into_iter().flat_map(|bin| self.bin(nodes, bin).take(GLANCE))
    }

    /// Upwards, the nodes of the bin for `size` and of those above it. Downwards, the rest.
    pub fn walk<'a>(&'a self, nodes: &'a [Node], size: u64, up: bool) -> impl Iterator<Item = u32> {
        let (mut bin, mut at) = (bin_of(size).saturating_sub(up.into()), NIL);
        core::iter::from_fn(move || {
            if at == NIL && bin != 0 {
                bin = if up { self.above(bin) } else { self.below(bin) };
                at = self.heads[bin % BINS];
            }
            let index = Some(at).filter(|&at| at != NIL)?;
            at = nodes.get(index as usize)?.right;
            Some(index)
        })
    }

    fn bin<'a>(&self, nodes: &'a [Node], bin: usize) -> impl Iterator<Item = u32> + use<'a> {
        let next = |&at: &u32| Some(nodes.get(at as usize)?.right);
        core::iter::successors(Some(self.heads[bin % BINS]), next).take_while(|&at| at != NIL)
    }

    /// The first bin above `bin` that has a node, or 0.
    #[inline(always)]
    fn above(&self, bin: usize) -> usize {
        let (word, next) = (bin / 64 % WORDS, (bin / 64 + 1) % WORDS);
        let near = self.words[word] & !1 << (bin % 64);
        let (word, bits) = select(near != 0, (word, near), (next, self.words[next]));
        if bits != 0 { 64 * word + bits.trailing_zeros() as usize } else { self.first_from(next) }
    }

    /// The first bin that has a node, from this word of the bitmap up, or 0.
    #[inline(always)]
    fn first_from(&self, word: usize) -> usize {
        let found = self.words.iter().enumerate().skip(word).find(|&(_, &bits)| bits != 0);
        found.map_or(0, |(word, bits)| 64 * word + bits.trailing_zeros() as usize)
    }

    /// The last bin under `bin` that has a node, or 0.
    fn below(&self, bin: usize) -> usize {
        let near = (bin / 64, self.words[bin / 64 % WORDS] & !(!0 << (bin % 64)));
        let earlier = self.words.iter().copied().enumerate().take(bin / 64).rev();
        let last = |(word, bits): (usize, u64)| Some(64 * word + bits.checked_ilog2()? as usize);
        [near].into_iter().chain(earlier).find_map(last).unwrap_or(0)
    }

    /// Pushes `index` on `bin`. `NIL` on bin 0 changes nothing.
    #[inline(always)]
    pub fn push(&mut self, nodes: &mut [Node], index: u32, bin: usize) {
        let (bin, real) = (bin % BINS, u64::from(index != NIL));
        let head = core::mem::replace(&mut self.heads[bin], index);
        nodes[head as usize].left = index;
        let node = &mut nodes[index as usize];
        (node.left, node.right, node.rank) = (NIL, head, bin as u16);
        self.words[bin / 64] |= real << (bin % 64);
    }

    /// Unlinks a node that is between `left` and `right` in `bin`. Three zeros change nothing.
    #[inline(always)]
    pub fn pull(&mut self, nodes: &mut [Node], left: u32, right: u32, bin: usize) {
        let bin = bin % BINS;
        nodes[left as usize].right = right;
        nodes[right as usize].left = left;
        self.heads[bin] = select(left == NIL, right, self.heads[bin]);
        self.words[bin / 64] &= !(u64::from(left | right == NIL) << (bin % 64));
    }

    /// Unlinks `index` from its bin and makes it spare, if `merge` is set.
    #[inline(always)]
    pub fn pull_if(&mut self, nodes: &mut [Node], merge: bool, index: u32, spare: &mut u32) {
        let (node, mask) = (&nodes[index as usize], u32::from(merge).wrapping_neg());
        let (left, right, bin) = (node.left & mask, node.right & mask, u32::from(node.rank) & mask);
        self.pull(nodes, left, right, bin as usize);
        let gone = &mut nodes[(index & mask) as usize];
        (gone.next, gone.list) = (*spare, SPARE);
        *spare = select(merge, index, *spare);
    }
}
