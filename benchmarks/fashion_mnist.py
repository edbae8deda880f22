"""Time the whole Fashion-MNIST example, and PyTorch on the same network and recipe, and compare their peak memory.

    python benchmarks/fashion_mnist.py [--only LIBRARY ...] [--epochs N] [--folder FOLDER]

Each library gets a process of its own, which is measured from its start to its end: imports, reading the data, training
and scoring the test set. Both keep the images as bytes and convert a batch at a time.
"""

import argparse
import math
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

LIBRARIES = ("fastconv", "pytorch-channels-last", "pytorch-channels-first")


def example():
    return runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist.py"))


def train_with_pytorch(folder, epochs, channels_last):
    import torch

    recipe = example()
    (x, y), (test_x, test_y) = recipe["read"](folder, "train"), recipe["read"](folder, "test")
    layout, size = torch.channels_last if channels_last else torch.contiguous_format, recipe["BATCH_SIZE"]

    def inputs(images):
        return (torch.tensor(images) / 255).contiguous(memory_format=layout)

    torch.manual_seed(0)
    model = torch.nn.Sequential(*recipe["layers"](torch.nn, x, y)).to(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), recipe["LEARNING_RATE"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * math.ceil(len(x) / size))
    for _ in range(epochs):
        for chosen in torch.randperm(len(x)).split(size):
            optimizer.zero_grad()
            labels = torch.tensor(y[chosen.numpy()]).long()
            torch.nn.functional.cross_entropy(model(inputs(x[chosen.numpy()])), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        logits = torch.cat([model(inputs(test_x[start : start + size])) for start in range(0, len(test_x), size)])
    return (logits.argmax(1).numpy() == test_y).mean()


def train(library, folder, epochs):
    if library != "fastconv":
        import torch  # noqa: F401  Before the example imports fastconv, so that PyTorch loads its own OpenMP.

    recipe = example()
    folder, epochs = folder or recipe["FOLDER"], epochs or recipe["EPOCHS"]
    if library == "fastconv":
        return recipe["train"](folder, epochs)
    return train_with_pytorch(folder, epochs, library == "pytorch-channels-last")


def measure(library):
    """Seconds, peak MiB and test accuracy."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *sys.argv, "--worker", library], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the run of {library} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), float(printed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(train(arguments.worker, arguments.folder, arguments.epochs))
        return
    results = {library: measure(library) for library in arguments.only}
    for library, (seconds, memory, accuracy) in results.items():
        print(f"{library:<24}{seconds:7.1f} s{memory:7.0f} MiB{accuracy:9.2%}")
    ours = results.pop("fastconv", None)
    if ours and results:
        seconds, memory, _ = min(results.values())
        print(f"{seconds / ours[0]:.2f}x as fast as PyTorch's faster order, in {ours[1] / memory:.0%} of its memory")


if __name__ == "__main__":
    main()
