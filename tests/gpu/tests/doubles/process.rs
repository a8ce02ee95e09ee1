//! What takes a process of its own: exit, fork, and a driver that is missing or too old.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::gpu::CudaQueue;
use fencepool::{Deadline, ErrorKind, Queue};

use crate::rig::{MIB, Rig, Vendor, finish};

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(child: i32, status: *mut i32, options: i32) -> i32;
    safe fn _exit(status: i32) -> !;
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

const CHILD: &str = "FENCEPOOL_TEST_CHILD";

/// Runs the calling test again in a new process, where this returns `None`.
fn rerun(prepare: impl FnOnce(&mut Command)) -> Option<Output> {
    if env::var_os(CHILD).is_some() {
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "");
    prepare(&mut command);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(output)
}

fn doubles() -> PathBuf {
    let folders = env::var_os("LD_LIBRARY_PATH").unwrap();
    env::split_paths(&folders).find(|folder| folder.join("libcuda.so").exists()).unwrap()
}

fn printed(output: &Output, text: &str) {
    let all = String::from_utf8_lossy(&output.stdout);
    assert!(all.contains(text), "{all}");
}

fn exit_with_frees_pending(vendor: Vendor) {
    static LEFT: std::sync::Mutex<Option<Queue>> = std::sync::Mutex::new(None);
    /// Registered first, so it runs after the driver's own teardown.
    extern "C" fn late() {
        let queue = LEFT.lock().unwrap().take().unwrap();
        println!("late: {}", queue.alloc(64 * MIB).unwrap_err());
    }
    if let Some(output) = rerun(|_| ()) {
        return printed(&output, "late: the process is exiting");
    }
    atexit(late);
    let rig = Rig::new(vendor);
    let pool = rig.pool(0).build().unwrap();
    let (queue, gone) = (pool.queue().unwrap(), pool.queue().unwrap());
    let _stalls = [&queue, &gone].map(|queue| rig.stall(queue.stream()));
    drop((queue.alloc(MIB).unwrap(), gone.alloc(MIB).unwrap()));
    // This sets the monitor polling.
    drop((gone, pool));
    *LEFT.lock().unwrap() = Some(queue);
    std::process::exit(0);
}

#[test]
fn cuda_exits_cleanly_with_frees_pending() {
    exit_with_frees_pending(Vendor::Cuda);
}

#[test]
fn hip_exits_cleanly_with_frees_pending() {
    exit_with_frees_pending(Vendor::Hip);
}

