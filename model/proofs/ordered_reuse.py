"""Freed memory goes only to a queue that is ordered after its work, or to the driver after that.

There are any number of queues, threads, kernels, markers, ranges and bytes. The proof ties what the
library believes (epochs and frontiers) to what the device does (`behind`, `marked` and `done`).
The lines of `Track` are kept by queue, since whichever thread has the queue's lock runs them.
"""

from collections.abc import Callable

from protocol import BOOL, INT, Protocol, State, Term, among, every, given, larger
from z3 import And, DeclareSort, If, Not, Or

Queue, Thread, Work = DeclareSort("Queue"), DeclareSort("Thread"), DeclareSort("Work")
Marker, Range, Byte = DeclareSort("Marker"), DeclareSort("Range"), DeclareSort("Byte")
TRACK, ORDER, ALLOC = "src/queue/track.rs", "src/queue/order.rs", "src/queue/alloc.rs"

# What comes next in closing an epoch, and in a wait.
IDLE, ADVANCE, RECORD, PUBLISH, ENQUEUE, GROW = range(6)
# A marker's state, and a range's.
SPARE, TAKEN, PUBLISHED = range(3)
FREE, RESERVED, LIVE, DROPPED, RETURNED = range(5)


def start(s: State) -> None:
    s.open.fill(lambda q: 1)
    s.completed.fill(lambda q: 0)
    s.marker.fill(lambda m: SPARE)
    s.state.fill(lambda r: FREE)
    for line in (s.closing, s.waiting):
        line.fill(lambda q: IDLE)
    for frontier in (s.known, s.view, s.death):
        frontier.fill(lambda owner, p: 0)
    for relation in (s.behind, s.marked, s.touches, s.former, s.user):
        relation.fill(lambda one, other: False)
    for fact in (s.launched, s.done):
        fact.fill(lambda w: False)


proof = Protocol(
    "ordered_reuse",
    start,
    # The device.
    launched=(Work, BOOL),
    done=(Work, BOOL),
    behind=(Queue, Work, BOOL),  # What the queue is given from now on runs after that work.
    marked=(Marker, Work, BOOL),  # The marker completes after that work.
    touches=(Byte, Work, BOOL),
    # Queues.
    open=(Queue, INT),
    completed=(Queue, INT),
    known=(Queue, Queue, INT),
    closing=(Queue, INT),
    recording=(Queue, Marker),
    waiting=(Queue, INT),
    awaited=(Queue, Marker),
    # A `Closed`, by its marker.
    marker=(Marker, INT),
    timeline=(Marker, Queue),
    epoch=(Marker, INT),
    inherits=(Marker, Queue, INT),
    # A request's queue, and its copy of that queue's frontier.
    asker=(Thread, Queue),
    view=(Thread, Queue, INT),
    # Fragments, reservations and buffers.
    range=(Byte, Range),
    state=(Range, INT),
    death=(Range, Queue, INT),
    home=(Range, Queue),
    cleared=(Range, Queue, BOOL),  # The reservation need not wait for that timeline any more.
    birth=(Range, INT),
    user=(Range, Queue, BOOL),
    # The rest is the proof's bookkeeping.
    since=(Queue, Work, INT),  # The queue's open epoch when it came to be behind that work.
    via=(Byte, Work, Queue),  # The timeline that stands for that work on that byte.
    former=(Byte, Work, BOOL),  # That work was for an earlier owner of the byte.
)

ALLOCATE = " read_known take make_buffer "
RELEASE = " drop note_epoch release "
USE = ALLOCATE + "launch" + RELEASE
CLOSE = " begin_close advance record publish "
WAIT = " begin_wait enqueue_wait grow "

