//! A card's pool, which keeps tensors of different sizes on different pages.
//!
//! A full card is served by moving whole free pages, so what it loses is the rest of each page that a
//! tensor partly fills. In one heap, small tensors that live long, such as a KV cache, settle in the
//! gaps between large ones that do not, and are left with a page each.

use fencepool::{Device, Member, Pool, Result};

use super::card::Settings;

/// Under a GPU's page, a tensor always shares one.
const LARGE: u64 = 2 << 20;
/// Tokens, scalars and statistics, of which a page holds dozens and which one of them can keep.
const TINY: u64 = 64 << 10;
/// The two smaller classes leave up to a page each unused, which is under 2% of this budget.
const LEAST_BUDGET: u64 = 256 << 20;

pub fn pool(device: &Device, settings: &Settings) -> Result<Pool> {
    let builder = Pool::builder(device).timeout(settings.timeout);
    // Slabs do not move, so classes would only strand more of them.
    if settings.slabs || settings.budget < LEAST_BUDGET {
        return builder.budget(settings.budget).build();
    }
    // The large class is first, since `reserve` commits to the first member.
    let classes = [LARGE..u64::MAX, TINY..LARGE, 0..TINY].map(|sizes| Member::heap().sizes(sizes));
    let pool = classes.into_iter().fold(builder, |builder, class| builder.member(class)).build()?;
    // A heap that is built with a budget places by age, and leaves more gaps in a KV cache. Set
    // afterwards, a budget acts as a memory fraction or a smaller card does.
    pool.set_budget(settings.budget)?;
    Ok(pool)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use fencepool::backend::sim::Sim;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn pool_of(budget: u64) -> Pool {
        let settings = Settings { budget, timeout: Duration::ZERO, slabs: false };
        pool(&Device::new(Sim::new()), &settings).unwrap()
    }

    #[test]
    fn small_tensors_among_large_ones_keep_only_the_pages_that_they_fill() {
        let queue = pool_of(LEAST_BUDGET).queue().unwrap();
        let layer = |_| [MIB / 4, 512, 5 * MIB].map(|size| queue.alloc(size).unwrap());
        let layers: Vec<_> = (0..32).map(layer).collect();
        let _kept: Vec<_> = layers.into_iter().map(|[cache, token, _]| (cache, token)).collect();
        queue.record().unwrap();
        // The caches fill four pages, and the tokens lie in one.
        let _rest = queue.alloc(LEAST_BUDGET - 10 * MIB).unwrap();
        assert_eq!(queue.pool().stats().peak_committed_bytes, LEAST_BUDGET);
    }

    #[test]
    fn a_small_budget_loses_no_page_to_a_class() {
        let queue = pool_of(4 * MIB).queue().unwrap();
        let _all = [512, MIB - 512, 3 * MIB].map(|size| queue.alloc(size).unwrap());
        assert_eq!(queue.pool().stats().committed_bytes, 4 * MIB);
    }
}