/// The double aborts a child that calls it.
fn fork_with_frees_pending(vendor: Vendor) {
    if let Some(output) = rerun(|_| ()) {
        return printed(&output, "1 passed");
    }
    let rig = Rig::new(vendor);
    let pool = rig.pool(0).build().unwrap();
    let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
    let typed = CudaQueue::new(&pool).ok();
    let stall = rig.stall(a.stream());
    let live = a.alloc(MIB).unwrap();
    drop(a.alloc(MIB).unwrap());
    // SAFETY: no other thread is inside the library, and the child ends with `_exit`.
    let child = unsafe { fork() };
    if child == 0 {
        let errors = [
            b.alloc(64 * MIB).err(),
            a.synchronize(Deadline::NEVER).err(),
            pool.queue().err(),
            rig.pick(Cuda::new(0).err(), Hip::new(0).err()),
            typed.as_ref().map_or(b.record().err(), |typed| typed.alloc_zeros::<u8>(1).err()),
        ];
        eprintln!("{errors:?}");
        let clear = errors
            .iter()
            .all(|error| error.as_ref().is_some_and(|e| e.to_string().contains("fork")));
        drop((live, a, b, typed, pool));
        _exit(i32::from(!clear));
    }
    let mut status = -1;
    // SAFETY: `status` has room for the result.
    unsafe { waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
    drop((stall, live));
    finish(&a);
}

#[test]
fn cuda_gives_a_forked_child_a_clear_error() {
    fork_with_frees_pending(Vendor::Cuda);
}

#[test]
fn hip_gives_a_forked_child_a_clear_error() {
    fork_with_frees_pending(Vendor::Hip);
}

#[test]
fn a_library_that_lacks_a_function_is_an_error_that_names_it() {
    let prepare = |command: &mut Command| {
        // Each double stands in for a driver of the other vendor, and so has none of its functions.
        let doubles = doubles();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("swapped");
        fs::create_dir_all(&folder).unwrap();
        fs::copy(doubles.join("libamdhip64.so"), folder.join("libcuda.so.1")).unwrap();
        command.env("LD_LIBRARY_PATH", folder);
        command.env("FENCEPOOL_HIP_LIBRARY", doubles.join("libcuda.so"));
    };
    if let Some(output) = rerun(prepare) {
        printed(&output, "libcuda.so.1 has no cuInit");
        return printed(&output, "has no hipInit");
    }
    for error in [Cuda::new(0).unwrap_err(), Hip::new(0).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        println!("{error}");
    }
}

#[test]
fn a_driver_with_no_device_is_an_error_that_names_the_library() {
    const NO_DEVICE: i32 = 100;
    if let Some(output) = rerun(|_| ()) {
        printed(
            &output,
            "libcuda.so.1 has no device to offer: cuInit failed: CUDA_ERROR_NO_DEVICE",
        );
        return printed(&output, "libamdhip64.so has no device to offer: hipInit failed");
    }
    for vendor in [Vendor::Cuda, Vendor::Hip] {
        let rig = Rig::new(vendor);
        rig.fail("Init", 0, NO_DEVICE);
        let error = match vendor {
            Vendor::Cuda => Cuda::new(0).unwrap_err(),
            Vendor::Hip => Hip::new(0).unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        println!("{error}");
    }
}

#[test]
fn the_toolkits_stub_is_passed_over_or_named() {
    let prepare = |command: &mut Command| {
        let path = env::join_paths([doubles().join("stubs"), doubles()]).unwrap();
        command.env("LD_LIBRARY_PATH", path);
    };
    if let Some(output) = rerun(prepare) {
        return printed(&output, "libcuda.so is the CUDA toolkit's stub, and not the driver: take");
    }
    println!("{}", Cuda::new(0).unwrap_err());
    let queue = fencepool::Device::new(Cuda::without_cudarc(0).unwrap()).queue().unwrap();
    crate::rig::write(&queue, queue.alloc(MIB).unwrap().address(), 1);
    finish(&queue);
    assert!(CudaQueue::new(queue.pool()).unwrap_err().to_string().contains("stub"));
}

/// cudarc refuses to build if it asks an nvcc that is newer than it knows, and with an old one it
/// declares too little. So this builds afresh, and shows that no nvcc is asked.
#[test]
fn the_c_library_builds_whichever_nvcc_is_on_the_path() {
    use std::os::unix::fs::PermissionsExt;

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nvcc");
    fs::create_dir_all(&folder).unwrap();
    let (nvcc, asked) = (folder.join("nvcc"), folder.join("nvcc.asked"));
    let _ = fs::remove_file(&asked);
    let version = "echo; echo; echo; echo 'Cuda compilation tools, release 13.5, V13.5.1'";
    fs::write(&nvcc, format!("#!/bin/sh\ntouch \"$0.asked\"\n{version}\n")).unwrap();
    fs::set_permissions(&nvcc, fs::Permissions::from_mode(0o755)).unwrap();
    let path = env::var_os("PATH").unwrap();
    let path =
        env::join_paths([folder.clone()].into_iter().chain(env::split_paths(&path))).unwrap();
    let built = Command::new(env!("CARGO"))
        .args(["check", "--quiet", "--package", "fencepool-capi", "--target-dir"])
        .arg(folder.join("target"))
        .env("PATH", path)
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    assert!(!asked.exists());
}
