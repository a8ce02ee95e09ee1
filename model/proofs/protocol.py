"""The language of the proofs: a protocol is state variables, atomic steps and invariants.

A step is a Python function that reads and assigns a `State`. It runs once, on Z3 terms, and so
yields the formula for every way to take that step.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeAlias

import z3

Term: TypeAlias = Any
Sort: TypeAlias = Any

INT: Sort = z3.IntSort()
BOOL: Sort = z3.BoolSort()


def every(*sorts: Sort) -> Callable[[Callable[..., Term]], Term]:
    """`every(Thread)(lambda t: ...)` holds if the body does for all threads."""

    def quantify(body: Callable[..., Term]) -> Term:
        bound = [z3.FreshConst(sort) for sort in sorts]
        return z3.ForAll(bound, body(*bound))

    return quantify


def given(*terms: Term) -> Term:
    """The last term holds if all the others do."""
    return z3.Implies(z3.And(terms[:-1]), terms[-1])


def among(term: Term, *values: int) -> Term:
    return z3.Or([term == value for value in values])


def larger(one: Term, other: Term) -> Term:
    return z3.If(one > other, one, other)


def plus(word: Term, count: Term, modulus: Term) -> Term:
    """Wrapping addition, of two numbers below the modulus."""
    return z3.If(word + count < modulus, word + count, word + count - modulus)


class Table:
    """A variable with a value for each thread, each pair of queues, or the like."""

    def __init__(self, keys: Sequence[Sort], values: Sort) -> None:
        self._keys, self._values = [z3.FreshConst(sort) for sort in keys], values
        self._value = z3.FreshFunction(*keys, values)(*self._keys)

    def __getitem__(self, key: Term) -> Term:
        return z3.substitute(self._value, *self._pairs(key))

    def __setitem__(self, key: Term, value: Term) -> None:
        is_key = z3.And([ours == its for ours, its in self._pairs(key)])
        self._value = z3.If(is_key, value, self._value)

    def fill(self, value: Callable[..., Term]) -> None:
        """Sets every entry at once."""
        self._value = self._values.cast(value(*self._keys))

    def row(self, key: Term, value: Callable[[Term], Term]) -> None:
        """Sets every entry that has this first key."""
        self.fill(lambda first, second: z3.If(first == key, value(second), self[first, second]))

    def _pairs(self, key: Term) -> list[tuple[Term, Term]]:
        return list(zip(self._keys, key if isinstance(key, tuple) else (key,), strict=True))


class State:
    """Any state at all, until steps narrow and change it. Each variable is an attribute."""

    def __init__(self, variables: dict[str, tuple[Sort, ...]], bug: str | None) -> None:
        vars(self).update(_variables=variables, _bug=bug, required=[], is_seeded=False)
        vars(self).update({name: self.any(*sorts) for name, sorts in variables.items()})

    def __getattr__(self, name: str) -> Term:
        raise AttributeError(f"the protocol has no variable {name}")

    def __setattr__(self, name: str, value: Term) -> None:
        (sort,) = self._variables[name]
        vars(self)[name] = sort.cast(value)

    def fork(self, bug: str | None) -> "State":
        """A copy that goes its own way, with this bug seeded."""
        other = State({}, bug)
        for name, value in vars(self).items():
            vars(other)[name] = copy(value) if isinstance(value, Table | list) else value
        vars(other)["_bug"] = bug
        return other

    def any(self, *sorts: Sort) -> Term:
        """A free choice: of a value, or with several sorts of a whole table."""
        return Table(sorts[:-1], sorts[-1]) if sorts[1:] else z3.FreshConst(sorts[0])

    def require(self, *terms: Term) -> None:
        """The step is taken only if these hold."""
        self.required.extend(terms)

    def has(self, bug: "Bug") -> bool:
        """Whether this bug is seeded."""
        vars(self)["is_seeded"] |= bug.name == self._bug
        return bool(bug.name == self._bug)

    def move(self, counter: Table, who: Term, here: int, order: Sequence[int]) -> None:
        """`who` is at the line `here` of a program, and goes on to the next in `order`."""
        self.require(counter[who] == here)
        counter[who] = order[order.index(here) + 1]


Action: TypeAlias = Callable[[State], None]
Claim: TypeAlias = Callable[[State], Term]


@dataclass(frozen=True)
class Step:
    action: Action
    #: The Rust functions that it stands for, each as `FILE Type::function`.
    code: tuple[str, ...]


@dataclass(frozen=True)
class Bug:
    name: str
    #: The promise that it breaks.
    breaks: str
    #: The steps that lead there from an initial state. Z3 finds who takes each, and with what.
    run: str


class Protocol:
    def __init__(
        self, name: str, start: Action, few: int = 2, **variables: tuple[Sort, ...]
    ) -> None:
        """Each variable has the sorts of its keys, if any, and then that of its values.

        A seeded bug has to fail the induction with `few` members of each sort. No proof uses that.
        """
        self.name, self.start, self.few, self.variables = name, start, few, variables
        self.steps: dict[str, Step] = {}
        self.promises: dict[str, Claim] = {}
        self.invariants: dict[str, Claim] = {}
        self.bugs: list[Bug] = []
        self.tours: list[str] = []

    def step(self, code: str, *more: str) -> Callable[[Action], None]:
        return lambda action: _add(self.steps, action.__name__, Step(action, (code, *more)))

    def promise(self, claim: Claim) -> None:
        """An invariant that is the point of the proof."""
        _add(self.promises, claim.__name__, claim)
        self.lemma(claim)

    def lemma(self, claim: Claim) -> None:
        """An invariant that the induction needs."""
        _add(self.invariants, claim.__name__, claim)

    def bug(self, name: str, breaks: str, run: str) -> Bug:
        self.bugs.append(Bug(name, breaks, run))
        return self.bugs[-1]

    def tour(self, run: str) -> None:
        """A run of the correct protocol. Every step has to be on one."""
        self.tours.append(run)


def _add(named: dict[str, Any], name: str, value: object) -> None:
    if name in named:
        raise ValueError(f"{name} is defined twice")
    named[name] = value
