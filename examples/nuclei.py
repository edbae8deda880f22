"""Segment nuclei in a 16-bit stack with SciPy and scikit-image, first as they are and then under `patch_scipy`.

pip install scipy scikit-image matplotlib
python examples/nuclei.py nuclei.png
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import color, feature, filters, morphology, segmentation

import fastconv as fc


def simulated_stack(side, random, planes=24):
    """Nuclei of which some touch, on an uneven background, with photon noise and hot pixels. Also their number."""
    z, y, x = np.ogrid[:planes, :side, :side]
    light, centres = np.zeros((planes, side, side)), []
    for centre in random.uniform([9, 16, 16], [planes - 9, side - 16, side - 16], (side**2 // 900, 3)):
        if all(np.hypot(*(centre - other)[1:]) > 19 for other in centres):
            centres.append(centre)
            box = np.s_[:, int(centre[1]) - 15 : int(centre[1]) + 16, int(centre[2]) - 15 : int(centre[2]) + 16]
            axes = zip((z, y[:, box[1]], x[..., box[2]]), centre, random.uniform([5, 9, 9], [7, 12, 12]), strict=True)
            squared_radius = sum(((place - middle) / radius) ** 2 for place, middle, radius in axes)
            light[box] = np.maximum(light[box], random.uniform(70, 110) * np.exp(-(squared_radius**4)))
    stack = 100 + 40 * random.poisson(light + 30 + 120 * (x / side) * (y / side))
    stack[random.random(stack.shape) < 0.002] = 65_535
    return stack.astype(np.uint16), len(centres)


def segment(stack):
    """A usual pipeline, which knows nothing of fastconv. Returns the cleaned stack and the labels."""
    denoised = filters.median(stack, np.ones((3, 3, 3), bool))
    flattened = morphology.white_tophat(denoised, morphology.disk(17)[None])
    smooth = filters.gaussian(flattened, (1, 1.5, 1.5))
    mask = ndimage.binary_opening(smooth > filters.threshold_otsu(smooth), morphology.ball(2))
    # The blurred mask peaks in the middle of each nucleus, also where two touch.
    depth = ndimage.gaussian_filter(mask.astype(np.float32), (3, 5, 5))
    peaks = feature.peak_local_max(depth, min_distance=6, threshold_abs=0.3, exclude_border=False)
    markers = np.zeros(stack.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return flattened, segmentation.watershed(-depth, markers, mask=mask)


def timed(name, stack):
    start = time.perf_counter()
    flattened, labels = segment(stack)
    print(f"{name}: {labels.max()} nuclei in {time.perf_counter() - start:.2f} s")
    return flattened, labels


def draw(stack, flattened, labels, path):
    plane, colours = len(stack) // 2, np.random.default_rng(0).uniform(0.25, 1, (labels.max(), 3))
    pictures = {
        "The middle plane": stack[plane].clip(max=np.percentile(stack, 99.5)),
        "Without noise and background": flattened[plane],
        f"{labels.max()} nuclei": color.label2rgb(labels[plane], colors=colours),
    }
    figure = Figure((12, 4.4), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(picture, cmap="gray")
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="nuclei.png", help="where to save the result")
    parser.add_argument("--side", type=int, default=256, help="the stack's height and width, from 48 up")
    arguments = parser.parse_args()
    if arguments.side < 48:
        parser.error(f"--side must be at least 48, got {arguments.side}")

    stack, count = simulated_stack(arguments.side, np.random.default_rng(0))
    print(f"simulated {count} nuclei in a stack of shape {stack.shape}")
    segment(stack[:, :32, :32])  # so that no import is timed
    _, plain_labels = timed("plain", stack)
    with fc.patch_scipy():
        flattened, labels = timed("patched", stack)
    print(f"{np.count_nonzero(labels != plain_labels)} voxels have another label")
    draw(stack, flattened, labels, arguments.picture)
    print(f"saved {arguments.picture}")


if __name__ == "__main__":
    main()
