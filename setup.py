"""Build each kernel source once per instruction set and precision.

Switches for developers, as environment variables:

FASTCONV_TARGETS   builds only these, such as ``avx512_float32`` or ``avx2,baseline``
FASTCONV_MODULES   builds only these sources, such as ``_kernels``
FASTCONV_CHECKED   ``1`` adds bounds checks; ``address`` adds AddressSanitizer to them
FASTCONV_OPTIMIZE  ``1`` compiles sooner, to slower code; the default is ``3``
FASTCONV_OPENMP    ``0`` builds with threads of our own in place of OpenMP's
"""

import copy
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

X86_FLAGS = {"avx512": ["-march=x86-64-v4"], "avx2": ["-march=x86-64-v3"], "baseline": []}
PRECISIONS = {"float32": "4", "float64": "8"}
EXTRA_PRECISIONS = {"_filter_kernels": {"uint16": "2"}, "_rank_kernels": {"uint8": "1", "uint16": "2"}}
FLOAT32_ONLY = {"_quantized_kernels"}
# These spend their time in calls of Python, so they are compiled for size.
GLUE = ("fastconv._memoryviews", "fastconv._core.shared", "fastconv._ops.operations", "fastconv.graph.")
OPENMP_FLAGS = ["-fopenmp"]
PLATFORM = sysconfig.get_platform()
IS_LINUX = PLATFORM.startswith("linux")
IS_WINDOWS = PLATFORM.startswith("win")
ZIG_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
CHECKED = os.environ.get("FASTCONV_CHECKED", "")


def is_wanted(variable: str, name: str) -> bool:
    return any(name.startswith(prefix) for prefix in os.environ.get(variable, "").split(","))


def is_kernel_source(name: str) -> bool:
    return name.endswith("_kernels")


class BuildTargets(build_ext):
    def finalize_options(self) -> None:
        self.distribution.ext_modules = [
            variant for extension in self.distribution.ext_modules for variant in variants(extension)
        ]
        super().finalize_options()
        if IS_LINUX and not (self.inplace or CHECKED):
            # A build in place keeps its symbols, for profilers.
            for extension in self.extensions:
                extension.extra_link_args.append("-s")
        self.parallel = self.parallel or os.cpu_count()
        if IS_WINDOWS:
            self.compiler = "mingw32"

    def build_extensions(self) -> None:
        if IS_WINDOWS:
            self.compiler.dll_libraries = []  # setuptools would add Microsoft's compiler's own runtime
        flags = self.openmp_flags()
        for extension in self.extensions:
            if extension.name == "fastconv._core.parallel":
                extension.extra_compile_args += flags
                extension.extra_link_args += flags
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # Variants share a C file, so each needs an object folder of its own.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        if IS_WINDOWS:
            # The import library would otherwise land in the wheel.
            extension.extra_link_args += [f"-Wl,--out-implib,{os.path.join(builder.build_temp, 'unused.lib')}"]
        build_ext.build_extension(builder, extension)

    def openmp_flags(self) -> list[str]:
        # On macOS and Windows, a second OpenMP runtime beside PyTorch's ends the process.
        if os.environ.get("FASTCONV_OPENMP") == "0" or IS_WINDOWS or sys.platform == "darwin":
            return []
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=OPENMP_FLAGS)
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=OPENMP_FLAGS)
            except (CompileError, LinkError):
                return []
        return OPENMP_FLAGS


def zig_compiler() -> str:
    """The Clang that pip installs for the build. Microsoft's compiler has no vector types, and GCC misaligns them."""
    if PLATFORM not in ZIG_TARGETS:
        raise SystemExit(f"fastconv needs a 64-bit Python, and this one is for {PLATFORM}")
    import ziglang

    zig = Path(ziglang.__file__).with_name("zig.exe" if sys.platform == "win32" else "zig")
    # Older Pythons define MS_WIN64 for Microsoft's compiler only.
    return f'"{zig.as_posix()}" cc -target {ZIG_TARGETS[PLATFORM]} -DMS_WIN64= -DNDEBUG'


