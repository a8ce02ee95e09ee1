//! The conformance suite, on the backends that need no driver.

use fencepool::Device;
use fencepool::backend::sim::{Pace, Sim};
use fencepool_testkit::conformance;

#[test]
fn host_conforms() {
    let report = conformance::run(&Device::host());
    report.assert_passed();
    assert_eq!(report.skipped(), 0, "{report}");
}

fn sim_conforms(page: Option<u64>) {
    for pace in [Pace::WhenAwaited, Pace::Immediate] {
        let sim = Sim::new();
        sim.set_pace(pace);
        sim.set_page_size(page);
        conformance::run(&Device::new(sim)).assert_passed();
    }
}

#[test]
fn sim_conforms_with_pages() {
    sim_conforms(Some(2 << 20));
}

#[test]
fn sim_conforms_with_slabs() {
    sim_conforms(None);
}

#[test]
fn the_suite_fails_a_device_that_cannot_allocate() {
    let sim = Sim::new();
    sim.set_fault(|_| Some(fencepool::Error::new(fencepool::ErrorKind::Failed, "unplugged")));
    let report = conformance::run_matching(&Device::new(sim), "disjoint");
    assert_eq!(report.failed(), 4);
    assert!(!report.passed() && report.to_string().contains("unplugged"), "{report}");
}
