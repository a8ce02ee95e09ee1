"""The pool never holds more than its budget, while any number of threads grow, trim and change it.

The driver may refuse any call, and may stop part of the way through a run of pages.
"""

from protocol import BOOL, INT, Protocol, State, Term, every, given
from z3 import And, DeclareSort, If, Not, Or

Thread = DeclareSort("Thread")
BUDGET, BACKING = "src/pool/backed/budget.rs", "src/pool/backed/backing.rs"

# What a thread is in the middle of.
NOTHING, WEIGHED, CHARGED, NEW_LIMIT = range(4)


def start(s: State) -> None:
    s.require(s.limit >= 0)
    s.committed, s.held, s.locked = 0, 0, False
    s.guard.fill(lambda t: False)
    s.line.fill(lambda t: NOTHING)
    for table in (s.unconfirmed, s.obtained, s.returned):
        table.fill(lambda t: 0)


proof = Protocol(
    "budget",
    start,
    limit=(INT,),
    committed=(INT,),
    locked=(BOOL,),
    guard=(Thread, BOOL),  # It has the ledger's `MutexGuard`.
    line=(Thread, INT),
    bytes=(Thread, INT),  # What it is about to charge, or to make the limit.
    unconfirmed=(Thread, INT),  # That of its `Charge`.
    obtained=(Thread, INT),  # From the driver, and not yet confirmed.
    returned=(Thread, INT),  # To the driver, and not yet refunded.
    held=(INT,),  # What the driver has given and not got back.
    # The proof's bookkeeping.
    holder=(Thread,),
)

GROW = " weigh charge obtain confirm drop_charge "

CHECK_THEN_ADD = proof.bug(
    "budget checked and then added",
    "within_budget",
    "lock weigh unlock lock" + GROW + "unlock lock charge obtain",
)
EARLY_REFUND = proof.bug(
    "refunded though the driver refused",
    "within_budget",
    "lock" + GROW + "give_back refund weigh charge obtain",
)
LOW_LIMIT = proof.bug(
    "limit lowered below what is held", "within_budget", "lock" + GROW + "weigh_limit set_limit"
)
NO_REFUND = proof.bug(
    "decommit not counted", "the_ledger_is_exact", "lock" + GROW + "give_back refund unlock"
)
NO_ROLLBACK = proof.bug(
    "a failed growth stays charged", "the_ledger_is_exact", "lock weigh charge drop_charge unlock"
)
TWO_ROLLBACKS = proof.bug(
    "a charge is rolled back whole after a refund",
    "the_ledger_does_not_underflow",
    "lock weigh charge obtain confirm give_back refund drop_charge",
)
proof.tour(
    "lock weigh charge obtain confirm obtain undo confirm refund give_back refund drop_charge "
    "unlock lock weigh charge obtain discard drop_charge weigh_limit set_limit unlock"
)


def holder(s: State) -> Term:
    t = s.any(Thread)
    s.require(s.guard[t])
    return t


def some(s: State, most: Term) -> Term:
    size = s.any(INT)
    s.require(size > 0, size <= most)
    return size


@proof.step(f"{BUDGET} Budget::ledger")
def lock(s: State) -> None:
    t = s.any(Thread)
    s.require(Not(s.locked))
    s.locked, s.guard[t], s.holder = True, True, t


@proof.step(f"{BUDGET} Budget::ledger")
def unlock(s: State) -> None:
    """The guard is dropped. A `Charge` borrows it, and so has gone first."""
    t = holder(s)
    s.require(Or(s.line[t] == NOTHING, And(s.has(CHECK_THEN_ADD), s.line[t] == WEIGHED)))
    s.require(s.returned[t] == 0)
    s.locked, s.guard[t] = False, False


@proof.step(f"{BUDGET} Ledger::charge", f"{BUDGET} Ledger::headroom")
def weigh(s: State) -> None:
    t = holder(s)
    s.require(s.returned[t] == 0)
    s.move(s.line, t, NOTHING, (NOTHING, WEIGHED))
    s.bytes[t] = s.any(INT)
    s.require(s.bytes[t] >= 0, s.bytes[t] <= s.limit - s.committed)


@proof.step(f"{BUDGET} Ledger::charge", f"{BACKING} Backing::charge")
def charge(s: State) -> None:
    t = holder(s)
    s.move(s.line, t, WEIGHED, (WEIGHED, CHARGED))
    s.committed += s.bytes[t]
    s.unconfirmed[t] = s.bytes[t]


@proof.step(f"{BACKING} Backing::add_slab", f"{BACKING} Backing::commit")
def obtain(s: State) -> None:
    """The driver gives a slab, or one more page of a run."""
    t = holder(s)
    s.require(s.line[t] == CHARGED, s.returned[t] == 0)
    size = some(s, s.unconfirmed[t] - s.obtained[t])
    s.held += size
    s.obtained[t] += size


