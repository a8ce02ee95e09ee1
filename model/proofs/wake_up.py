"""No lost wake-up, for any number of waiters and signallers on one notification.

The condition is left open: a check may find anything, and any change may be the one that a waiter
needs. A thread that signals during its own check is a waiter and a signaller.
"""

from protocol import BOOL, INT, Protocol, State, Term, among, every, given, plus
from z3 import And, DeclareSort, If, Not, Or

Waiter, Signaller = DeclareSort("Waiter"), DeclareSort("Signaller")
FILE = "src/sync/notification.rs"

# What a waiter does next, and what a signaller does.
COUNT_IN, TAKE_TOKEN, CHECK, COMPARE, SLEEP, ASLEEP, COUNT_OUT = range(7)
CHANGE, LOOK, INCREMENT, WAKE = range(4)


def start(s: State) -> None:
    s.require(s.modulus > 1, s.signals >= 0, s.signals < s.modulus)
    s.observers = 0
    s.waiter.fill(lambda t: COUNT_IN)
    s.signaller.fill(lambda g: CHANGE)
    s.missed.fill(lambda t, g: False)
    s.overdue.fill(lambda t: False)


proof = Protocol(
    "wake_up",
    start,
    modulus=(INT,),  # Where `signals` wraps: 2³² in the code.
    signals=(INT,),
    observers=(INT,),
    seen=(Waiter, INT),
    waiter=(Waiter, INT),
    signaller=(Signaller, INT),
    # The rest is the proof's bookkeeping.
    since=(Waiter, INT),  # Increments of `signals` since the token was taken.
    rank=(Waiter, INT),  # Numbers the observers from 0, which ties them to their count.
    missed=(Waiter, Signaller, BOOL),  # The check missed a change whose signal is under way.
    overdue=(Waiter, BOOL),  # The check missed a change whose signal has returned.
)

LATE_TOKEN = proof.bug(
    "token taken after the check",
    "no_lost_wake_up",
    "count_in check change look increment wake take_token compare sleep",
)
WAKE_ONE = proof.bug(
    "wake one",
    "no_lost_wake_up",
    "count_in take_token check compare sleep change look increment wake",
)
EARLY_WAKE = proof.bug(
    "wake ahead of the increment",
    "no_lost_wake_up",
    "count_in take_token check compare change look wake sleep increment",
)
BLIND_SLEEP = proof.bug(
    "the futex does not compare",
    "no_lost_wake_up",
    "count_in take_token check compare change look increment wake sleep",
)
COUNT_CLEARED = proof.bug(
    "one observer counts all out",
    "no_lost_wake_up",
    "count_in count_in take_token check count_out take_token check compare sleep change look",
)
WRAP = proof.bug(
    "the count of signals wraps under a token",
    "no_lost_wake_up",
    "count_in take_token check" + " change look increment wake" * 2 + " compare sleep",
)
proof.tour(
    "change look count_in take_token check compare sleep wake_early compare sleep "
    "change look increment wake compare count_out count_in take_token check compare count_out"
)


def observe(s: State, line: int) -> Term:
    t = s.any(Waiter)
    middle = (CHECK, TAKE_TOKEN) if s.has(LATE_TOKEN) else (TAKE_TOKEN, CHECK)
    s.move(s.waiter, t, line, (COUNT_IN, *middle, COMPARE))
    return t


def is_unchanged(s: State, t: Term) -> Term:
    """Reads `signals`, under the assumption that it has not gone all the way round."""
    if not s.has(WRAP):
        s.require(s.since[t] < s.modulus)
    return s.signals == s.seen[t]


def signal(s: State, line: int, stops: Term = False) -> None:
    g = s.any(Signaller)
    middle = (WAKE, INCREMENT) if s.has(EARLY_WAKE) else (INCREMENT, WAKE)
    s.move(s.signaller, g, line, (LOOK, *middle, CHANGE))
    s.signaller[g] = If(stops, CHANGE, s.signaller[g])
    returns = s.signaller[g] == CHANGE
    s.overdue.fill(lambda t: Or(s.overdue[t], And(returns, s.missed[t, g])))
    s.missed.fill(lambda t, h: And(s.missed[t, h], Not(And(returns, h == g))))


@proof.step(f"{FILE} Notification::begin_observe")
def count_in(s: State) -> None:
    s.rank[observe(s, COUNT_IN)] = s.observers
    s.observers += 1


@proof.step(f"{FILE} Notification::begin_observe")
def take_token(s: State) -> None:
    t = observe(s, TAKE_TOKEN)
    s.seen[t], s.since[t] = s.signals, 0