def instruction_sets() -> dict[str, list[str]]:
    if PLATFORM == "win-amd64":
        return {name: [flag.replace("x86-64-", "x86_64_") for flag in flags] for name, flags in X86_FLAGS.items()}
    compiler = os.environ.get("CC", "cc")
    machine = subprocess.run(f"{compiler} -dumpmachine", shell=True, capture_output=True, text=True).stdout
    return X86_FLAGS if machine.startswith(("x86_64", "amd64")) else {"baseline": []}


def variants(extension: Extension) -> list[Extension]:
    leaf = extension.name.rpartition(".")[2]
    if not is_kernel_source(leaf) or "._targets." in extension.name:
        return [extension]
    if leaf == "_kernels":
        # GCC would make a second copy of Winograd's largest transform.
        extension.extra_compile_args.append("--param=ipa-cp-eval-threshold=1000000")
    precisions = {"float32": "4"} if leaf in FLOAT32_ONLY else PRECISIONS | EXTRA_PRECISIONS.get(leaf, {})
    found = []
    for instruction_set, flags in instruction_sets().items():
        for precision, size in precisions.items():
            if is_wanted("FASTCONV_TARGETS", f"{instruction_set}_{precision}"):
                variant = copy.deepcopy(extension)
                variant.name = f"fastconv._targets.{instruction_set}_{precision}.{leaf}"
                variant.extra_compile_args += [
                    *flags,
                    f"-DREAL_BYTES={size}",
                    # `cdef inline` must inline, or loops with constant bounds would not unroll into registers.
                    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
                    "--param=max-completely-peeled-insns=4000",
                    # A strided depthwise strip needs the larger figure to keep its sums in registers.
                    f"--param=max-peel-branches={300 if leaf == '_kernels' else 200}",
                    "--param=max-completely-peel-times=40",
                ]
                Path(*variant.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
                found.append(variant)
    return found


def extensions() -> list[Extension]:
    sanitizers = "undefined,address" if CHECKED == "address" else "undefined"
    checks = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"] if CHECKED else []
    flags = ["-O1", "-g1", *checks] if CHECKED else [f"-O{os.environ.get('FASTCONV_OPTIMIZE', 3)}", "-g0"]
    flags += ["-fno-asynchronous-unwind-tables"] * (IS_LINUX and not CHECKED)
    sources = [
        source for source in sorted(Path("fastconv").rglob("*.pyx")) if is_wanted("FASTCONV_MODULES", source.stem)
    ]
    return cythonize(
        [
            Extension(
                name,
                [path],
                include_dirs=["fastconv/_native/base"],
                depends=sorted(map(str, Path("fastconv/_native").rglob("*.h"))),
                extra_compile_args=[
                    *flags,
                    *["-Os"] * name.startswith(GLUE),
                    "-fno-wrapv",
                    "-ffp-contract=fast",
                    "-fno-math-errno",
                    "-w",
                ],
                extra_link_args=list(checks),
            )
            for name, path in [
                *((".".join(source.with_suffix("").parts), str(source)) for source in sources),
                ("fastconv._memoryviews", "build/_memoryviews.c"),
            ]
        ],
        build_dir="build/checked" if CHECKED else "build/cython",
        shared_utility_qualified_name="fastconv._memoryviews",
        compiler_directives={
            "language_level": 3,
            "boundscheck": bool(CHECKED),
            "initializedcheck": bool(CHECKED),
            "wraparound": False,
            "cdivision": True,
            "binding": False,
            "auto_pickle": False,
        },
    )


if IS_WINDOWS:
    os.environ["CC"] = zig_compiler()
if sys.platform == "darwin":
    # The Python of python.org would ask for both architectures at once, with the flags of one.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildTargets},
    options={"build": {"build_base": f"build/checked-{CHECKED}" if CHECKED else "build"}},
)