REUSE, RETURN = "a_new_owner_is_ordered_after_the_old", "the_driver_gets_only_what_has_completed"
EARLY_RECORD = proof.bug(
    "event recorded before the epoch advances",
    RETURN,
    "begin_close record" + USE + "advance publish poll prune trim",
)
EARLY_PUBLISH = proof.bug(
    "epoch published before its event is recorded",
    RETURN,
    USE + "begin_close advance publish poll prune trim",
)
OPEN_INHERITED = proof.bug("open epoch inherited", REUSE, CLOSE + USE + WAIT + ALLOCATE)
EARLY_GROWTH = proof.bug(
    "frontier grows before its wait is enqueued", REUSE, USE + CLOSE + "begin_wait grow" + ALLOCATE
)
UNLOCKED_WAIT = proof.bug(
    "a wait falls between a record and its publication",
    REUSE,
    USE + CLOSE + "begin_close advance record" + WAIT + "publish" + WAIT + ALLOCATE,
)
BARE_SPLIT = proof.bug("frontier dropped on split", REUSE, USE + "split" + ALLOCATE)
BARE_MERGE = proof.bug("frontier dropped on merge", REUSE, USE + "merge" + ALLOCATE)
BARE_ROLLBACK = proof.bug(
    "frontier dropped on rollback", REUSE, USE + "take_pending roll_back" + ALLOCATE
)
NO_WAIT = proof.bug("pending memory is taken with no wait", REUSE, USE + "take_pending make_buffer")
BARE_USE = proof.bug("a use is not ordered after the birth", REUSE, USE + ALLOCATE + "use_buffer")
DEATH_AT_BIRTH = proof.bug(
    "a drop frees at the birth", RETURN, ALLOCATE + CLOSE + "launch" + RELEASE + "poll prune trim"
)
EAGER_TRIM = proof.bug("trim ignores pending work", RETURN, USE + "trim")
proof.tour(USE + "split merge take_pending roll_back take_pending" + CLOSE + WAIT + "clear")
proof.tour(USE + CLOSE + "finish poll recycle prune trim commit begin_close fail_close")
proof.tour(ALLOCATE + CLOSE + WAIT + "use_buffer condense launch")


# The device.


@proof.step("src/queue/mod.rs Queue::stream")
def launch(s: State) -> None:
    """A kernel is enqueued, with no lock of ours. It may touch any buffer that the queue uses."""
    q, w, chosen = s.any(Queue), s.any(Work), s.any(Byte, BOOL)
    s.require(Not(s.launched[w]))
    s.launched[w], s.behind[q, w], s.since[q, w] = True, True, s.open[q]

    def is_touched(b: Term, v: Term) -> Term:
        return And(v == w, chosen[b], s.state[s.range[b]] == LIVE, s.user[s.range[b], q])

    s.touches.fill(lambda b, v: Or(s.touches[b, v], is_touched(b, v)))
    s.via.fill(lambda b, v: If(v == w, q, s.via[b, v]))


@proof.step("src/timeline/marker.rs Marker::query")
def finish(s: State) -> None:
    """Work completes. The proof needs no order among completions."""
    w = s.any(Work)
    s.require(s.launched[w])
    s.done[w] = True


# Closing an epoch.


def close(s: State, line: int) -> tuple[Term, Term]:
    q, order = s.any(Queue), (ADVANCE, RECORD, PUBLISH)
    if s.has(EARLY_RECORD):
        order = (RECORD, ADVANCE, PUBLISH)
    if s.has(EARLY_PUBLISH):
        order = (ADVANCE, PUBLISH, RECORD)
    s.move(s.closing, q, line, (IDLE, *order, IDLE))
    return q, s.recording[q]


@proof.step(f"{TRACK} Track::record", f"{TRACK} Track::cover", f"{TRACK} Track::nudge")
def begin_close(s: State) -> None:
    """Takes the queue's lock, and a marker that is new or still shows its last record."""
    (q, _), m = close(s, IDLE), s.any(Marker)
    s.require(s.waiting[q] == IDLE, s.marker[m] == SPARE)
    s.recording[q], s.marker[m], s.timeline[m] = m, TAKEN, q


@proof.step(f"{TRACK} Track::close", "src/timeline/slot.rs Slot::open_next")
def advance(s: State) -> None:
    q, m = close(s, ADVANCE)
    s.epoch[m] = s.open[q]
    s.open[q] += 1


@proof.step(f"{TRACK} Track::close", "src/backend/stream.rs Stream::record")
def record(s: State) -> None:
    q, m = close(s, RECORD)
    s.marked.row(m, lambda w: s.behind[q, w])


@proof.step(f"{TRACK} Track::close")
def publish(s: State) -> None:
    q, m = close(s, PUBLISH)
    s.inherits.row(m, lambda p: s.known[q, p])
    s.marker[m] = PUBLISHED


@proof.step(f"{TRACK} Track::close")
def fail_close(s: State) -> None:
    q = s.any(Queue)
    s.require(s.closing[q] != IDLE)
    s.closing[q] = IDLE


@proof.step(f"{TRACK} Track::poll_locked", f"{TRACK} Track::notify")
def poll(s: State) -> None:
    m = s.any(Marker)
    s.require(s.marker[m] == PUBLISHED, every(Work)(lambda w: given(s.marked[m, w], s.done[w])))
    s.completed[s.timeline[m]] = larger(s.completed[s.timeline[m]], s.epoch[m])


