"""Measures the Python package beside each framework's own allocator, and says which targets are met.

usage: frameworks.py [CASE...]

Except in `cupy`, each side is a process of its own, and has the GPU to itself. `load` needs
InstantTensor, and benches/peers/weights.py on PYTHONPATH.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import streambox
import torch

GIB = 1 << 30
# The share of the time by which two runs on one allocator may differ.
NOISE = 0.01

Figures = dict[str, Any]
# What was seen, and whether that meets the target.
Claims = dict[str, bool]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _kept = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def train(model: Any, loss_of: Callable[[int], Any]) -> Figures:
    optimizer, losses = torch.optim.AdamW(model.parameters()), []

    def epoch() -> None:
        for step in range(10):
            optimizer.zero_grad()
            loss = loss_of(step)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

    first, *warm = (seconds(epoch) for _ in range(6))
    figures = {"losses": [it.item() for it in losses], "reserved": torch.cuda.max_memory_reserved()}
    return {"first": first, "warm": statistics.median(warm), **figures}


def gpt2(ours: bool) -> Figures:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.use_deterministic_algorithms(True)
    model = GPT2LMHeadModel(GPT2Config()).cuda()

    def loss_of(step: int) -> Any:
        tokens = torch.randint(50000, (8, 200 + step * 531 % 824), device="cuda")
        return model(tokens, labels=tokens).loss

    return train(model, loss_of)


def resnet(ours: bool, benchmark: bool = True) -> Figures:
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = benchmark, not benchmark
    model, images = resnet50().cuda(), torch.randn(64, 3, 224, 224, device="cuda")
    return train(model, lambda step: -model(images).log_softmax(1)[:, step].mean())


def no_slower(theirs: Figures, ours: Figures) -> Claims:
    claim = (
        f"a warm epoch takes {ours['warm']:.3f} s against {theirs['warm']:.3f} (the first "
        f"{ours['first']:.2f} against {theirs['first']:.2f}), in {ours['reserved'] / GIB:.2f} GiB "
        f"against {theirs['reserved'] / GIB:.2f}"
    )
    return {claim: ours["warm"] <= theirs["warm"] * (1 + NOISE)}


def same_and_no_slower(theirs: Figures, ours: Figures) -> Claims:
    gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    claim = f"losses differ by at most {gap:.2g}"
    return {claim: ours["losses"] == theirs["losses"], **no_slower(theirs, ours)}


def streams(ours: bool) -> Figures:
    size = torch.cuda.mem_get_info()[1] // 512
    for stream in [torch.cuda.Stream() for _ in range(16)] * 2:
        with torch.cuda.stream(stream):
            _burst = [torch.ones(size, dtype=torch.uint8, device="cuda") for _ in range(8)]
            del _burst
        stream.synchronize()
    return {"reserved": torch.cuda.max_memory_reserved()}


def a_quarter(theirs: Figures, ours: Figures) -> Claims:
    share = ours["reserved"] / theirs["reserved"]
    return {f"16 streams reserve {share:.1%} of what expandable segments do": share <= 0.25}


def sleep(ours: bool) -> Figures:
    """Another process asks for more than is free while a model of a tenth of the card is awake."""
    width = 1024
    layers = torch.cuda.mem_get_info()[1] // (10 * 4 * width * width)
    model = [torch.randn(width, width, device="cuda") / width**0.5 for _ in range(layers)]
    batch = torch.randn(8, width, device="cuda")
    before = functools.reduce(torch.mm, model, batch).cpu()
    wanted = torch.cuda.mem_get_info()[0] + layers * 2 * width * width
    code = f"import torch; torch.ones({wanted}, dtype=torch.uint8, device='cuda')[-1].item()"
    if ours:
        streambox.torch.suspend()
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    if ours:
        streambox.torch.resume()
    after = functools.reduce(torch.mm, model, batch).cpu()
    return {"other fits": other.returncode == 0, "same": before.equal(after)}


def makes_room(theirs: Figures, ours: Figures) -> Claims:
    return {
        "another process fits only while the model sleeps": (
            ours["other fits"] and not theirs["other fits"]
        ),
        "the model gives the same output afterwards": ours["same"],
    }


def cupy_pair() -> tuple[Figures, Figures]:
    """Both sides, in turn: they differ by less than a machine drifts between two processes."""
    import cupy

    own = cupy.cuda.get_allocator()
    streambox.cupy.install()
    allocators = [own, cupy.cuda.get_allocator()]

    def ns(allocator: Any) -> float:
        with cupy.cuda.using_allocator(allocator):
            return timeit.timeit(lambda: cupy.empty(1024, "f4"), number=10_000) * 1e5

    theirs, ours = {}, {}
    streams = {"the default stream": cupy.cuda.Stream.null, "another": cupy.cuda.Stream()}
    for name, stream in streams.items():
        with stream:
            rounds = [[ns(allocator) for allocator in allocators] for _ in range(31)]
        theirs[name], ours[name] = map(statistics.median, zip(*rounds, strict=True))
    return theirs, ours


def as_quick(theirs: Figures, ours: Figures) -> Claims:
    return {
        f"on {name}, cupy.empty and its free take {ns:.0f} ns against {theirs[name]:.0f}": (
            ns <= theirs[name]
        )
        for name, ns in ours.items()
    }


def load(ours: bool) -> Figures:
    import instanttensor
    from safetensors.torch import save_file
    from weights import SHAPES

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder) / "model.safetensors"
        save_file({k: torch.randn(s, device="cuda").bfloat16() for k, s in SHAPES.items()}, path)
        torch.cuda.empty_cache()

        def once() -> object:
            if ours:
                return streambox.load_safetensors(path, "torch")
            with instanttensor.safe_open(str(path), framework="pt", device=0) as file:
                return dict(file.tensors())

        first, *later = (path.stat().st_size / seconds(once) / 1e9 for _ in range(6))
    return {"first": first, "later": statistics.median(later)}


def half_as_fast_again(theirs: Figures, ours: Figures) -> Claims:
    claim = (
        f"later loads run at {ours['later']:.1f} GB/s against InstantTensor's {theirs['later']:.1f} "
        f"(the first at {ours['first']:.1f} against {theirs['first']:.1f})"
    )
    return {claim: ours["later"] >= 1.5 * theirs["later"]}


@dataclass(frozen=True)
class Apart:
    """A case whose sides are a process each."""

    work: Callable[[bool], Figures]
    judge: Callable[[Figures, Figures], Claims]
    their_env: dict[str, str] = field(default_factory=dict)
    suspendable: bool = False

    def figures(self, name: str) -> list[Figures]:
        return [in_child(name, "--theirs", self.their_env), in_child(name, "--ours", {})]

    def measure(self, side: str) -> Figures:
        if ours := side == "--ours":
            streambox.torch.install(suspendable=self.suspendable)
            assert torch.cuda.get_allocator_backend() == "streambox"
        torch.manual_seed(0)
        return self.work(ours)


@dataclass(frozen=True)
class Together:
    """A case whose sides take turns in one process."""

    work: Callable[[], tuple[Figures, Figures]]
    judge: Callable[[Figures, Figures], Claims]

    def figures(self, name: str) -> list[Figures]:
        return list(in_child(name, "--both", {}))

    def measure(self, side: str) -> tuple[Figures, Figures]:
        return self.work()


CASES: dict[str, Apart | Together] = {
    "gpt2": Apart(gpt2, same_and_no_slower),
    # cuDNN chooses by the clock, so two runs need not agree.
    "resnet": Apart(resnet, no_slower),
    "resnet-deterministic": Apart(functools.partial(resnet, benchmark=False), same_and_no_slower),
    "streams": Apart(streams, a_quarter, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
    "sleep": Apart(sleep, makes_room, suspendable=True),
    "cupy": Together(cupy_pair, as_quick),
    "load": Apart(load, half_as_fast_again),
}


def in_child(name: str, side: str, env: dict[str, str]) -> Any:
    env = {**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **env}
    printed = subprocess.check_output([sys.executable, __file__, side, name], env=env)
    return json.loads(printed.splitlines()[-1])


def compare(name: str) -> bool:
    try:
        claims = CASES[name].judge(*CASES[name].figures(name))
    except subprocess.CalledProcessError as error:
        claims = {f"{error.cmd[2]} ended with status {error.returncode}": False}
    for claim, holds in claims.items():
        print("ok  " if holds else "FAIL", f"{name}: {claim}", flush=True)
    return all(claims.values())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--ours" | "--theirs" | "--both" as side, name]:
            print(json.dumps(CASES[name].measure(side)))
        case names if set(names) <= set(CASES):
            sys.exit([compare(name) for name in names or CASES].count(False))
        case _:
            sys.exit(f"{__doc__}\nThe cases are: {' '.join(CASES)}")
