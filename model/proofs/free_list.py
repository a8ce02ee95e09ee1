"""The free list loses and duplicates nothing, and has no ABA.

Any number of threads move any number of indices between any number of lists, which share the links.
"""

from protocol import BOOL, INT, Protocol, State, Term, among, every, given, plus
from z3 import And, Const, DeclareSort, If, Not, Or

Thread, Index, List = DeclareSort("Thread"), DeclareSort("Index"), DeclareSort("List")
END = Const("END", Index)
FILE = "src/sync/free_list.rs"

# What a thread does next.
IDLE, PUSH_TOP, PUSH_LINK, PUSH_SWAP, POP_LINK, POP_SWAP = range(6)


def start(s: State) -> None:
    tag = s.any(INT)
    s.require(s.modulus > 1, tag >= 0, tag < s.modulus)
    s.top.fill(lambda q: END)
    s.tag.fill(lambda q: tag)
    s.size.fill(lambda q: 0)
    s.line.fill(lambda t: IDLE)
    s.height.fill(lambda i: 0)
    s.holds.fill(lambda t, i: And(i != END, s.owner[i] == t))
    s.fooled = False


proof = Protocol(
    "free_list",
    start,
    few=3,  # Two indices and the end.
    modulus=(INT,),  # Where a tag wraps: 2⁴⁰ in the code.
    top=(List, Index),
    tag=(List, INT),
    link=(Index, Index),
    line=(Thread, INT),
    list=(Thread, List),
    seen_top=(Thread, Index),
    seen_tag=(Thread, INT),
    pushing=(Thread, Index),
    next=(Thread, Index),
    holds=(Thread, Index, BOOL),  # The thread has popped it, or was given it.
    # The rest is the proof's bookkeeping.
    owner=(Index, Thread),
    home=(Index, List),
    height=(Index, INT),  # From 1 at the bottom of its home. 0 if it is in no list.
    size=(List, INT),
    seen_size=(Thread, INT),
    pops=(Thread, INT),  # Of the thread's list, since it read the head.
    changed=(Thread, BOOL),  # That list has had a push or a pop since then.
    fooled=(BOOL,),  # A compare-and-swap has succeeded on a list that had changed.
)

PUSH = " begin_push push_top push_link push_swap "
POP = " pop_top pop_link pop_swap "
# One thread stalls in a pop. Another pops both indices, and pushes the first again.
ABA = PUSH * 2 + "pop_top pop_link" + POP * 2 + PUSH + "pop_swap"

NO_TAG = proof.bug("no ABA tag", "no_aba", ABA)
WRAP = proof.bug("the tag wraps under a pop", "lists_are_chains", ABA)
BLIND_POP = proof.bug(
    "a pop stores without comparing",
    "each_index_is_in_one_place",
    PUSH + "pop_top pop_link" + POP + "pop_swap",
)
BLIND_PUSH = proof.bug(
    "a push stores without comparing",
    "lists_are_chains",
    "begin_push push_top push_link" + PUSH + "push_swap",
)
LATE_LINK = proof.bug(
    "a push links after it publishes", "lists_are_chains", "begin_push push_top push_swap"
)
proof.tour(PUSH + "pop_top give_up" + POP + "chain hand_over" + PUSH)


def read_head(s: State, t: Term) -> None:
    q = s.list[t]
    s.seen_top[t], s.seen_tag[t], s.seen_size[t] = s.top[q], s.tag[q], s.size[q]
    s.pops[t], s.changed[t] = 0, False


def swap(s: State, t: Term, top: Term, is_pop: bool, is_blind: bool) -> Term:
    """The compare-and-swap, under the assumption that the tag has not gone all the way round."""
    q = s.list[t]
    if not s.has(WRAP):
        s.require(s.pops[t] < s.modulus)
    wins = Or(is_blind, And(s.top[q] == s.seen_top[t], s.tag[q] == s.seen_tag[t]))
    tag = plus(s.seen_tag[t], 1, s.modulus) if is_pop and not s.has(NO_TAG) else s.seen_tag[t]
    s.top[q], s.tag[q] = If(wins, top, s.top[q]), If(wins, tag, s.tag[q])

    s.fooled = Or(s.fooled, And(wins, s.changed[t]))
    s.size[q] += If(wins, -1 if is_pop else 1, 0)
    s.changed.fill(lambda u: Or(s.changed[u], And(wins, s.list[u] == q)))
    s.pops.fill(lambda u: s.pops[u] + If(And(wins, is_pop, s.list[u] == q), 1, 0))
    return wins


def push(s: State, line: int) -> Term:
    t = s.any(Thread)
    middle = (PUSH_SWAP, PUSH_LINK) if s.has(LATE_LINK) else (PUSH_LINK, PUSH_SWAP)
    s.move(s.line, t, line, (IDLE, PUSH_TOP, *middle, IDLE))
    return t


@proof.step(f"{FILE} TaggedStack::push")
def begin_push(s: State) -> None:
    t, i = push(s, IDLE), s.any(Index)
    s.require(s.holds[t, i])
    s.list[t], s.pushing[t] = s.any(List), i


@proof.step(f"{FILE} TaggedStack::push", f"{FILE} TaggedStack::top")
def push_top(s: State) -> None:
    read_head(s, push(s, PUSH_TOP))


@proof.step(f"{FILE} TaggedStack::push", f"{FILE} TaggedStack::chain")
def push_link(s: State) -> None:
    t = push(s, PUSH_LINK)
    s.link[s.pushing[t]] = s.seen_top[t]