@proof.step(f"{TRACK} State::recycle", f"{TRACK} State::thin")
def recycle(s: State) -> None:
    """Completed or not, so long as nobody refers to it."""
    m = s.any(Marker)
    s.require(s.marker[m] == PUBLISHED)
    s.require(every(Queue)(lambda q: given(s.waiting[q] != IDLE, s.awaited[q] != m)))
    s.marker[m] = SPARE


# Waiting.


def wait(s: State, line: int) -> tuple[Term, Term]:
    q = s.any(Queue)
    order = (GROW, ENQUEUE) if s.has(EARLY_GROWTH) else (ENQUEUE, GROW)
    s.move(s.waiting, q, line, (IDLE, *order, IDLE))
    return q, s.awaited[q]


@proof.step(f"{ORDER} Track::follow", f"{TRACK} Track::wait_at")
def begin_wait(s: State) -> None:
    (q, _), m = wait(s, IDLE), s.any(Marker)
    s.require(Or(s.closing[q] == IDLE, s.has(UNLOCKED_WAIT)), s.marker[m] == PUBLISHED)
    s.awaited[q] = m


@proof.step(f"{ORDER} Track::follow", "src/backend/stream.rs Stream::wait")
def enqueue_wait(s: State) -> None:
    q, m = wait(s, ENQUEUE)
    s.since.row(q, lambda w: If(s.behind[q, w], s.since[q, w], s.open[q]))
    s.behind.row(q, lambda w: Or(s.behind[q, w], s.marked[m, w]))


@proof.step(f"{TRACK} Track::wait_at", "src/timeline/known.rs Known::grow")
def grow(s: State) -> None:
    q, m = wait(s, GROW)
    p = s.timeline[m]
    s.known.row(q, lambda other: larger(s.known[q, other], s.inherits[m, other]))
    s.known[q, p] = larger(s.known[q, p], s.open[p] if s.has(OPEN_INHERITED) else s.epoch[m])


@proof.step("src/timeline/table.rs Table::condense")
def condense(s: State) -> None:
    s.known[s.any(Queue), s.any(Queue)] = 0


# Allocating.


def a_range(s: State, state: int, then: int) -> Term:
    r = s.any(Range)
    s.move(s.state, r, state, (state, then))
    return r


def is_after(s: State, q: Term, p: Term, epoch: Term, known: Term) -> Term:
    return Or(p == q, epoch <= known, epoch <= s.completed[p])


@proof.step(f"{ALLOC} Queue::attempt", "src/timeline/known.rs Known::get")
def read_known(s: State) -> None:
    t, q = s.any(Thread), s.any(Queue)
    s.asker[t] = q
    s.view.row(t, lambda p: s.known[q, p])


@proof.step(
    "src/timeline/reach.rs Reach::covers",
    "src/range/search.rs Ranges::is_usable",
    "src/range/carve.rs Ranges::claim",
)
def take(s: State) -> None:
    """A claim of several fragments, or of part of one, is splits and merges and then this."""
    t, r = s.any(Thread), a_range(s, FREE, RESERVED)
    s.require(every(Queue)(lambda p: is_after(s, s.asker[t], p, s.death[r, p], s.view[t, p])))
    s.home[r] = s.asker[t]
    s.cleared.row(r, lambda p: True)


@proof.step("src/timeline/reach.rs Reach::waiting", f"{ALLOC} Queue::try_reserve")
def take_pending(s: State) -> None:
    r = a_range(s, FREE, RESERVED)
    s.home[r] = s.any(Queue)
    s.cleared.row(r, lambda p: Or(s.death[r, p] == 0, s.has(NO_WAIT)))


@proof.step(f"{ORDER} Queue::try_order_after", f"{ORDER} Queue::is_after")
def clear(s: State) -> None:
    """One turn of the loop. A wait for the epoch that `cover` gives makes `is_after` hold."""
    r, p = a_range(s, RESERVED, RESERVED), s.any(Queue)
    s.require(Not(s.cleared[r, p]))
    s.require(is_after(s, s.home[r], p, s.death[r, p], s.known[s.home[r], p]))
    s.cleared[r, p] = True


@proof.step("src/pool/reservation.rs Reservation::drop")
def roll_back(s: State) -> None:
    r = a_range(s, RESERVED, FREE)
    if s.has(BARE_ROLLBACK):
        s.death.row(r, lambda p: 0)


