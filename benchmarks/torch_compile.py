"""Time ``torch.compile(backend="fastconv")`` against eager PyTorch and its default compiler, all in channels-last.

It prints the time of a call or a training step, and the time to the first result. Each side runs in a process of its
own. The default compiler freezes the weights for inference, and starts with an empty cache, which takes it up to
minutes for each model. torch_architectures.py says what to install.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

MONAI_UNET = ("UNet", 3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2))
# The maker in torch_architectures.py, its arguments and its options; the inputs' shapes for inference and training.
MODELS = {
    "resnet50": ("timm", ["resnet50"], {}, (1, 3, 224, 224), (8, 3, 224, 224)),
    "efficientnet_b0": ("timm", ["efficientnet_b0"], {}, (1, 3, 224, 224), (8, 3, 224, 224)),
    "mobilenetv3_large": ("timm", ["mobilenetv3_large_100"], {}, (1, 3, 224, 224), (8, 3, 224, 224)),
    "convnext_tiny": ("timm", ["convnext_tiny"], {}, (1, 3, 224, 224), (8, 3, 224, 224)),
    "mobilevit_s": ("timm", ["mobilevit_s"], {}, (1, 3, 256, 256), (4, 3, 256, 256)),
    "yolov8n": ("Detector", [], {}, (1, 3, 640, 640), (4, 3, 320, 320)),
    "unet_r34": ("segmenter", ["Unet", "resnet34"], {"classes": 21}, (1, 3, 256, 256), (4, 3, 256, 256)),
    "style": ("style_transfer", [], {}, (1, 3, 224, 224), (2, 3, 224, 224)),
    "monai_unet3d": ("monai", MONAI_UNET, {"num_res_units": 2}, (1, 1, 96, 96, 96), (2, 1, 64, 64, 64)),
    "small_efficientnet": ("modern", ["efficientnet"], {}, None, (64, 3, 32, 32)),
    "small_convnext": ("modern", ["convnext"], {}, None, (64, 3, 32, 32)),
    "small_unet": ("modern", ["unet"], {}, None, (8, 3, 96, 96)),
}
WARM_UP_CALLS, FEWEST_CALLS = 3, 5


def prepared(name, task, side, precision):
    """A function that makes one call or step, and returns the model's output."""
    import torch
    import torch_architectures

    torch.manual_seed(0)
    maker, arguments, options, *shapes = MODELS[name]
    shape = shapes[task == "train"]
    order = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    model, batch = getattr(torch_architectures, maker)(*arguments, **options), torch.randn(shape)
    model = torch_architectures.calibrated(model, torch.cat([batch, batch.flip(-1)])).to(memory_format=order)
    model, batch = model.train(task == "train"), batch.to(memory_format=order)
    settings = {"compiler": {"freezing": task == "infer"}, "fastconv": {"precision": precision}}
    backend = "inductor" if side == "compiler" else side
    call = model if side == "eager" else torch.compile(model, backend=backend, options=settings[side])
    if task == "infer":
        return lambda: torch.no_grad()(call)(batch)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True)

    def step():
        optimizer.zero_grad()
        output = call(batch)
        output.square().mean().backward()
        optimizer.step()
        return output.detach()

    return step


def measure(name, task, side, options):
    """The seconds to the first result, the median seconds of later ones, and the second result."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = options.cache or folder
        os.environ["TORCHINDUCTOR_FREEZING"] = str(int(task == "infer"))
        call, seconds, results = prepared(name, task, side, options.precision), [], []
        while len(seconds) < WARM_UP_CALLS + FEWEST_CALLS or sum(seconds[WARM_UP_CALLS:]) < options.seconds:
            start = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start)
            results += [result.numpy().copy()] if len(results) < 2 else []
    return seconds[0], statistics.median(seconds[WARM_UP_CALLS:]), results[1]


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def compare(name, task, options):
    """Print a row, and return our speed-ups: of a call, and of the first result if the compiler started cold."""
    sides = ["eager", "fastconv"] if options.no_compiler else ["eager", "compiler", "fastconv"]
    firsts, medians, results = zip(*(in_new_process(name, task, side, options) for side in sides), strict=True)
    error = np.abs(results[-1] - results[0]).max() / np.abs(results[0]).max()
    if not error < 0.05:
        raise SystemExit(f"{name}: the result is off by {error:.1e} of its largest value")
    speedup, start = (
        min(medians[:-1]) / medians[-1],
        None if options.no_compiler or options.cache else firsts[1] / firsts[2],
    )
    row = "  ".join(f"{side} {median * 1e3:7.1f} ms" for side, median in zip(sides, medians, strict=True))
    waits = ", ".join(f"{side} {first:.1f} s" for side, first in zip(sides[1:], firsts[1:], strict=True))
    print(f"{task} {name:<18} {row}  {speedup:.2f}x  error {error:.0e}  first result: {waits}", flush=True)
    return speedup, start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME", help="%(choices)s")
    parser.add_argument("--tasks", nargs="+", choices=["infer", "train"], default=["infer", "train"])
    parser.add_argument("--precision", choices=["full", "fast"], default="full", help="ours; PyTorch keeps float32")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each side")
    parser.add_argument("--no-compiler", action="store_true", help="leave out the default compiler")
    parser.add_argument("--cache", help="a folder in which the default compiler keeps its work for later runs")
    parser.add_argument("--default-malloc", action="store_true", help="let all sides give freed pages back, as usual")
    options = parser.parse_args()
    if not options.default_malloc:
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 36))
    for task in options.tasks:
        rows = [compare(name, task, options) for name in options.models if task == "train" or MODELS[name][3]]
        speedups, starts = ([row[column] for row in rows] for column in (0, 1))
        for title, ratios in ((task, speedups), (f"{task}, first result", starts)):
            if ratios and all(ratios):
                print(f"{title}: mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
