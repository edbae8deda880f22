"""An extension outside fastconv that convolves each frame of a clip, with the GIL released throughout.

Build it with `python setup.py build_ext -i` in this folder.
"""

import numpy as np

from fastconv.api cimport Runner, run, runner_of


def convolve_frames(convolution, const float[:, :, :, ::1] frames, int threads=1):
    """Run a `fastconv.Convolution` on each (channels, height, width) frame."""
    prepared = convolution.prepare((frames.shape[1], frames.shape[2], frames.shape[3]), np.float32)
    results = np.empty((frames.shape[0], *prepared.output_shape), np.float32)
    cdef float[:, :, :, ::1] outputs = results
    cdef const Runner* runner = runner_of(prepared)
    cdef Py_ssize_t index
    with nogil:
        for index in range(frames.shape[0]):
            run(runner, &frames[index, 0, 0, 0], &outputs[index, 0, 0, 0], threads)
    return results