@proof.step("src/backend/memory.rs Unfinished::after")
def undo(s: State) -> None:
    """A run has failed, and the backend takes back one of its pages."""
    t = holder(s)
    size = some(s, s.obtained[t] - s.returned[t])
    s.held -= size
    s.returned[t] += size


@proof.step(f"{BUDGET} Charge::confirm")
def confirm(s: State) -> None:
    t = holder(s)
    s.require(s.line[t] == CHARGED)
    s.unconfirmed[t] -= s.obtained[t]
    s.obtained[t] = 0


@proof.step(f"{BACKING} Backing::add_slab", f"{BACKING} Backing::enrol")
def discard(s: State) -> None:
    """A new slab cannot be put to use. The driver is assumed to take it back."""
    t = holder(s)
    s.require(s.obtained[t] > 0, s.returned[t] == 0)
    s.held -= s.obtained[t]
    s.obtained[t] = 0


@proof.step(f"{BUDGET} Charge::drop")
def drop_charge(s: State) -> None:
    t = holder(s)
    s.require(s.obtained[t] == 0, s.returned[t] == 0)
    s.move(s.line, t, CHARGED, (CHARGED, NOTHING))
    if not s.has(NO_ROLLBACK):
        s.committed -= s.bytes[t] if s.has(TWO_ROLLBACKS) else s.unconfirmed[t]
    s.unconfirmed[t] = 0


@proof.step(f"{BACKING} Backing::remove_slab", f"{BACKING} Backing::decommit")
def give_back(s: State) -> None:
    """In a trim, or under a charge whose growth is being undone. The driver may refuse."""
    t, is_refused = holder(s), s.any(BOOL)
    s.require(Or(s.line[t] == NOTHING, s.line[t] == CHARGED))
    s.require(s.obtained[t] == 0, s.returned[t] == 0)
    size = some(s, s.held)
    s.held -= If(is_refused, 0, size)
    s.returned[t] = size if s.has(EARLY_REFUND) else If(is_refused, 0, size)


@proof.step(f"{BUDGET} Ledger::refund")
def refund(s: State) -> None:
    t = holder(s)
    s.require(s.obtained[t] == 0)
    size = some(s, s.returned[t])
    s.returned[t] -= size
    if not s.has(NO_REFUND):
        s.committed -= size


@proof.step("src/pool/backed/handle.rs Pool::set_budget")
def weigh_limit(s: State) -> None:
    t = holder(s)
    s.require(s.returned[t] == 0)
    s.move(s.line, t, NOTHING, (NOTHING, NEW_LIMIT))
    s.bytes[t] = s.any(INT)
    s.require(s.bytes[t] >= (0 if s.has(LOW_LIMIT) else s.committed))


@proof.step(f"{BUDGET} Budget::set_limit")
def set_limit(s: State) -> None:
    t = holder(s)
    s.move(s.line, t, NEW_LIMIT, (NEW_LIMIT, NOTHING))
    s.limit = s.bytes[t]


@proof.promise
def within_budget(s: State) -> Term:
    """At every instant, also during a call to the driver."""
    return s.held <= s.limit


@proof.promise
def the_ledger_is_exact(s: State) -> Term:
    return given(Not(s.locked), s.committed == s.held)


@proof.promise
def the_ledger_does_not_underflow(s: State) -> Term:
    """Neither `committed` nor the headroom is ever negative."""
    return And(s.committed >= 0, s.committed <= s.limit)


@proof.lemma
def only_the_holder_is_busy(s: State) -> Term:
    return every(Thread)(
        lambda t: And(
            s.guard[t] == And(s.locked, s.holder == t),
            given(Not(s.guard[t]), And(s.line[t] == NOTHING, s.returned[t] == 0)),
            given(s.line[t] != CHARGED, s.unconfirmed[t] == 0),
            s.returned[t] >= 0,
            s.obtained[t] >= 0,
            s.obtained[t] <= s.unconfirmed[t],
        )
    )


@proof.lemma
def the_holder_accounts_for_the_difference(s: State) -> Term:
    t = s.holder
    return And(
        s.committed == s.held + s.unconfirmed[t] - s.obtained[t] + s.returned[t],
        s.held >= 0,
        s.held + s.returned[t] >= s.obtained[t],
        given(s.line[t] == WEIGHED, And(s.bytes[t] >= 0, s.committed + s.bytes[t] <= s.limit)),
        given(s.line[t] == NEW_LIMIT, s.committed <= s.bytes[t]),
    )
