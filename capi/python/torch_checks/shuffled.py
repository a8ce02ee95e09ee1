"""Random programs that PyTorch's own allocator runs safely, on several streams."""

import ctypes
import random
from dataclasses import dataclass, field

import fencepool_torch
import torch
from support import MIB, ON_GPU, check, empty, overlap, span
from torch import Tensor, cuda

STEPS = 4000
BUDGET = 128 * MIB
Stream = cuda.Stream


@dataclass
class Live:
    tensor: Tensor
    home: Stream
    value: int
    users: set[Stream] = field(default_factory=set)


class Referee:
    """On a GPU it compares bytes. On the stand-in it asks about the order, by events of its own."""

    def __init__(self, streams: list[Stream]) -> None:
        self.runtime = ctypes.CDLL(None)
        self.touches: list[tuple[range, ctypes.c_void_p]] = []
        self.wrong = {stream: torch.zeros((), device="cuda") for stream in streams}
        cuda.synchronize()

    def allocated(self, live: Live) -> None:
        new, stream = span(live.tensor), ctypes.c_void_p(live.home.cuda_stream)
        for old, event in self.touches:
            assert not overlap(old, new) or self.runtime.stand_in_follows(stream, event)
        self.touches = [it for it in self.touches if it[0][0] not in new or it[0][-1] not in new]

    def touch(self, live: Live, stream: Stream, cycles: int) -> None:
        if ON_GPU:
            with cuda.stream(stream):
                cuda._sleep(cycles)
                least, most = torch.aminmax(live.tensor)
                self.wrong[stream] += (least != live.value) | (most != live.value)
        else:
            self.runtime.cudaEventCreate(ctypes.byref(event := ctypes.c_void_p()))
            self.runtime.cudaEventRecord(event, ctypes.c_void_p(stream.cuda_stream))
            self.touches.append((span(live.tensor), event))


def shuffle(seed: int) -> None:
    dice, streams = random.Random(seed), [cuda.current_stream(), *(Stream() for _ in range(4))]
    referee, alive = Referee(streams), list[Live]()
    # The streams that each has to wait for before it next allocates.
    debts: dict[Stream, set[Stream]] = {stream: set() for stream in streams}

    def pay(stream: Stream) -> None:
        while debts[stream]:
            stream.wait_stream(debts[stream].pop())

    def allocate() -> None:
        pay(home := dice.choice(streams))
        value = dice.randrange(256)
        with cuda.stream(home):
            tensor = empty(dice.choice((1, 4096, MIB, 5 * MIB)) + dice.randrange(MIB))
            alive.append(Live(tensor.fill_(value), home, value))
        referee.allocated(alive[-1])
        referee.touch(alive[-1], home, dice.randrange(10**6))

    def use() -> None:
        live, user = dice.choice(alive), dice.choice(streams)
        live.home.synchronize() if dice.random() < 0.05 else user.wait_stream(live.home)
        live.tensor.record_stream(user) if dice.random() < 0.3 else live.users.add(user)
        # On a GPU the comparison allocates.
        pay(user) if ON_GPU else None
        referee.touch(live, user, dice.randrange(10**6))

    def free() -> None:
        live = alive.pop(dice.randrange(len(alive)))
        debts[live.home] |= live.users
        pay(live.home) if dice.random() < 0.3 else None

    def wait() -> None:
        dice.choice(streams).wait_stream(dice.choice(streams))

    steps = (allocate, use, free, wait, cuda.synchronize, cuda.empty_cache)
    for _ in range(STEPS):
        weights = (30 * (len(alive) < 12), 25 * bool(alive), 28 * bool(alive), 10, 0.2, 0.1)
        dice.choices(steps, weights)[0]()
    cuda.synchronize()
    assert not any(wrong.item() for wrong in referee.wrong.values())


@check()
def shuffled_streams_with_room() -> None:
    shuffle(1)


@check(install={"budget": BUDGET})
def shuffled_streams_at_the_budget() -> None:
    shuffle(2)
    assert cuda.max_memory_reserved() <= BUDGET


@check(only="stand-in", environment={"STAND_IN_CAPACITY": str(BUDGET // 2)})
def shuffled_streams_on_a_full_card() -> None:
    """Each class of sizes then needs the pages of the others."""
    shuffle(3)
    assert fencepool_torch.stats()["exhausted"] or fencepool_torch.stats()["waits"]
