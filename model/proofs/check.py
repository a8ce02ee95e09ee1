"""Checks the proofs, or those that the arguments name. docs/proofs.md says what they prove."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import budget
import free_list
import ordered_reuse
import wake_up
import z3
from protocol import Bug, Protocol, State, Term

ROOT = Path(__file__).resolve().parents[2]
PROTOCOLS = {it.proof.name: it.proof for it in (wake_up, free_list, budget, ordered_reuse)}

# Z3's count of work for one query: some ten times the most that any needs. Unlike a time-out, it
# does not depend on the machine's load.
EFFORT = 5_000_000


def solve(*terms: Term) -> str:
    """`sat`, `unsat` or `unknown`."""
    # In a context of its own, a query does not depend on those before it.
    context = z3.Context()
    solver = z3.SimpleSolver(ctx=context)
    solver.set(rlimit=EFFORT)
    solver.add(z3.And(terms).translate(context))
    return str(solver.check())


def exists(code: str) -> bool:
    """Whether the file has the function, in an `impl` or a `trait` of that type."""
    path, name = code.split()
    owner, function = name.split("::")
    source = (ROOT / path).read_text() if (ROOT / path).is_file() else ""
    source = re.sub(r"//.*", "", source)
    # rustfmt starts and ends each top-level item in the first column.
    item = rf"^(?:\w[^\n]* )?(?:impl|trait)\b[^{{]*\b{owner}\b.*?^}}"
    blocks = re.findall(item, source, re.MULTILINE | re.DOTALL)
    return any(re.search(rf"\bfn {function}\b", block) for block in blocks)


def claims(proof: Protocol, state: State) -> dict[str, Term]:
    return {name: claim(state) for name, claim in proof.invariants.items()}


def play(proof: Protocol, run: str, bug: str | None = None) -> State:
    """The state after these steps, from an initial one."""
    state = State(proof.variables, bug)
    proof.start(state)
    for name in run.split():
        proof.steps[name].action(state)
    return state


@cache
def hypothesis(proof: Protocol) -> State:
    """Any state in which the invariants hold."""
    state = State(proof.variables, None)
    state.require(*claims(proof, state).values())
    return state


def induction(proof: Protocol, step: str, bug: str | None = None) -> State:
    """The state after one more step."""
    state = hypothesis(proof).fork(bug)
    proof.steps[step].action(state)
    return state


def broken(proof: Protocol, state: State) -> Iterator[tuple[str, str]]:
    """The invariants that are not proved of `state`, each with Z3's answer."""
    for name, claim in claims(proof, state).items():
        answer = solve(*state.required, z3.Not(claim))
        if answer != "unsat":
            yield name, answer


def in_a_small_world(proof: Protocol, terms: list[Term]) -> Iterator[Term]:
    """The terms, if each sort has few members. That makes a counterexample quick to find."""
    few = {}
    for sort in dict.fromkeys(sort for sorts in proof.variables.values() for sort in sorts):
        if sort.kind() == z3.Z3_UNINTERPRETED_SORT:
            one, *few[sort] = (z3.FreshConst(sort) for _ in range(1 + proof.few))
            yield z3.ForAll(one, z3.Or([one == other for other in few[sort]]))
    while terms:
        term = terms.pop()
        if z3.is_and(term):
            terms.extend(term.children())
        elif z3.is_quantifier(term):
            members = (few[term.var_sort(at)] for at in reversed(range(term.num_vars())))
            yield from (z3.substitute_vars(term.body(), *it) for it in product(*members))
        else:
            yield term


def check_names(proof: Protocol) -> Iterator[str]:
    for name, step in proof.steps.items():
        yield from (f"{name} stands for {it}, which is gone" for it in step.code if not exists(it))


def check_induction(proof: Protocol) -> Iterator[str]:
    for name, answer in broken(proof, play(proof, "")):
        yield f"{name} is not proved of the initial states ({answer})"
    for step in proof.steps:
        for name, answer in broken(proof, induction(proof, step)):
            yield f"{step} is not proved to keep {name} ({answer})"


def check_tours(proof: Protocol) -> Iterator[str]:
    """A protocol that cannot start, or a step that cannot be taken, would keep any invariant."""
    for run in proof.tours:
        if (answer := solve(*play(proof, run).required)) != "sat":
            yield f"this run was not found ({answer}): {' '.join(run.split())}"
    toured = " ".join(proof.tours).split()
    yield from (f"{step} is on no tour" for step in proof.steps if step not in toured)


def check_bug(proof: Protocol, bug: Bug) -> Iterator[str]:
    """The bug has to break a promise in a run, and the induction has to fail. Only `sat` counts."""
    end = play(proof, bug.run, bug.name)
    if (answer := solve(*end.required, z3.Not(proof.promises[bug.breaks](end)))) != "sat":
        yield f'"{bug.name}" does not break {bug.breaks} in its run ({answer})'
    states = (induction(proof, step, bug.name) for step in dict.fromkeys(bug.run.split()))
    answers = (
        solve(z3.Not(z3.And(*claims(proof, it).values())), *in_a_small_world(proof, it.required))
        for it in states
        if it.is_seeded
    )
    if "sat" not in answers:
        yield f'the induction has no counterexample with "{bug.name}"'


def check(proof: Protocol) -> Iterator[str]:
    yield from check_names(proof)
    yield from check_induction(proof)
    yield from check_tours(proof)
    for bug in proof.bugs:
        yield from check_bug(proof, bug)
    for promise in proof.promises:
        if all(bug.breaks != promise for bug in proof.bugs):
            yield f"no seeded bug breaks {promise}"


def main(names: list[str]) -> int:
    if not set(names) <= set(PROTOCOLS):
        print(f"usage: ./tasks proofs [{' | '.join(PROTOCOLS)}]...", file=sys.stderr)
        return 2
    status = 0
    for name in names or PROTOCOLS:
        proof = PROTOCOLS[name]
        failures = list(check(proof))
        for failure in failures:
            print(f"FAILED: {name}: {failure}")
            status = 1
        if not failures:
            print(
                f"{name}: {len(proof.steps)} steps keep {len(proof.invariants)} invariants, "
                f"and {len(proof.bugs)} seeded bugs are caught"
            )
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
