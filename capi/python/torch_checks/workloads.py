"""Programs that use several streams. Each returns numbers that depend on all its work."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import signature

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 8
# The batch and the length of each training step.
STEPS = ((2, 512), (2, 384), (1, 896), (3, 320), (2, 448))
WORDS = 32000
# Versions of transformers differ in this name.
CACHE = "cache" if "cache" in signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def llama(layers: int = 22) -> nn.Module:
    """1.1 billion parameters with 22 layers, and no memory yet."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": WORDS}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads))


@torch.no_grad()
def on_device(model: nn.Module, recurse: bool = True) -> nn.Module:
    model.to_empty(device="cuda", recurse=recurse)
    for tensor in (*model.parameters(recurse), *model.buffers(recurse)):
        own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        own.normal_(std=0.02) if own.dim() > 1 else own.fill_(1)
    return model


def blocks(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(WORDS // 64, (batch, length), pin_memory=True).cuda(non_blocking=True)


def train(
    model: nn.Module, around: Callable[[], AbstractContextManager[object]] = nullcontext
) -> list[float]:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for batch, length in STEPS:
        inputs = tokens(batch, length)
        with around():
            loss = model(input_ids=inputs, labels=inputs, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        gc.collect()
    return losses


@contextmanager
def first_rank() -> Iterator[None]:
    """This process as one rank of a group in which every rank has the same data."""

    def gather(output_tensor: Tensor, input_tensor: Tensor, *_: object, **__: object) -> None:
        output_tensor.view(RANKS, -1)[1:].copy_(input_tensor.view(1, -1))
        output_tensor.view(RANKS, -1)[0].copy_(input_tensor.view(-1))

    def scatter(output: Tensor, input: Tensor, *_: object, **__: object) -> None:
        output.view(-1).copy_(input.view(RANKS, -1)[0])

    # The fake group's own may leave their results unwritten.
    torch.distributed.all_gather_into_tensor = torch.distributed.all_gather_single = gather
    torch.distributed.reduce_scatter_tensor = torch.distributed.reduce_scatter_single = scatter
    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def fsdp2() -> list[float]:
    """Training under `fully_shard`, which orders its streams with events."""
    with first_rank():
        model, mesh = llama(), init_device_mesh("cuda", (RANKS,))
        precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in (*blocks(model), model):
            fully_shard(module, mesh=mesh, mp_policy=precision)
        return train(on_device(model))


def fsdp1() -> list[float]:
    """Training under `FullyShardedDataParallel`, which calls `record_stream`."""
    with first_rank():
        model = llama()
        sharded = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({type(blocks(model)[0])}),
            mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
            param_init_fn=partial(on_device, recurse=False),
            device_id=0,
        )
        return train(sharded)


@dataclass
class Saved:
    """An activation in pinned memory, and the one that was saved before it."""

    host: Tensor
    earlier: Saved | None
    fetched: tuple[Tensor, torch.cuda.Event] | None = None
    wanted: bool = True


class Offload(torch.autograd.graph.saved_tensors_hooks):
    """Moves large activations to the host on a side stream, and fetches them ahead of their use."""

    AHEAD = 4

    def __init__(self, side: torch.cuda.Stream, model: nn.Module) -> None:
        super().__init__(self.pack, self.unpack)
        self.side = side
        self.weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.last: Saved | None = None

    def pack(self, tensor: Tensor) -> Tensor | Saved:
        if tensor.nbytes < 1 << 20 or tensor.untyped_storage().data_ptr() in self.weights:
            return tensor.detach()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            host = torch.empty_like(tensor, device="cpu", pin_memory=True)
            host.copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(self.side)
        self.last = Saved(host, self.last)
        return self.last

    def unpack(self, saved: Tensor | Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        saved.wanted = True
        coming: Saved | None = saved
        with torch.cuda.stream(self.side):
            for _ in range(1 + self.AHEAD):
                if coming and coming.wanted and not coming.fetched:
                    coming.fetched = coming.host.cuda(non_blocking=True), self.side.record_event()
                coming = coming and coming.earlier
        assert saved.fetched
        (tensor, arrived), saved.fetched, saved.wanted = saved.fetched, None, False
        torch.cuda.current_stream().wait_event(arrived)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor


def offload() -> list[float]:
    """Training on one device, with its activations kept on the host."""
    model = on_device(llama(layers=8).bfloat16())
    return train(model, partial(Offload, torch.cuda.Stream(), model))


def request(
    model: nn.Module, stream: torch.cuda.Stream, dice: random.Random, sums: list[float]
) -> Iterator[None]:
    """A prompt and a few more tokens on `stream`, yielding after each pass through the model."""
    main = torch.cuda.current_stream()
    latest, cache, answer = tokens(dice.randint(1, 4), dice.randint(64, 960)), None, []
    stream.wait_stream(main)
    latest.record_stream(stream)
    for _ in range(dice.randint(2, 6)):
        with torch.cuda.stream(stream):
            output = model(input_ids=latest, use_cache=True, **{CACHE: cache})
            latest, cache = output.logits[:, -1:].argmax(-1), output[CACHE]
            del output
        answer.append(latest)
        yield
    main.wait_stream(stream)
    for token in answer:
        token.record_stream(main)
    sums.append(torch.cat(answer, dim=1).sum().item())


@torch.no_grad()
def streams(count: int = 4, requests: int = 12) -> list[float]:
    """Inference. The streams take turns, and each starts a new request when its last has ended."""
    model, dice = on_device(llama().bfloat16()).eval(), random.Random(1)
    waiting = iter(range(requests))
    sums: list[float] = []

    def serve(stream: torch.cuda.Stream) -> Iterator[None]:
        for _ in waiting:
            yield from request(model, stream, dice, sums)

    workers = [serve(torch.cuda.Stream()) for _ in range(count)]
    while workers:
        workers = [worker for worker in workers if next(worker, "done") != "done"]
    return sums


WORKLOADS: dict[str, Callable[[], list[float]]] = {
    workload.__name__: workload for workload in (fsdp2, fsdp1, offload, streams)
}
