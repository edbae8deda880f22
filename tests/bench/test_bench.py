"""The benchmark tool computes, checks and reports the right things. Nothing here depends on how fast anything is."""

import contextlib
import dataclasses
import json
import os
import re
import sys

import numpy as np
import pytest

import fastconv as fc
from fastconv import cli
from fastconv.bench import data, libraries, measure, networks, report, suites, sweep
from fastconv.bench.cases import ACTIVATIONS, DTYPES, FAMILIES, INTERFACES, Case
from fastconv.bench.worker import PeerProcess, Server, WorkerError

TINY = "conv2d 2x8x9x11 out=16 kernel=3"
METHOD = measure.Method(threads=1, rounds=3, seconds=1)
ENGINES = "torch onnxruntime openvino"
# Small cases that reach every branch of the adapters, and the peers that must be able to do each.
ADAPTED = {
    f"{TINY} convolution": f"{ENGINES} ncnn numpy",
    "conv2d 2x8x19x11 out=16 kernel=3x5 stride=2x1 dilation=1x2 groups=2 convolution": f"{ENGINES} ncnn numpy",
    "conv3d 2x4x5x6x7 out=6 kernel=3 float64 last": "torch numpy",
    "conv1d 2x4x900 out=6 kernel=512 groups=2 sliced": "torch scipy numpy",
    f"{TINY} last backward": "torch",
    f"{TINY} padding_mode=reflect backward": "torch",
    "conv_transpose2d 2x8x9x11 out=4 kernel=4 stride=2 backward": "torch",
    "conv_transpose2d 2x8x9x11 out=4 kernel=4 stride=2 convolution": "torch",
    "max_pool2d 2x8x9x11 kernel=3 stride=2 padding=1 last backward": "torch",
    "adaptive_avg_pool1d 2x8x19 output_size=3 backward": "torch",
    "signal.correlate 200 kernel=51 mode=same": "scipy numpy",
    "signal.convolve2d 20x30 kernel=3x5 mode=same boundary=symm float64": "scipy opencv",
    "ndimage.convolve1d 20x30 kernel=5 axis=0 mode=mirror": "scipy opencv",
    "ndimage.gaussian_filter 40x50 sigma=1.5 mode=nearest": "scipy opencv",
    "ndimage.uniform_filter1d 20x30 size=5 mode=constant": "scipy opencv",
    "ndimage.sobel 20x30 axis=0": "scipy opencv",
    "ndimage.laplace 20x30": "scipy opencv",
    "filter2d 20x30x3 kernel=3 border=reflect uint8": "scipy opencv",
    "filter2d 40x50x3 data=photo kernel=blur dtype=uint8 uint8": "scipy opencv",
    "filter2d 40x50 data=photo kernel=sharpen dtype=uint8 uint8": "scipy opencv",
    "filter2d 40x50 data=photo kernel=sobel_x uint8 fortran": "scipy opencv",
    "filter2d 40x50x4 data=photo kernel=5x3 weights=box dtype=uint16 uint16 bigendian": "scipy opencv",
    "filter2d 40x50x3 data=photo kernel=19 weights=gaussian dtype=uint8 uint8": "scipy opencv",
    "filter2d 40x50 data=mask kernel=9 weights=disc bool": "scipy opencv",
    "filter2d 80x90 data=stars kernel=11 weights=psf": "scipy opencv",
    "filter2d 40x50 kernel=5 weights=disc nan_policy=omit": "scipy opencv",
    "ndimage.gaussian_filter 40x50 sigma=1 nan_policy=omit float64": "scipy opencv",
    "ndimage.gaussian_filter1d 40x50 sigma=2 axis=0 fortran": "scipy opencv",
    "ndimage.convolve 20x30 kernel=3x5 fortran": "scipy opencv",
    "ndimage.correlate 6x20x30 kernel=3 axes=1x2 bigendian": "scipy",
    "signal.fftconvolve 300 data=audio weights=self int16": "scipy",
    "signal.correlate 200 kernel=51 complex128": "scipy numpy",
    "signal.fftconvolve 800 data=bell kernel=400 weights=tails float64": "scipy numpy",
    "signal.oaconvolve 900 data=drums kernel=100 weights=reverb": "scipy numpy",
    "signal.fftconvolve 20x32 kernel=20x32 axes=1 float64": "scipy",
    "ndimage.median_filter 40x50 data=photo size=5 mode=nearest uint16": "scipy opencv",
    "ndimage.white_tophat 40x50 data=photo kernel=7 weights=disc uint8": "scipy opencv",
    "ndimage.binary_closing 40x50 data=mask kernel=5 weights=disc bool": "scipy opencv",
    "ndimage.maximum_filter 40x50 size=3x9": "scipy opencv",
    "ndimage.minimum_filter1d 40x50 size=7 mode=nearest": "scipy opencv",
    "signal.upfirdn 3x200 kernel=21 up=2 down=3": "scipy",
    "signal.filtfilt 200x3 kernel=21 axis=0 float64": "scipy",
    "signal.decimate 3x200 q=3 ftype=fir": "scipy",
    "skimage.filters.median 20x30 data=photo kernel=5 weights=disc uint16": "scipy",
    "skimage.metrics.structural_similarity 20x30 data=photo uint8": "scipy",
    "conv2d 2x8x9x11 out=16 kernel=3 activation=relu convolution": f"{ENGINES} ncnn",
    "conv1d 2x8x30 kernel=3 activation=hard_swish convolution": ENGINES,
    "ndimage.sobel 40x50 data=counts output=float32 uint16": "scipy opencv",
    "ndimage.gaussian_filter 9x20x30 data=mask sigma=0.8 uint8": "scipy",
    "ndimage.median_filter 40x50 kernel=5 weights=disc nan_policy=omit": "numpy",
    "ndimage.minimum_filter 40x50 size=5 nan_policy=omit": "scipy opencv",
    "ndimage.median_filter 40x50 size=3 mode=nearest patched": "scipy opencv",
    "softmax 2x10x5x6 axis=1 last": "torch scipy",
    "one_hot 2x5x6 num_classes=7 axis=1 int32": "torch numpy",
    "infer 1x3x16x16 network=efficientnet": ENGINES,
    "infer 1x1x28x28 network=digits frozen": "torch",
    "infer 1x1x28x28 network=digits compile": "torch",
    "train 4x1x28x28 network=digits compile": "torch",
    "infer 1x3x32x32 network=mobilenet_v2": ENGINES,
    "infer 1x3x32x32 network=resnet18": ENGINES,
    "infer 1x17x19x19 network=go": "torch",
    "start 1x1x28x28 network=digits": "onnxruntime",
    "train 4x1x28x28 network=digits": "torch",
    "train 4x3x32x32 network=photos": "torch",
    "train 4x3x16x16 network=efficientnet": "torch",
    "train 2x3x16x16 network=convnext": "torch",
    "train 2x3x16x16 network=unet": "torch",
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    started = {
        name: PeerProcess(name, 1, str(tmp_path_factory.mktemp(name)), METHOD.environment(1))
        for name in libraries.LIBRARIES
    }
    yield started
    for worker in started.values():
        worker.close()


@pytest.mark.parametrize(("text", "peer"), [(text, peer) for text, peers in ADAPTED.items() for peer in peers.split()])
def test_every_way_of_a_peer_computes_what_fastconv_does(text, peer, workers):
    case = Case.parse(text)
    if not libraries.is_installed(peer):
        pytest.skip(f"{peer} is not installed")
    if missing := libraries.missing_packages(case):
        pytest.skip(f"it needs {missing}")
    ours, *our_others = workers["fastconv"].ask("prepare", case)
    theirs = workers[peer].ask("prepare", case)
    assert theirs
    least, most = (0.001, np.inf) if "data=" in text else (0.01, 1000)
    assert least < np.abs(ours[0]).max() < most
    for outputs in theirs + our_others:
        assert not measure.mismatch(case, ours, outputs)
        assert ours[0].dtype.kind in "iu" or measure.difference(ours, outputs) <= measure.TOLERANCES[case.precision]


def test_a_patched_case_runs_scipy_on_fastconv_only_while_it_is_prepared(tmp_path, monkeypatch):
    ndimage = pytest.importorskip("scipy.ndimage")
    monkeypatch.setattr(fc.ndimage, "laplace", lambda input: np.array("ours"))
    server = Server("fastconv", fc.get_num_threads(), tmp_path)
    assert server.prepare(Case.parse("ndimage.laplace 9 patched")) == [["ours"]]
    assert ndimage.laplace([1, 4]) == "ours"
    server.prepare(Case.parse(TINY))
    assert ndimage.laplace([1, 4]).tolist() == [3, -3]


@pytest.mark.parametrize(
    ("text", "ours", "theirs", "passes"),
    [
        ("ndimage.uniform_filter 2 nan_policy=omit", [1, np.nan], [1, np.inf], True),
        ("ndimage.uniform_filter 2 nan_policy=omit", [1, np.nan], [1, 1], False),
        ("ndimage.median_filter 2 nan_policy=omit", [1, 1], [1, np.nan], False),
        ("ndimage.gaussian_filter 2 sigma=1 data=mask uint8", [255, 255], [254, 254], True),
        ("ndimage.gaussian_filter 2 sigma=1 data=mask uint8", [254, 254], [255, 255], False),
        ("ndimage.gaussian_filter 2 sigma=1 data=mask uint8", [255, 255], [253, 253], False),
    ],
)
def test_empty_windows_and_flat_areas_may_differ_only_as_documented(text, ours, theirs, passes):
    case = Case.parse(text)
    assert bool(measure.mismatch(case, [np.array(ours, case.dtype)], [np.array(theirs, case.dtype)])) != passes


def test_a_quantised_case_is_checked_layer_by_layer(workers, monkeypatch):
    case = Case.parse("infer 2x1x28x28 network=digits quantized=true")
    if missing := libraries.missing_packages(case):
        pytest.skip(f"it needs {missing}")
    pair = {name: workers[name] for name in ("fastconv", "onnxruntime")}
    method, machine = measure.Method(1, 1, 0.001), measure.Hardware({}, {"float32": 1e6}, 1e9)
    assert measure.measure_case(case, method, machine, pair).ratio
    (quantized,), (plain,) = (
        pair["fastconv"].ask("prepare", dataclasses.replace(case, options=case.options | {"quantized": flag}))
        for flag in (True, False)
    )
    assert 1e-3 < measure.difference(plain, quantized) < 0.1
    monkeypatch.setitem(measure.TOLERANCES, "float32", -1)
    assert "from the same integers" in measure.measure_case(case, method, machine, pair).faults[0]


def test_a_fast_case_runs_against_bfloat16(workers):
    pytest.importorskip("torch")
    case = Case.parse("conv2d 2x64x9x11 out=64 kernel=3 last backward fast")
    (ours,), (theirs,) = (workers[name].ask("prepare", case) for name in ("fastconv", "torch"))
    assert measure.difference(ours, theirs) > 1e-3 and not measure.mismatch(case, ours, theirs)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_peak_memory_of_training(tmp_path):
    with contextlib.closing(PeerProcess("fastconv", 1, str(tmp_path), METHOD.environment(1, False))) as worker:
        peak, imports = worker.ask("training_bytes", Case.parse("train 64x1x28x28 network=digits"))
    assert 64 * 32 * 28 * 28 * 4 < peak - imports < 100 << 20


def test_a_worker_reports_errors_and_survives_a_crash(workers):
    worker = workers["fastconv"]
    with pytest.raises(WorkerError, match=r"ValueError.*groups"):
        worker.ask("prepare", Case.parse(f"{TINY} groups=3"))
    worker.process.kill()
    with pytest.raises(WorkerError, match="crash"):
        worker.ask("version")
    assert worker.ask("prepare", Case.parse(TINY))[0][0].shape == (2, 16, 9, 11)


@pytest.mark.skipif(sys.platform != "linux", reason="needs waitid")
def test_a_worker_is_stopped_between_requests(workers):
    workers["numpy"].ask("version")
    pid = workers["numpy"].process.pid
    assert os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED


def test_the_workers_environment(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    variables = dataclasses.replace(METHOD, instruction_set="avx2").environment(3)
    assert "OPENBLAS_CORETYPE" not in variables
    names = "MALLOC_MMAP_MAX_", "OMP_NUM_THREADS", "FASTCONV_ISA", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY"
    assert [variables[name] for name in names] == ["0", "3", "avx2", "AVX2", "avx2"]


class Scripted:
    """Stands in for a worker: gives a fixed output and time, and logs its turns."""

    def __init__(self, log, output, seconds):
        self.log, self.answers = log, {"prepare": [[output]], "time": (seconds, ""), "version": "1"}

    def ask(self, request, *arguments):
        self.log += [self] * (request == "time")
        return self.answers[request]


def measured(their_output):
    log, machine = [], measure.Hardware({}, {"float32": 1e6}, 1e9)
    pair = {"fastconv": Scripted(log, np.ones((2, 16, 9, 11)), 0.5), "torch": Scripted(log, their_output, 1.5)}
    return measure.measure_case(Case.parse(TINY), METHOD, machine, pair), log, list(pair.values())


def test_rounds_alternate_and_give_the_ratio_and_the_share_of_the_limit():
    result, log, pair = measured(np.ones((2, 16, 9, 11)))
    assert log == pair * 3
    assert (result.ratio, result.limit) == (3, "FMA")
    assert result.share_of_limit == pytest.approx(2 * (2 * 16 * 9 * 11) * (8 * 3 * 3) / 1e6 / 0.5)


@pytest.mark.parametrize("output", [np.r_[1.001, np.ones(3167)], np.r_[np.ones(3167), np.nan], np.ones(5)])
def test_values_that_differ_are_never_timed(output):
    result, log, _ = measured(output)
    assert "torch differs" in result.faults[0]
    assert (log, result.ratio) == ([], None)


@pytest.mark.parametrize(
    ("dtype", "steps", "share", "passes"),
    [("uint8", 2, 0.05, True), ("uint8", 3, 0.01, False), ("uint8", -1, 0.5, False), ("uint16", 2, 0.01, False)],
)
def test_integer_results_may_differ_only_by_rounding(dtype, steps, share, passes):
    ours = np.full(100, 200, dtype)
    theirs = (ours + steps * (np.arange(100) < 100 * share)).astype(dtype)
    assert bool(measure.mismatch(Case.parse(f"filter2d 10x10 kernel=3 {dtype}"), [ours], [theirs])) != passes


@pytest.mark.parametrize(
    ("text", "ways"),
    [
        ("filter2d 20x30 kernel=blur dtype=uint8 uint8", "filter2D sepFilter2D GaussianBlur"),
        ("filter2d 20x30 kernel=sharpen dtype=uint8 uint8", "filter2D"),
        ("filter2d 20x30 kernel=7 weights=gaussian", "filter2D sepFilter2D GaussianBlur"),
        ("filter2d 20x30 kernel=5 weights=box uint16", "filter2D sepFilter2D boxFilter"),
    ],
)
def test_opencv_gets_every_function_that_fits(text, ways, tmp_path):
    pytest.importorskip("cv2")
    assert list(libraries.LIBRARIES["opencv"].ways(Case.parse(text), 1, tmp_path)) == ways.split()


@pytest.mark.parametrize(("name", "peer"), [("fft", "scipy"), ("pictures", "opencv")])
def test_a_suite_with_a_peer_of_its_own(name, peer, monkeypatch):
    monkeypatch.setattr(libraries, "is_installed", lambda library: True)
    for case in suites.suite(name, layout="fortran"):
        assert METHOD.contestants(case) == ["fastconv", peer]
        assert dataclasses.replace(METHOD, peers=["numpy"]).contestants(case) == ["fastconv", "numpy"]


@pytest.mark.parametrize("kind", ["noise", *data.INPUTS])
def test_data_is_repeatable_and_the_same_in_every_layout(kind):
    first, fortran, swapped = (
        Case.parse(f"filter2d 61x71 kernel=3 data={kind} uint16 {word}").arrays()[0]
        for word in ("first", "fortran", "bigendian")
    )
    assert first.std() > 0
    assert (fortran.flags.f_contiguous, swapped.dtype.str) == (True, ">u2")
    np.testing.assert_array_equal(fortran, first)
    np.testing.assert_array_equal(swapped, first)


def test_photos_are_smooth_and_omitted_pixels_are_nan():
    photo = Case.parse("filter2d 200x300 kernel=3 data=photo nan_policy=omit").arrays()[0]
    assert 0 < np.nanstd(np.diff(photo)) < 0.5 * np.nanstd(photo)
    assert np.isnan(photo).mean() == pytest.approx(0.01, abs=0.002)


def test_summary():
    results = [
        measure.Result("win", {"fastconv": 1, "torch": 8, "ncnn": 9, "direct": 0.95, "fft": 3}),
        measure.Result("loss", {"fastconv": 2, "torch": 4, "ncnn": 1, "direct": 1}),
    ]
    figures = report.summary(results)
    expected = {"cases": 2, "geometric_mean": pytest.approx(2), "worst": 0.5, "worst_case": "loss", "share_level": 0.5}
    assert figures["against the fastest peer"] == expected
    assert figures["against torch"]["geometric_mean"] == pytest.approx(4)
    assert figures[report.AUTO]["share_level"] == 0.5


def test_every_case_can_be_given_back_by_its_name():
    cases = [case for name in suites.SUITES for case in suites.suite(name, backward=True)] + sweep.random_cases(0, 300)
    assert [Case.parse(case.name) for case in cases] == cases


def test_a_sweep_is_repeatable_and_reaches_every_function():
    cases = sweep.random_cases(1, 6000)
    assert sweep.random_cases(1, 20) == cases[:20] != sweep.random_cases(2, 20)
    drawn = {case.function + "_backward" * case.backward for case in cases}
    assert {name for name in fc.__all__ if name.removesuffix("_backward").endswith(("1d", "2d", "3d"))} <= drawn
    assert {f"{module}.{name}" for module in ("signal", "ndimage") for name in getattr(fc, module).__all__} <= drawn


def test_a_sweep_reaches_every_interface_and_kind_of_data():
    cases = sweep.random_cases(1, 6000)
    assert {case.through for case in cases} == {"", *INTERFACES}
    assert {case.dtype for case in cases} == set(DTYPES)
    assert {case.activation for case in cases} == {"", *ACTIVATIONS}
    assert {case.options.get("data") for case in cases} == {None, *data.INPUTS}
    assert any(case.is_quantized for case in cases)
    assert {case.family for case in cases} == set(FAMILIES)
    assert {case.family for case in cases if case.omits_nan} == {"filter", "window"}
    assert {case.function for case in cases if case.fast and case.through == "compile"} == {"infer", "train"}


def test_counts_are_small_whole_numbers_in_every_dtype():
    floats, integers = (Case.parse(f"ndimage.sobel 60x70 data=counts {t}").arrays()[0] for t in ("float32", "uint16"))
    np.testing.assert_array_equal(floats, integers)
    assert integers.min() == 0 and 20 < integers.max() < 200


def test_memory_orders():
    assert [case.layout for case in suites.suite("dense")] == ["first", "last"] * 10
    assert [case.layout for case in suites.suite("dense", through="convolution")] == ["first"] * 10
    first, last, sliced = (Case.parse(f"{TINY} {word}").arrays()[0] for word in ("first", "last", "sliced"))
    assert first.shape == last.shape == sliced.shape == (2, 8, 9, 11)
    assert (first.flags.c_contiguous, last.strides[1], sliced.flags.c_contiguous) == (True, 4, False)


@pytest.mark.parametrize("algorithm", measure.ALGORITHMS)
def test_the_algorithm_shown_is_the_one_that_ran(algorithm, tmp_path):
    server = Server("fastconv", fc.get_num_threads(), tmp_path)
    server.prepare(dataclasses.replace(Case.parse(TINY), algorithm=algorithm))
    assert list(server.ways) == [algorithm]


@pytest.mark.parametrize(
    ("network", "billions"), [("resnet18", 1.81), ("resnet50", 4.09), ("alexnet", 0.71), ("mobilenet_v2", 0.30)]
)
def test_networks_have_their_known_number_of_multiplications(network, billions):
    assert networks.flops(network, (1, 3, 224, 224)) / 2e9 == pytest.approx(billions, abs=0.005)


def test_the_command_prints_saves_and_draws(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "figures.json"), "--plot", str(tmp_path / "chart.png")]
    rivals = ["--peers", "NumPy", "--scaling", "--algorithms"]
    assert cli.main(["bench", "--case", f"{TINY} stride=2", "--quick", "--rounds", "1", *rivals, *files]) == 0
    (case,) = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert {"fastconv", "numpy", "1 thread", "direct", "im2col"} <= set(case["seconds"])
    assert case["ratio"] == case["seconds"]["numpy"] / case["seconds"]["fastconv"]
    assert f"against numpy: geometric mean {case['ratio']:.2f}x" in capsys.readouterr().out
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def only_the_test_extra(monkeypatch):
    for module in ("torch", "onnx", "onnxruntime", "openvino", "ncnn", "cv2", "skimage"):
        monkeypatch.setitem(sys.modules, module, None)


def test_the_overview_has_a_rival_in_every_row_or_names_one(only_the_test_extra, capsys):
    assert cli.main(["bench", "--quick", "--rounds", "1", "-k", "512 channels", "-k", "Training"]) == 0
    printed = capsys.readouterr().out
    assert re.search(
        r"^3x3 convolution, 512 channels of 7x7 +[\d.]+ ms +NumPy +[\d.]+ ms +[\d.]+x as fast$", printed, re.M
    )
    assert re.search(r"^A training step of a small CNN +[\d.]+ ms +install torch$", printed, re.M)
    assert "Values checked: in 1 of 2 rows" in printed and "Not checked: no rival ran in 1 of 2 rows" in printed
    assert "pip install torch onnxruntime onnx openvino ncnn\n" in printed
    assert not re.search("FMA|kernel=|ratio|peer", printed)


def test_the_overview_needs_no_optional_package_and_knows_a_rival_for_every_row(only_the_test_extra):
    cases = suites.suite("overview")
    assert [case.name for case in cases] == list(suites.OVERVIEW)
    assert all(libraries.missing_rivals(case) and not libraries.missing_packages(case) for case in cases)


@pytest.mark.parametrize("show", [report.overview, report.text])
def test_a_report_vouches_only_for_values_that_matched(show):
    machine = measure.Hardware({"instruction set": "avx2", "threads": 1}, {}, 1e9)
    right, wrong = (measured(np.full((2, 16, 9, 11), value))[0] for value in (1, 2))
    assert "Values checked: in every row" in show(machine, [right])
    assert "Values checked: in 1 of 2 rows" in show(machine, [right, wrong])
    assert "Values checked" not in show(machine, [wrong]) and "FAILED: in 1 of 1" in show(machine, [wrong])


def test_a_case_that_needs_a_missing_package_names_it(only_the_test_extra, capsys):
    assert cli.main(["bench", "mobile"]) == 1
    assert "pip install onnx" in capsys.readouterr().err
    assert cli.main(["bench", "--case", TINY, "--case", f"{TINY} torch", "--quick", "--rounds", "1"]) == 0
    assert f"{TINY} torch: not run; it needs: pip install torch" in capsys.readouterr().out


def test_the_help_lists_every_suite_and_interface(capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", "--help"])
    options, _, listed = capsys.readouterr().out.partition("examples:")[0].partition("suites:")
    assert [line.split()[0] for line in listed.strip().splitlines()] == list(suites.SUITES)
    assert ",".join(INTERFACES) in options


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["sparse"], "no suite 'sparse'"),
        (["dense", "-k", "nothing"], "no case has 'nothing'"),
        (["--peers", "keras"], "no peer 'keras'"),
        (["--case", "conv2d"], "written like"),
        (["--case", "conv2d 8x8 kernel=3"], "batch, channels and 2 sizes"),
        (["--case", "conv2d 1x1x8x8"], "kernel=3"),
        (["--case", "conv2d 1x1x8x8 kernel=3x3x3"], "kernel must be"),
        (["--case", f"{TINY} groups=0"], "groups must be"),
        (["--case", f"{TINY} padding=same"], "padding must be"),
        (["--case", f"{TINY} quick"], "'quick'"),
        (["--case", "filter2d 8x8 kernel=3 data=cats"], "data= must be one of noise, photo"),
        (["--case", "filter2d 8x8 weights=box"], "weights= needs"),
        (["--case", "filter2d 8x8 kernel=emboss"], "kernel must be"),
        (["--case", "argmax 8x8"], "cannot time 'argmax'"),
        (["--case", "one_hot 8"], "num_classes=10"),
        (["--case", f"{TINY} activation=swish"], "one of relu"),
        (["--case", f"{TINY} patched"], "'patched' does not apply"),
        (["--case", f"{TINY} groups=3", "--peers", "numpy"], "1 of 1 cases failed"),
        (["--json", "no/such/folder.json"], "no folder"),
    ],
)
def test_bad_arguments_are_named(argv, message, capsys):
    assert cli.main(["bench", *argv]) == 1
    assert message in capsys.readouterr().err