@proof.step(f"{ALLOC} Queue::buffer_of")
def make_buffer(s: State) -> None:
    """The old frontier is forgotten: the open epoch of the new home stands for it."""
    r = a_range(s, RESERVED, LIVE)
    q = s.home[r]
    s.require(every(Queue)(lambda p: s.cleared[r, p]))
    s.birth[r], s.user[r, q] = s.open[q], True
    s.death.row(r, lambda p: 0)
    s.via.fill(lambda b, w: If(s.range[b] == r, q, s.via[b, w]))
    s.former.fill(lambda b, w: If(s.range[b] == r, s.touches[b, w], s.former[b, w]))


@proof.step(f"{ORDER} Queue::use_buffer", "src/buffer/shared.rs Uses::add_user")
def use_buffer(s: State) -> None:
    r, q = a_range(s, LIVE, LIVE), s.any(Queue)
    s.require(Not(s.user[r, q]))
    if not s.has(BARE_USE):
        s.require(is_after(s, q, s.home[r], s.birth[r], s.known[q, s.home[r]]))
    s.user[r, q] = True


# Freeing.


@proof.step("src/buffer/mod.rs Buffer::drop", "src/buffer/shared.rs Shared::drop")
def drop(s: State) -> None:
    a_range(s, LIVE, DROPPED)


@proof.step("src/buffer/shared.rs Shared::until_now", "src/timeline/slot.rs Slot::until_now")
def note_epoch(s: State) -> None:
    """Reads one user's open epoch, with no lock."""
    r, q = a_range(s, DROPPED, DROPPED), s.any(Queue)
    s.require(s.user[r, q])
    s.death[r, q], s.user[r, q] = s.birth[r] if s.has(DEATH_AT_BIRTH) else s.open[q], False


@proof.step("src/range/release.rs Ranges::release", "src/range/steady.rs Ranges::release_own")
def release(s: State) -> None:
    r = a_range(s, DROPPED, FREE)
    s.require(every(Queue)(lambda q: Not(s.user[r, q])))


@proof.step("src/range/carve.rs Ranges::split")
def split(s: State) -> None:
    r, upper, chosen = a_range(s, FREE, FREE), a_range(s, FREE, FREE), s.any(Byte, BOOL)
    s.require(upper != r, every(Byte)(lambda b: s.range[b] != upper))
    s.range.fill(lambda b: If(And(s.range[b] == r, chosen[b]), upper, s.range[b]))
    s.death.row(upper, lambda p: 0 if s.has(BARE_SPLIT) else s.death[r, p])


@proof.step(
    "src/range/carve.rs Ranges::birth",
    "src/range/sweep.rs Ranges::fuse",
    "src/range/release.rs Ranges::file_pending",
)
def merge(s: State) -> None:
    r, other = a_range(s, FREE, FREE), a_range(s, FREE, FREE)
    s.require(other != r)
    s.range.fill(lambda b: If(s.range[b] == other, r, s.range[b]))
    if not s.has(BARE_MERGE):
        s.death.row(r, lambda p: larger(s.death[r, p], s.death[other, p]))


@proof.step("src/range/release.rs Ranges::refile", "src/timeline/progress.rs Progress::prune")
def prune(s: State) -> None:
    r, p = a_range(s, FREE, FREE), s.any(Queue)
    s.require(s.death[r, p] <= s.completed[p])
    s.death[r, p] = 0


@proof.step("src/range/pages.rs Ranges::idle", "src/range/pages.rs Ranges::withdraw")
def trim(s: State) -> None:
    r = a_range(s, FREE, RETURNED)
    if not s.has(EAGER_TRIM):
        s.require(every(Queue)(lambda p: s.death[r, p] == 0))


@proof.step("src/range/release.rs Ranges::add_fresh")
def commit(s: State) -> None:
    a_range(s, RETURNED, FREE)


# Invariants.


@proof.promise
def a_new_owner_is_ordered_after_the_old(s: State) -> Term:
    """Each queue that may use a buffer runs after all unfinished work of its earlier owners."""
    return every(Byte, Work, Queue)(
        lambda b, w, q: given(
            s.state[s.range[b]] == LIVE,
            s.user[s.range[b], q],
            s.former[b, w],
            Or(s.done[w], s.behind[q, w]),
        )
    )