@proof.step(f"{FILE} TaggedStack::push", f"{FILE} Top::pushed")
def push_swap(s: State) -> None:
    t = push(s, PUSH_SWAP)
    i, q = s.pushing[t], s.list[t]
    wins = swap(s, t, i, is_pop=False, is_blind=s.has(BLIND_PUSH))
    s.line[t] = If(wins, s.line[t], PUSH_TOP)
    s.holds[t, i] = Not(wins)
    s.home[i], s.height[i] = If(wins, q, s.home[i]), If(wins, s.size[q], s.height[i])


@proof.step(f"{FILE} TaggedStack::top", f"{FILE} Top::index")
def pop_top(s: State) -> None:
    t = s.any(Thread)
    s.require(s.line[t] == IDLE)
    s.list[t] = s.any(List)
    read_head(s, t)
    s.line[t] = If(s.seen_top[t] == END, IDLE, POP_LINK)


@proof.step("src/pool/fixed/mod.rs Fixed::take_own")
def give_up(s: State) -> None:
    """The caller has looked at the top index, and has no use for it."""
    s.move(s.line, s.any(Thread), POP_LINK, (POP_LINK, IDLE))


@proof.step(f"{FILE} TaggedStack::try_pop")
def pop_link(s: State) -> None:
    t = s.any(Thread)
    s.move(s.line, t, POP_LINK, (POP_LINK, POP_SWAP))
    s.next[t] = s.link[s.seen_top[t]]


@proof.step(f"{FILE} TaggedStack::try_pop", f"{FILE} Top::popped")
def pop_swap(s: State) -> None:
    t = s.any(Thread)
    s.move(s.line, t, POP_SWAP, (POP_SWAP, IDLE))
    i = s.seen_top[t]
    wins = swap(s, t, s.next[t], is_pop=True, is_blind=s.has(BLIND_POP))
    s.holds[t, i] = Or(wins, s.holds[t, i])
    s.owner[i], s.height[i] = If(wins, t, s.owner[i]), If(wins, 0, s.height[i])


@proof.step(f"{FILE} TaggedStack::chain")
def chain(s: State) -> None:
    """An owner puts a link to its own use, while a stalled pop may still read it."""
    t, i = s.any(Thread), s.any(Index)
    s.require(s.line[t] == IDLE, s.holds[t, i])
    s.link[i] = s.any(Index)


@proof.step("src/pool/fixed/mod.rs Fixed::release")
def hand_over(s: State) -> None:
    """A block is released by another thread than the one that took it."""
    t, u, i = s.any(Thread), s.any(Thread), s.any(Index)
    s.require(s.line[t] == IDLE, s.holds[t, i], u != t)
    s.holds[t, i], s.holds[u, i], s.owner[i] = False, True, u


def is_at(s: State, i: Term, q: Term, height: Term) -> Term:
    """`i` has this height in `q`. Height 0 is the end."""
    return If(height == 0, i == END, And(s.home[i] == q, s.height[i] == height))


@proof.promise
def no_aba(s: State) -> Term:
    return Not(s.fooled)


@proof.promise
def each_index_is_in_one_place(s: State) -> Term:
    """An index is in a list and no thread has it, or else exactly one thread has it."""
    return every(Thread, Index)(
        lambda t, i: s.holds[t, i] == And(i != END, s.height[i] == 0, s.owner[i] == t)
    )


@proof.promise
def lists_are_chains(s: State) -> Term:
    """The links from a head pass each index of that list once, and no other, and then end."""
    return And(
        s.height[END] == 0,
        every(List)(lambda q: And(s.size[q] >= 0, is_at(s, s.top[q], q, s.size[q]))),
        every(Index)(lambda i: And(s.height[i] >= 0, s.height[i] <= s.size[s.home[i]])),
        every(Index, Index)(
            lambda i, j: And(
                given(s.height[i] > 0, s.link[i] == j, is_at(s, j, s.home[i], s.height[i] - 1)),
                given(s.height[i] > 0, is_at(s, j, s.home[i], s.height[i]), i == j),
            )
        ),
    )


def has_read_the_head(s: State, t: Term) -> Term:
    return among(s.line[t], PUSH_LINK, PUSH_SWAP, POP_LINK, POP_SWAP)


@proof.lemma
def a_tag_lags_by_the_pops(s: State) -> Term:
    def lags(t: Term) -> Term:
        seen, pops = s.seen_tag[t], s.pops[t]
        now = given(pops < s.modulus, s.tag[s.list[t]] == plus(seen, pops, s.modulus))
        return given(has_read_the_head(s, t), And(pops >= 0, seen >= 0, seen < s.modulus, now))

    return And(every(List)(lambda q: And(s.tag[q] >= 0, s.tag[q] < s.modulus)), every(Thread)(lags))


@proof.lemma
def pushes_only_bury(s: State) -> Term:
    """Why a push need not change the tag: with no pop, an old top cannot come back to the top."""

    def buried(t: Term) -> Term:
        q, size = s.list[t], s.seen_size[t]
        return And(
            is_at(s, s.seen_top[t], q, size),
            size >= 0,
            size <= s.size[q],
            s.changed[t] == (size < s.size[q]),
            given(s.line[t] == POP_SWAP, s.next[t] == s.link[s.seen_top[t]]),
        )

    return every(Thread)(lambda t: given(has_read_the_head(s, t), s.pops[t] == 0, buried(t)))


@proof.lemma
def a_thread_has_its_operand(s: State) -> Term:
    return every(Thread)(
        lambda t: And(
            given(among(s.line[t], PUSH_TOP, PUSH_LINK, PUSH_SWAP), s.holds[t, s.pushing[t]]),
            given(s.line[t] == PUSH_SWAP, s.link[s.pushing[t]] == s.seen_top[t]),
            given(among(s.line[t], POP_LINK, POP_SWAP), s.seen_top[t] != END),
        )
    )
