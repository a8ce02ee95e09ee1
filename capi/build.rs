//! Names the shared library as `install` does.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        let major = env!("CARGO_PKG_VERSION_MAJOR");
        // The library's threads may outlive a `dlclose`, so it is never unloaded.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfencepool.so.{major},-z,nodelete");
    }
}
