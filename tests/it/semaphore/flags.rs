//! Who may wait and signal.

use fencepool::{Compatibility, Timepoints};

use super::*;

#[test]
fn every_set_of_flags_survives_being_printed_and_parsed() -> Result<()> {
    for flags in (0..16).map(|bits| Compatibility::from_bits(bits).unwrap()) {
        assert_eq!(flags.to_string().parse::<Compatibility>()?, flags);
    }
    Ok(())
}

#[test]
fn flags_print_with_the_fewest_names() -> Result<()> {
    for (text, printed) in [
        ("", ""),
        (" DEVICE_WAIT | HOST_SIGNAL ", "HOST_SIGNAL|DEVICE_WAIT"),
        ("HOST_WAIT|HOST_SIGNAL", "HOST_ONLY"),
        ("DEVICE_SIGNAL|DEVICE_WAIT|HOST_WAIT", "HOST_WAIT|DEVICE_ONLY"),
        ("HOST_ONLY|DEVICE_ONLY|HOST_WAIT", "ALL"),
    ] {
        assert_eq!(text.parse::<Compatibility>()?.to_string(), printed);
    }
    Ok(())
}

#[test]
fn an_unknown_flag_is_named() {
    for (text, name) in [("ALL|HOST", "HOST"), ("all", "all"), ("ALL|", ""), ("0x1", "0x1")] {
        let cause = format!("unknown compatibility flag {name:?}");
        assert_invalid(text.parse::<Compatibility>(), &cause);
    }
}

#[test]
fn each_call_needs_its_own_flag_and_no_other() -> Result<()> {
    type Use = fn(&Semaphore, &Queue) -> Result<()>;
    let uses: &[(Compatibility, Use)] = &[
        (Compatibility::HOST_WAIT, |it, _| it.at(0).wait(Deadline::NOW)),
        (Compatibility::HOST_WAIT, |it, _| it.at(0).begin_wait(Deadline::NOW).block()),
        (Compatibility::HOST_WAIT, |it, _| it.at(0).on_reached(Deadline::NOW, drop).map(drop)),
        (Compatibility::HOST_WAIT, |it, _| Timepoints::from([it.at(0)]).wait_all(Deadline::NOW)),
        #[cfg(target_os = "linux")]
        (Compatibility::HOST_WAIT, |it, _| it.at(0).export_fd().map(drop)),
        (Compatibility::HOST_SIGNAL, |it, _| it.signal(1)),
        (Compatibility::HOST_SIGNAL, |it, _| Timepoints::from([it.at(1)]).signal()),
        #[cfg(target_os = "linux")]
        (Compatibility::HOST_SIGNAL, |it, _| {
            it.import_fd(1, Semaphore::new(0)?.at(0).export_fd()?)
        }),
        (Compatibility::DEVICE_WAIT, |it, queue| queue.wait_for(&it.at(0))),
        (Compatibility::DEVICE_WAIT, |it, _| it.at(0).marker().map(drop)),
        (Compatibility::DEVICE_SIGNAL, |it, queue| queue.signal(&it.at(1))),
        (Compatibility::DEVICE_SIGNAL, |it, queue| it.import_marker(1, recorded(queue)?)),
    ];
    let (_, _, [queue]) = simulated();
    for &(flag, call) in uses {
        call(&Semaphore::with_compatibility(0, flag)?, &queue)?;
        let others = Compatibility::ALL - flag;
        let semaphore = Semaphore::with_compatibility(0, others)?;
        let cause = format!("needs {flag}; the semaphore has {others}");
        assert_invalid(call(&semaphore, &queue), &cause);
        assert_eq!((semaphore.query()?, semaphore.compatibility()), (0, others));
    }
    assert_eq!(Semaphore::new(0)?.compatibility(), Compatibility::ALL);
    Ok(())
}

#[test]
fn a_semaphore_of_a_device_admits_only_its_queues() -> Result<()> {
    let (device, stranger) = (Device::host(), Device::host().queue()?);
    let [listed, other] = [device.queue()?, Pool::builder(&device).build()?.queue()?];
    let for_all = device.semaphore(3, Compatibility::ALL, &[])?;
    let for_one = device.semaphore(3, Compatibility::DEVICE_ONLY, &[&listed])?;
    assert_eq!((for_one.query()?, for_one.compatibility()), (3, Compatibility::DEVICE_ONLY));
    assert_invalid(stranger.wait_for(&for_all.at(3)), "not on the semaphore's device");
    assert_invalid(other.signal(&for_one.at(4)), "not one of those");
    assert_invalid(device.semaphore(0, Compatibility::ALL, &[&stranger]), "semaphore's device");
    other.signal(&for_all.at(4))?;
    listed.signal(&for_one.at(4))
}
