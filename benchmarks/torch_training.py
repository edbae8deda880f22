"""Time an unchanged PyTorch training loop on the train suite's larger network, with and without `accelerate`.

Each side runs in a process of its own, in alternating rounds, and its best median counts.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from fastconv.bench import networks

SHAPE, WARM_UP_STEPS = (64, 3, 32, 32), 3


def train(accelerated, memory_format, steps):
    """The median seconds of a step, and the last loss."""
    import torch

    from fastconv.bench.pytorch import translated

    torch.manual_seed(0)
    memory_format = getattr(torch, memory_format)
    model = translated(networks.build("photos")).to(memory_format=memory_format)
    if accelerated:
        import fastconv.torch

        fastconv.torch.accelerate(model)
    optimizer = torch.optim.SGD(model.parameters(), networks.LEARNING_RATE, networks.MOMENTUM)
    images, labels = (
        torch.randn(SHAPE).to(memory_format=memory_format),
        torch.from_numpy(networks.targets("photos", (SHAPE[0],))),
    )
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_STEPS:]), loss.item()


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--default-malloc", action="store_true", help="let both sides give freed pages back, as usual")
    options = parser.parse_args()
    if not options.default_malloc:
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 36))
    for memory_format in ("contiguous_format", "channels_last"):
        rounds = [
            [in_new_process(accelerated, memory_format, options.steps) for accelerated in (False, True)]
            for _ in range(options.rounds)
        ]
        (theirs, their_loss), (ours, our_loss) = map(min, zip(*rounds, strict=True))
        if not math.isclose(our_loss, their_loss, rel_tol=0.01):
            raise SystemExit(f"the losses differ: {our_loss} with fastconv, {their_loss} without")
        print(f"{memory_format}: PyTorch {theirs * 1e3:.1f} ms, accelerated {ours * 1e3:.1f} ms, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
