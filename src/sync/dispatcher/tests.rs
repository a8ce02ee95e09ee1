//! The dispatcher's books, with no thread behind them.

use super::mailbox::Vacancies;
use super::*;

fn work() -> Work {
    Work { run: Box::new(|_| None), blocks: false }
}

#[test]
fn a_closed_job_takes_no_post_and_its_cell_is_reused_once_it_is_out_of_the_inbox() {
    let (mailbox, mut vacancies) = (Mailbox::default(), Vacancies::default());
    let quiet = mailbox.open(&mut vacancies);
    mailbox.close(quiet, &mut vacancies);
    assert!(!mailbox.post(quiet));

    let posted = mailbox.open(&mut vacancies);
    assert!(posted.index == quiet.index && mailbox.post(posted));
    mailbox.close(posted, &mut vacancies);
    assert_ne!(mailbox.open(&mut vacancies).index, posted.index);
    assert_eq!(mailbox.take(&mut vacancies), []);
    assert_eq!(mailbox.open(&mut vacancies).index, posted.index);
}

#[test]
fn a_job_is_due_from_its_post_until_it_starts() {
    let (mailbox, mut schedule) = (Mailbox::default(), Schedule::default());
    let job = schedule.add(work(), &mailbox);
    assert!(!schedule.has_due());
    mailbox.post(job);
    schedule.collect(&mailbox);
    assert!(schedule.has_due());
    assert_eq!(schedule.start().map(|(started, _)| started), Some(job));
    assert!(!schedule.has_due());
}

#[test]
fn a_timer_is_news_only_if_it_is_sooner_than_every_other() {
    let (mailbox, mut schedule) = (Mailbox::default(), Schedule::default());
    let [one, two] = [(); 2].map(|()| schedule.add(work(), &mailbox));
    let timers = [(one, 5), (one, 5), (two, 5), (two, 6), (two, 4)];
    let news = timers.map(|(job, time)| schedule.set_timer(job, Deadline::at(time)));
    assert_eq!((news, schedule.next_timer()), ([true, false, false, false, true], Deadline::at(4)));
}

#[test]
fn idle_threads_stay_counted_and_two_are_kept_while_there_is_a_job_to_watch() {
    let mut state = State { idle: MOST_IDLE, process: std::process::id(), ..State::default() };
    assert!(state.has_spare_thread());
    state.schedule.add(work(), &Mailbox::default());
    state.keep_watch().unwrap();
    assert_eq!((state.idle, state.has_spare_thread()), (MOST_IDLE, false));
    state.idle += 1;
    assert!(state.has_spare_thread());
}
