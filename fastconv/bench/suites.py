"""The named tables of cases."""

import dataclasses

from fastconv.bench.cases import Case

# What `fastconv bench` runs by default, and each case in plain words.
OVERVIEW = {
    "conv2d 1x256x56x56 out=256 kernel=3 convolution": "3x3 convolution, 256 channels of 56x56",
    "conv2d 1x512x7x7 out=512 kernel=3 convolution": "3x3 convolution, 512 channels of 7x7",
    "conv2d 8x3x224x224 out=64 kernel=7 stride=2 convolution": "7x7 convolution of 8 RGB pictures",
    "conv2d 8x256x56x56 out=64 kernel=1 convolution": "1x1 convolution, 256 to 64 channels",
    "conv2d 8x144x56x56 kernel=3 groups=144 convolution": "3x3 depthwise convolution",
    "conv2d 8x128x28x28 out=128 kernel=3 backward": "Gradients of a 3x3 convolution",
    "max_pool2d 8x64x112x112 kernel=3 stride=2 padding=1": "3x3 max pooling",
    "infer 1x3x224x224 network=resnet18 frozen": "ResNet-18 on one picture",
    "train 64x1x28x28 network=digits": "A training step of a small CNN",
    "signal.convolve2d 1080x1920 kernel=5 mode=same boundary=symm": "5x5 filter of a 1080p picture",
    "ndimage.gaussian_filter 1080x1920 sigma=2": "Gaussian blur of a 1080p picture",
    "ndimage.median_filter 1080x1920 data=photo size=5 mode=nearest uint8": "5x5 median of an 8-bit 1080p picture",
}
SUITES = {
    "overview": "\n".join(OVERVIEW),
    "dense": """
        conv2d 1x64x224x224 out=64 kernel=3
        conv2d 1x256x56x56 out=256 kernel=3
        conv2d 8x64x56x56 out=64 kernel=3
        conv2d 8x128x28x28 out=128 kernel=3
        conv2d 8x256x14x14 out=256 kernel=3
        conv2d 1x512x7x7 out=512 kernel=3
        conv2d 1x256x19x19 out=256 kernel=3
        conv2d 64x32x32x32 out=64 kernel=3
        conv2d 8x64x27x27 out=192 kernel=5
        conv2d 4x128x33x33 out=128 kernel=3 dilation=2
    """,
    "other": """
        conv2d 64x1x28x28 out=32 kernel=3
        conv2d 8x3x224x224 out=64 kernel=7 stride=2
        conv2d 8x64x56x56 out=128 kernel=3 stride=2
        conv2d 8x256x56x56 out=64 kernel=1
        conv2d 8x1024x14x14 out=256 kernel=1
        conv2d 8x144x56x56 kernel=3 groups=144
        conv2d 8x96x56x56 kernel=7 groups=96
        conv2d 8x128x56x56 out=128 kernel=3 groups=32
        conv2d 1x8x8x8 out=8 kernel=3
    """,
    "wide": """
        conv2d 8x64x56x56 out=64 kernel=3 float64
        conv1d 8x64x4000 out=128 kernel=3
        conv1d 8x64x4000 out=64 kernel=9 dilation=4
        conv3d 1x32x32x64x64 out=32 kernel=3
        conv3d 2x1x48x48x48 out=16 kernel=3
        conv_transpose2d 8x128x28x28 out=64 kernel=4 stride=2
    """,
    "long": """
        conv1d 8x1x48000 out=1 kernel=512
        conv1d 4x8x16000 out=8 kernel=1024
        conv1d 1x1x480000 out=1 kernel=4096
        conv1d 2x16x16384 kernel=4096 groups=16
        conv1d 1x1x131072 out=1 kernel=16384
        conv2d 1x1x1024x1024 out=1 kernel=31
        conv2d 4x32x56x56 kernel=31 groups=32
        conv2d 1x3x256x256 out=4 kernel=63
        conv2d 1x1x512x512 out=1 kernel=101
    """,
    "pool": """
        max_pool2d 8x64x112x112 kernel=3 stride=2 padding=1
        max_pool2d 64x32x28x28 kernel=2
        avg_pool2d 8x128x56x56 kernel=2
        avg_pool2d 8x192x35x35 kernel=3 stride=1 padding=1
    """,
    "filter": """
        signal.convolve2d 1080x1920 kernel=3 mode=same boundary=symm float64
        signal.convolve2d 1080x1920 kernel=5 mode=same boundary=symm
        signal.convolve2d 1080x1920 kernel=11 mode=same boundary=symm
        signal.convolve2d 1024x1024 kernel=31 mode=same boundary=symm float64
        ndimage.correlate 2160x3840 kernel=7
        ndimage.correlate 128x128x128 kernel=3
        ndimage.gaussian_filter 2160x3840 sigma=2
        ndimage.gaussian_filter 1024x1024 sigma=8 float64
        ndimage.uniform_filter 2160x3840 size=15
        filter2d 1080x1920x3 kernel=3 uint8
        filter2d 1080x1920x3 kernel=7 uint8
    """,
    "small": """
        signal.convolve2d 8x8 kernel=3 mode=same float64
        signal.convolve2d 64x64 kernel=5 mode=same boundary=symm
        signal.correlate2d 28x28 kernel=3 mode=valid float64
        signal.convolve 100 kernel=5 float64
        signal.fftconvolve 100 kernel=31 float64
        ndimage.correlate 8x8 kernel=3 float64
        ndimage.convolve 32x32 kernel=3
        ndimage.correlate1d 100 kernel=5 float64
        ndimage.gaussian_filter 16x16 sigma=1 float64
        ndimage.gaussian_filter1d 100 sigma=2 float64
        ndimage.uniform_filter 8x8 size=3 float64
        ndimage.uniform_filter1d 100 size=5 float64
        ndimage.sobel 64x64
    """,
    "signal": """
        signal.convolve 1000000 kernel=5 float64
        signal.convolve 1000000 kernel=50 float64
        signal.convolve 1000000 kernel=500 float64
        signal.convolve 1000000 kernel=5000 float64
        signal.convolve 48000 kernel=15 mode=same
        signal.convolve 48000 kernel=127 mode=same
        signal.convolve 48000 kernel=2047 mode=same
        signal.correlate 10000 kernel=200 mode=valid float64
    """,
    "fft": """
        signal.fftconvolve 480000 data=audio weights=self int16
        signal.fftconvolve 1024x1024 data=photo weights=self uint16
        signal.fftconvolve 100000 kernel=100000 complex128
        signal.fftconvolve 1024x1024 data=photo weights=self float64
        signal.fftconvolve 1000000 kernel=1000000 float64
        signal.fftconvolve 64x64 kernel=64 float64
        signal.fftconvolve 800000 data=bell kernel=400000 weights=tails float64
        signal.fftconvolve 960000 data=drums kernel=48000 weights=reverb float64
        signal.fftconvolve 64x256x256 data=photo kernel=31 weights=psf
        signal.fftconvolve 2000x512 kernel=2000x512 axes=1 float64
    """,
    "pictures": """
        filter2d 2048x2048 data=photo kernel=blur dtype=uint8 uint8
        filter2d 1080x1920x3 data=photo kernel=blur dtype=uint8 uint8
        filter2d 2048x2048 data=photo kernel=sharpen dtype=uint8 uint8
        filter2d 1080x1920x3 data=photo kernel=sharpen dtype=uint8 uint8
        filter2d 2048x2048 data=photo kernel=3 weights=box dtype=uint8 uint8
        filter2d 2048x2048 data=photo kernel=15 weights=box dtype=uint8 uint8
        filter2d 2048x2048 data=photo kernel=3 weights=box dtype=uint16 uint16
        filter2d 2048x2048 data=photo kernel=15 weights=box dtype=uint16 uint16
        filter2d 1080x1920x4 data=photo kernel=5 weights=box dtype=uint8 uint8
        filter2d 1080x1920x3 data=photo kernel=7 weights=gaussian dtype=uint8 uint8
        filter2d 1080x1920x3 data=photo kernel=19 weights=gaussian dtype=uint8 uint8
        filter2d 2048x2048 data=stars kernel=51 weights=psf
        filter2d 2048x2048 data=mask kernel=25 weights=disc uint8
    """,
    "layouts": """
        ndimage.gaussian_filter 2048x2048 data=photo sigma=2 fortran
        ndimage.correlate 2048x2048 data=photo kernel=5 fortran
    """,
    "windows": """
        ndimage.median_filter 2048x2048 data=photo size=3 mode=nearest uint8
        ndimage.median_filter 2048x2048 data=photo size=5 mode=nearest uint8
        ndimage.median_filter 2048x2048 data=photo size=3 mode=nearest uint16
        ndimage.median_filter 2048x2048 data=photo size=5 mode=nearest uint16
        ndimage.median_filter 2048x2048 data=photo size=3 mode=nearest
        ndimage.median_filter 2048x2048 data=photo size=5 mode=nearest
        ndimage.median_filter 512x512 data=photo size=7 uint16
        ndimage.median_filter 512x512 data=photo size=15 uint16
        ndimage.median_filter 32x256x256 data=photo size=3 uint16
        ndimage.maximum_filter 2048x2048 data=photo size=3 uint16
        ndimage.maximum_filter 2048x2048 data=photo size=31 uint16
        ndimage.white_tophat 2048x2048 data=photo kernel=15 weights=disc uint16
        ndimage.binary_opening 2048x2048 data=mask kernel=5 weights=disc bool
    """,
    "fir": """
        signal.upfirdn 64x100000 kernel=101 down=4 float64
        signal.lfilter 64x100000 kernel=101 float64
        signal.filtfilt 64x100000 kernel=101 float64
        signal.savgol_filter 64x100000 window_length=31 polyorder=3 float64
        signal.decimate 64x100000 q=4 ftype=fir float64
        signal.resample_poly 2646000x2 up=160 down=147 float64
    """,
    "skimage": """
        skimage.feature.canny 2048x2048 data=photo sigma=2 uint8
        skimage.filters.frangi 1024x1024 data=photo float64
        skimage.feature.blob_log 1024x1024 data=photo threshold=0.1 float64
        skimage.metrics.structural_similarity 2048x2048 data=photo uint8
        skimage.filters.median 1024x1024 data=photo kernel=7 weights=disc uint16
        skimage.morphology.white_tophat 1024x1024 data=photo kernel=15 weights=disc uint16
    """,
    "infer": """
        infer 1x3x224x224 network=resnet18
        infer 8x3x224x224 network=resnet18
        infer 1x3x224x224 network=resnet50
        infer 1x3x224x224 network=alexnet
        infer 1x17x19x19 network=go
    """,
    "mobile": "infer 1x3x224x224 network=mobilenet_v2",
    "start": "start 1x3x224x224 network=resnet18",
    "train": """
        train 64x1x28x28 network=digits
        train 64x3x32x32 network=photos
    """,
    "modern": """
        train 64x3x32x32 network=efficientnet compiled=true
        train 64x3x32x32 network=convnext compiled=true
        train 8x3x96x96 network=unet compiled=true
    """,
}
# The suites that are measured against one library.
OWN_PEERS = {"fft": ("scipy",), "pictures": ("opencv",)}


def suite(name: str, **changes: object) -> list[Case]:
    """The cases of a suite, with `Case.changed` applied, in both memory orders where both count."""
    if name not in SUITES:
        raise ValueError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    cases = []
    for line in SUITES[name].strip().splitlines():
        case = dataclasses.replace(Case.parse(line), peers=OWN_PEERS.get(name, ())).changed(**changes)
        cases.append(case)
        has_two_orders = case.family in ("conv", "pool") and case.shape[1] * case.out_channels > 1
        if has_two_orders and name != "overview" and "layout" not in changes and case.through != "convolution":
            cases.append(case.changed(layout="last"))
    return cases