@proof.step(f"{FILE} Notification::wait_until")
def check(s: State) -> None:
    """The first instant of the check: it may miss any change from here on."""
    t = observe(s, CHECK)
    s.missed.row(t, lambda g: False)
    s.overdue[t] = False
    has_found = s.any(BOOL)
    s.waiter[t] = If(has_found, COUNT_OUT, s.waiter[t])


@proof.step(f"{FILE} Notification::wait_for_token")
def compare(s: State) -> None:
    t, is_late = s.any(Waiter), s.any(BOOL)
    s.require(s.waiter[t] == COMPARE)
    s.waiter[t] = If(And(is_unchanged(s, t), Not(is_late)), SLEEP, COUNT_OUT)


@proof.step("src/sync/platform.rs Platform::wait")
def sleep(s: State) -> None:
    t = s.any(Waiter)
    s.require(s.waiter[t] == SLEEP)
    s.waiter[t] = ASLEEP if s.has(BLIND_SLEEP) else If(is_unchanged(s, t), ASLEEP, COMPARE)


@proof.step("src/sync/platform.rs Platform::wait")
def wake_early(s: State) -> None:
    """At the deadline, or for no reason."""
    s.move(s.waiter, s.any(Waiter), ASLEEP, (ASLEEP, COMPARE))


@proof.step(f"{FILE} Token::drop")
def count_out(s: State) -> None:
    t = s.any(Waiter)
    s.move(s.waiter, t, COUNT_OUT, (COUNT_OUT, COUNT_IN))
    s.observers = 0 if s.has(COUNT_CLEARED) else s.observers - 1
    s.rank.fill(lambda u: If(s.rank[u] > s.rank[t], s.rank[u] - 1, s.rank[u]))


@proof.step(f"{FILE} Notification::signal")
def change(s: State) -> None:
    """The caller changes the condition, and enters `signal`."""
    g = s.any(Signaller)
    s.move(s.signaller, g, CHANGE, (CHANGE, LOOK))
    s.missed.fill(lambda t, h: Or(s.missed[t, h], h == g))


@proof.step(f"{FILE} Notification::is_observed")
def look(s: State) -> None:
    signal(s, LOOK, stops=s.observers == 0)


@proof.step(f"{FILE} Notification::signal")
def increment(s: State) -> None:
    s.signals = plus(s.signals, 1, s.modulus)
    s.since.fill(lambda t: s.since[t] + 1)
    signal(s, INCREMENT)


@proof.step("src/sync/platform.rs Platform::wake_all")
def wake(s: State) -> None:
    one = s.any(Waiter)
    s.waiter.fill(
        lambda t: If(
            And(s.waiter[t] == ASLEEP, t == one if s.has(WAKE_ONE) else True), COMPARE, s.waiter[t]
        )
    )
    signal(s, WAKE)


@proof.promise
def no_lost_wake_up(s: State) -> Term:
    """No waiter is asleep once the signal for a change that its check missed has returned."""
    return every(Waiter)(lambda t: given(s.overdue[t], s.waiter[t] != ASLEEP))


@proof.lemma
def observers_are_counted(s: State) -> Term:
    return And(
        s.observers >= 0,
        every(Waiter, Waiter)(
            lambda t, u: given(
                s.waiter[t] != COUNT_IN,
                And(
                    s.rank[t] >= 0,
                    s.rank[t] < s.observers,
                    given(s.waiter[u] != COUNT_IN, u != t, s.rank[u] != s.rank[t]),
                ),
            )
        ),
    )


@proof.lemma
def a_token_lags_by_the_increments(s: State) -> Term:
    return And(
        s.signals >= 0,
        s.signals < s.modulus,
        every(Waiter)(
            lambda t: given(
                among(s.waiter[t], CHECK, COMPARE, SLEEP, ASLEEP),
                And(
                    s.since[t] >= 0,
                    s.seen[t] >= 0,
                    s.seen[t] < s.modulus,
                    given(
                        s.since[t] < s.modulus, s.signals == plus(s.seen[t], s.since[t], s.modulus)
                    ),
                ),
            )
        ),
    )


@proof.lemma
def a_missed_change_outdates_the_token(s: State) -> Term:
    return every(Waiter, Signaller)(
        lambda t, g: given(
            among(s.waiter[t], COMPARE, SLEEP, ASLEEP),
            Or(s.overdue[t], And(s.missed[t, g], s.signaller[g] == WAKE)),
            s.since[t] > 0,
        )
    )
