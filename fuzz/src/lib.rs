//! The fuzz targets. Each is a function that panics if its input shows a fault.
//!
//! Under `--cfg fuzzing`, the binary of the same name hands it to libFuzzer. Built any other way, that
//! binary runs it on the files that it is given.

mod kernel;
mod readers;

use std::path::Path;

use fencepool_testkit::drive;
pub use fencepool_testkit::drive::buffers;
use fencepool_testkit::op::{self, Setup};
pub use kernel::{free_list, notification};
pub use readers::{csv, profiler, rmm, snapshot, viewer};

/// The bits of a setup's flags that [`Setup::decode`] leaves alone.
fn mode(input: &[u8]) -> u8 {
    input.get(3).map_or(0, |flags| flags / 16)
}

/// The range allocator and the fixed pool over an arena, or the algebra of frontiers.
pub fn range(input: &[u8]) {
    if mode(input) >= 12 {
        return drive::frontiers(input);
    }
    let (setup, ops) = op::decode(input, |setup| Setup { faults: mode(input) & 1 != 0, ..setup });
    drive::arena(setup, &ops);
}

/// Pools, queues and buffers on `sim`. The input says whether there are faults and semaphores, since
/// the oracle can ask the most where there are none.
pub fn pool(input: &[u8]) {
    let (faults, semaphores) = (mode(input) & 1 != 0, mode(input) & 2 != 0);
    let (setup, ops) = op::decode(input, |setup| Setup { faults, semaphores, ..setup });
    drive::pool(setup, &ops);
}

/// Runs a target on a file, or on each file of a folder, and returns how many that was.
pub fn replay(target: fn(&[u8]), path: &Path) -> std::io::Result<usize> {
    if path.is_dir() {
        return path.read_dir()?.map(|entry| replay(target, &entry?.path())).sum();
    }
    let input = std::fs::read(path)?;
    let passed = std::panic::catch_unwind(|| target(&input)).is_ok();
    assert!(passed, "{} shows a fault", path.display());
    Ok(1)
}

/// The whole of a target's binary.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut paths = std::env::args_os().skip(1);
            paths.try_for_each(|path| $crate::replay($crate::$name, path.as_ref()).map(drop))
        }
    };
}

#[cfg(test)]
mod the_corpus_passes {
    macro_rules! corpora {
        ($($name:ident)*) => {$(
            #[test]
            fn $name() {
                let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/", stringify!($name));
                assert!(crate::replay(crate::$name, folder.as_ref()).unwrap() > 0);
            }
        )*};
    }

    corpora!(free_list notification range pool buffers csv snapshot profiler rmm viewer);
}