@proof.promise
def the_driver_gets_only_what_has_completed(s: State) -> Term:
    return every(Byte, Work)(
        lambda b, w: given(s.state[s.range[b]] == RETURNED, s.touches[b, w], s.done[w])
    )


def stands_for(s: State, p: Term, epoch: Term, w: Term) -> Term:
    """The point `epoch` of `p` comes after `w`."""
    return And(s.behind[p, w], s.since[p, w] <= epoch)


def is_sound(s: State, p: Term, epoch: Term, follows: Callable[[Term], Term]) -> Term:
    """The epoch is closed, so it gains no more work, and `follows` holds of all that it has."""
    return And(
        epoch < s.open[p], every(Work)(lambda w: given(stands_for(s, p, epoch, w), follows(w)))
    )


@proof.lemma
def work_belongs_to_epochs(s: State) -> Term:
    return And(
        every(Queue)(lambda q: s.open[q] > 0),
        every(Queue, Work)(
            lambda q, w: given(
                s.behind[q, w], And(s.launched[w], s.since[q, w] > 0, s.since[q, w] <= s.open[q])
            )
        ),
        every(Marker, Work)(lambda m, w: given(s.marked[m, w], s.launched[w])),
        every(Byte, Work)(lambda b, w: given(s.touches[b, w], s.launched[w])),
    )


@proof.lemma
def completed_epochs_are_done(s: State) -> Term:
    return every(Queue)(lambda p: is_sound(s, p, s.completed[p], lambda w: s.done[w]))


@proof.lemma
def frontiers_are_true(s: State) -> Term:
    return And(
        every(Queue, Queue)(lambda q, p: is_sound(s, p, s.known[q, p], lambda w: s.behind[q, w])),
        every(Thread, Queue)(
            lambda t, p: is_sound(s, p, s.view[t, p], lambda w: s.behind[s.asker[t], w])
        ),
    )


@proof.lemma
def published_markers_are_true(s: State) -> Term:
    return every(Marker, Queue)(
        lambda m, p: given(
            s.marker[m] == PUBLISHED,
            And(
                is_sound(s, s.timeline[m], s.epoch[m], lambda w: s.marked[m, w]),
                is_sound(s, p, s.inherits[m, p], lambda w: s.marked[m, w]),
            ),
        )
    )


@proof.lemma
def a_close_is_on_its_way(s: State) -> Term:
    def holds(q: Term, p: Term) -> Term:
        m, line = s.recording[q], s.closing[q]
        recorded = And(
            is_sound(s, q, s.epoch[m], lambda w: s.marked[m, w]),
            is_sound(s, p, s.known[q, p], lambda w: s.marked[m, w]),
        )
        return And(
            given(
                line != IDLE, And(s.waiting[q] == IDLE, s.marker[m] == TAKEN, s.timeline[m] == q)
            ),
            given(line == RECORD, s.epoch[m] < s.open[q]),
            given(line == PUBLISH, recorded),
        )

    return every(Queue, Queue)(holds)


@proof.lemma
def a_wait_is_on_its_way(s: State) -> Term:
    return every(Queue, Work)(
        lambda q, w: And(
            given(s.waiting[q] != IDLE, s.marker[s.awaited[q]] == PUBLISHED),
            given(s.waiting[q] == GROW, s.marked[s.awaited[q], w], s.behind[q, w]),
        )
    )


@proof.lemma
def a_death_frontier_covers_all_work(s: State) -> Term:
    """Unfinished work on a byte is ahead of a point of its frontier, or of a user's next."""

    def holds(b: Term, w: Term) -> Term:
        r, p = s.range[b], s.via[b, w]
        is_covered = Or(And(s.user[r, p], s.behind[p, w]), stands_for(s, p, s.death[r, p], w))
        is_cleared = And(s.state[r] == RESERVED, s.cleared[r, p])
        return given(
            s.touches[b, w],
            Not(s.done[w]),
            And(is_covered, given(is_cleared, s.behind[s.home[r], w])),
        )

    return And(
        every(Byte, Work)(holds),
        every(Range, Queue)(lambda r, q: given(s.user[r, q], among(s.state[r], LIVE, DROPPED))),
    )


@proof.lemma
def a_birth_covers_earlier_owners(s: State) -> Term:
    def holds(b: Term, w: Term) -> Term:
        r = s.range[b]
        is_covered = Or(s.done[w], stands_for(s, s.home[r], s.birth[r], w))
        return given(s.state[r] == LIVE, s.former[b, w], is_covered)

    return every(Byte, Work)(holds)
