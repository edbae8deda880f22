"""Build video.pyx. It needs no compiler flags and links to nothing: fastconv picks the instruction set when it runs."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import setup

import fastconv

# Cython searches sys.path for fastconv/api.pxd, and an editable install is not on it.
setup(ext_modules=cythonize("video.pyx", include_path=[str(Path(fastconv.__file__).parents[1])], language_level=3))
