//! A backend whose driver is missing. With a driver, they are tested under tests/gpu/.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "hip"))]

use std::process::Command;

use crate::support::{Folder, HEADER};

#[test]
fn a_missing_driver_exits_2_and_names_its_library() {
    let folder = Folder::with(HEADER);
    // The loader stops at the first file of a name, so these hide a driver that the machine has.
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(folder.path(name), "").unwrap();
    }
    for (backend, library) in [("cuda", "libcuda.so"), ("hip", "libamdhip64.so")] {
        let output = Command::new(env!("CARGO_BIN_EXE_fencepool"))
            .args(["replay", "--backend", backend])
            .arg(folder.path("t"))
            .env("LD_LIBRARY_PATH", folder.path(""))
            .env("FENCEPOOL_HIP_LIBRARY", folder.path("libamdhip64.so"))
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(message.contains(library) && message.contains("cannot be loaded"), "{message}");
    }
}
