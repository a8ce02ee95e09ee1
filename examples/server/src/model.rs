//! The model: its weights, its kernels, and the same arithmetic on the CPU.

use cudarc::driver::{CudaFunction, DeviceRepr, LaunchConfig, PushKernelArg, ValidAsZeroBits};
use cudarc::nvrtc::Ptx;
use fencepool::gpu::{CudaBuffer, CudaQueue};

use crate::Result;

/// The words of a KV cache for each token: 128 KiB, of which the kernels touch one for each lane.
pub const ENTRY: usize = 32 << 10;
pub const LANES: usize = 64;
pub const VOCABULARY: u32 = 1 << 14;

/// One token's work. Kernels find the caches through rows, so one graph serves any sequences.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Row {
    /// 0 in a row that only pads a batch.
    pub cache: u64,
    pub adapter: u64,
    pub position: u32,
    pub token: u32,
}

// SAFETY: it is four integers in C's layout, with no padding.
unsafe impl DeviceRepr for Row {}
// SAFETY: as above.
unsafe impl ValidAsZeroBits for Row {}

pub struct Model {
    weights: CudaBuffer<u32>,
    append: CudaFunction,
    attend: CudaFunction,
    sample: CudaFunction,
}

impl Model {
    pub fn load(queue: &CudaQueue) -> Result<Self> {
        let ptx = Ptx::from_src(include_str!("kernels.ptx"));
        let module = queue.stream().context().load_module(ptx)?;
        let values: Vec<u32> = (0..VOCABULARY * LANES as u32).map(noise).collect();
        let mut weights = queue.alloc_zeros_with(values.len(), |it| it.tag("weights"))?;
        queue.stream().memcpy_htod(&values, &mut weights)?;
        // Another stream that reads them then waits for the copy, and not for this one's later work.
        weights.end_uses()?;
        Ok(Self {
            weights,
            append: module.load_function("append")?,
            attend: module.load_function("attend")?,
            sample: module.load_function("sample")?,
        })
    }

    /// Enqueues writing the tokens of the first `count` rows to their caches.
    ///
    /// # Safety
    ///
    /// There are that many. When the work runs, each is padding, or has a token of the vocabulary and
    /// a position in a cache that `queue` may write.
    pub unsafe fn append(
        &self,
        queue: &CudaQueue,
        rows: &CudaBuffer<Row>,
        count: usize,
    ) -> Result<()> {
        let mut launch = queue.stream().launch_builder(&self.append);
        launch.arg(rows.on(queue)?).arg(self.weights.on(queue)?);
        // SAFETY: these are the kernel's parameters, and it writes only where the rows point.
        unsafe { launch.launch(shape(count, LANES)) }?;
        Ok(())
    }

    /// The same, and then puts the token that follows each row's in `tokens`.
    ///
    /// # Safety
    ///
    /// As for [`append`](Self::append). `queue` may read each row's adapter, and `tokens` is no shorter.
    pub unsafe fn decode(
        &self,
        queue: &CudaQueue,
        (rows, count): (&CudaBuffer<Row>, usize),
        tokens: &mut CudaBuffer<u32>,
    ) -> Result<()> {
        // SAFETY: this call asks the same of the rows.
        unsafe { self.append(queue, rows, count) }?;
        let mut hidden = queue.alloc_zeros_with::<u32>(count * LANES, |it| it.tag("graphs"))?;
        let mut launch = queue.stream().launch_builder(&self.attend);
        launch.arg(rows.on(queue)?).arg(hidden.on_mut(queue)?);
        // SAFETY: it reads where the rows point, and `hidden` has a word for each thread.
        unsafe { launch.launch(shape(count, LANES)) }?;
        let mut launch = queue.stream().launch_builder(&self.sample);
        launch.arg(hidden.on(queue)?).arg(tokens.on_mut(queue)?);
        // SAFETY: both arrays have a part for each thread.
        unsafe { launch.launch(shape(1, count)) }?;
        Ok(())
    }
}

fn shape(blocks: usize, threads: usize) -> LaunchConfig {
    let (grid_dim, block_dim) = ((blocks as u32, 1, 1), (threads as u32, 1, 1));
    LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }
}

/// Stands for trained weights, and for what clients write.
pub fn noise(seed: u32) -> u32 {
    let mixed = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x2c1b_3c6d)
}

/// The weights that one client adds to the model's.
pub fn adapter(client: u32) -> [u32; LANES] {
    std::array::from_fn(|lane| noise(!client ^ (lane as u32) << 16))
}

/// Extends `tokens` to `len` as the kernels would, with no device and no pool.
pub fn complete_on_the_cpu(client: u32, mut tokens: Vec<u32>, len: usize) -> Vec<u32> {
    let mut hidden = adapter(client);
    for position in 0..len - 1 {
        for (lane, state) in hidden.iter_mut().enumerate() {
            let weight = noise(tokens[position] * LANES as u32 + lane as u32);
            let value = weight.wrapping_mul(2 * position as u32 + 1);
            *state = state.wrapping_mul(31).wrapping_add(value);
        }
        if position + 1 == tokens.len() {
            let sum = hidden.iter().fold(0, |sum: u32, &state| sum.wrapping_add(state));
            tokens.push(sum >> (u32::BITS - VOCABULARY.ilog2()));
        }
    }
    tokens
}
