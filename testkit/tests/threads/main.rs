//! Tests on real threads, which need Linux's signals.
#![cfg(target_os = "linux")]

#[cfg(target_arch = "x86_64")]
mod parked;
mod stress;
