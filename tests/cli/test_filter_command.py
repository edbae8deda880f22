import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastconv as fc
from fastconv.cli import main
from fastconv.cli._kernel_files import read_kernel

Image = pytest.importorskip("PIL.Image")
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("in.png")
    (tmp_path / "same.txt").write_text("1")


def filtered(input, output, *options):
    assert main(["filter", input, output, *(options or ("--kernel", "same.txt"))]) == 0
    with Image.open(output) as image:
        return np.asarray(image)


def test_edges_repeats_and_blurs():
    edges = fc.filter2d(PIXELS, "edges")
    assert_array_equal(filtered("in.png", "out.png", "--kernel", "Edges", "--abs"), np.abs(edges).clip(0, 255))
    twice = fc.filter2d(edges, "edges", dtype=np.uint8)
    assert_array_equal(filtered("in.png", "out.PNG", "--kernel", "edges", "--repeat", "2"), twice)
    blurred = fc.ndimage.gaussian_filter(PIXELS, (2, 2, 0), output=np.float32, mode="nearest")
    assert_array_equal(filtered("in.png", "out.png", "--gaussian", "2", "--border", "edge"), np.rint(blurred))
    np.save("kernel.npy", np.outer([1, 2, 1], [1, 2, 1]))
    expected = fc.filter2d(PIXELS, "blur", dtype=np.uint8)
    assert_array_equal(filtered("in.png", "in.png", "--kernel", "kernel.npy", "--normalize"), expected)


def test_medians(capsys):
    def median(pixels):
        padded = np.pad(pixels, [(1, 1), (1, 1), (0, 0)], "edge")
        return np.median(np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1)), axis=(3, 4))

    options = "--median", "3", "--border", "edge"
    assert_array_equal(filtered("in.png", "out.png", *options, "--repeat", "2"), median(median(PIXELS)))
    deep = PIXELS[..., :1].astype(np.uint16) * 251
    Image.fromarray(deep[..., 0]).save("deep.tif")
    assert_array_equal(filtered("deep.tif", "out.tif", *options), median(deep)[..., 0].astype(np.uint16), strict=True)
    Image.fromarray(PIXELS[..., 0] > 128).save("bits.png")
    assert_array_equal(filtered("bits.png", "out.png", *options), median(PIXELS)[..., 0] > 128, strict=True)
    assert main(["filter", "in.png", "out.png", "--median", "4"]) == 1
    assert "odd" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "shown"), [("1", "1"), ("L", "L"), ("LA", "LA"), ("P", "RGB"), ("RGBA", "RGBA"), ("CMYK", "RGB")]
)
def test_colour_models(mode, shown):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save("in.tif")
    assert_array_equal(filtered("in.tif", "out.png"), image.convert(shown))


def test_a_palette_image_is_filtered_by_its_colours():
    image = Image.fromarray(PIXELS).quantize(8)
    assert_array_equal(fc.filter2d(image, "blur"), fc.filter2d(np.asarray(image.convert("RGB")), "blur"))
    image.save("in.png", transparency=0)
    assert_array_equal(filtered("in.png", "out.png")[..., 3] == 0, np.asarray(image) == 0)


@pytest.mark.parametrize("name", ["in.png", "in.tif", "in.pgm"])
def test_sixteen_bits_are_kept_or_scaled(name):
    deep = PIXELS[..., 0].astype(np.uint16) * 257
    Image.fromarray(deep).save(name)
    assert_array_equal(filtered(name, "out.png"), deep)
    assert_array_equal(filtered(name, "out.bmp"), PIXELS[..., 0])


def test_float_pictures_need_tiff(capsys):
    Image.fromarray(PIXELS[..., 0] / np.float32(-7)).save("in.tif")
    assert_array_equal(filtered("in.tif", "out.tif"), PIXELS[..., 0] / np.float32(-7))
    assert main(["filter", "in.tif", "out.png", "--kernel", "blur"]) == 1
    assert ".tif" in capsys.readouterr().err


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("in.png", exif=exif)
    assert_array_equal(filtered("in.png", "out.png"), np.rot90(PIXELS, -1))


def test_transparency():
    layers = np.full((4, 8, 4), [255, 0, 0, 255], np.uint8)
    layers[:, 4:] = [0, 255, 0, 0]
    Image.fromarray(layers).save("in.png")
    blurred = filtered("in.png", "out.png", "--kernel", "blur")
    assert blurred[0, 3:5].tolist() == [[255, 0, 0, 191], [255, 0, 0, 64]]
    assert_array_equal(filtered("in.png", "out.png", "--kernel", "edges")[..., 3], layers[..., 3])
    assert filtered("in.png", "out.bmp")[0, 3:5].tolist() == [[255, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png out.png --kernel blur", "cannot read missing.png"),
        ("same.txt out.png --kernel blur", "cannot read same.txt"),
        ("in.png out.png --kernel blurr", "sharpen"),
        ("in.png out.png --kernel blur --repeat 0", "--repeat"),
        ("in.png out.png --kernel edges --repeat 99", "lower --repeat"),
        ("in.png out.png --kernel edges --normalize", "sum to zero"),
        ("in.png out.png --gaussian nan", "--gaussian"),
        ("in.png out.xbm --kernel blur", "cannot write out.xbm"),
        ("in.png out.doc --kernel blur", ".png"),
    ],
)
def test_a_failed_run_leaves_the_output_intact(tmp_path, capsys, arguments, message):
    output = tmp_path / arguments.split()[1]
    output.write_text("precious")
    assert main(["filter", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert output.read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "text",
    [
        "-1 0.5 2\n0 1 -0.25\n",
        "\ufeffMy kernel, version 2\r\n\r\n-1,0.5,2,\r\n,,\r\n0,1,-0.25,",
        "a;b;c\n-1;0,5;2\n0;1;-0,25",
        "# comment\n\N{MINUS SIGN}1\t0,5\t2\n0\t1\t-0,25  # another",
        "[[-1, 1/2, 2],\n [0, +1, -2.5E-1]]",
        "[[-1, 0.5, 2], [0, 1, -0.25]]",
        '"-1","0,5","2"\n"0","1","-0,25"',
    ],
)
def test_kernel_files_as_people_save_them(tmp_path, text):
    (tmp_path / "kernel.txt").write_bytes(text.encode())
    assert read_kernel(tmp_path / "kernel.txt").tolist() == [[-1, 0.5, 2], [0, 1, -0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n3", "line 2: 1 weights"),
        ("l 2 1\n1 2 1", "line 1: 'l' is not a number"),
        ("1,,2", "line 1: a cell is empty"),
        ("0,5, 0,5", "decimal marks"),
        ("1,000 2,000", "decimals or thousands"),
        ("#DIV/0!,1,2\n1,2,3", "line 1: '#DIV/0!'"),
        ("about 1,2,3\n1,2,3", "line 1: 'about'"),
        ("1.200;1\n0,5;1", "line 1: a point"),
        ("1 nan", "NaN"),
        ("title", "no rows"),
        ("1\0 \0002\0", "UTF-8"),
    ],
)
def test_doubtful_kernel_files_are_refused(tmp_path, text, message):
    (tmp_path / "kernel.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_kernel(tmp_path / "kernel.txt")


@pytest.mark.parametrize("name", ["out.png", "out.jpg", "out.tif"])
@pytest.mark.parametrize(("orientation", "expected"), [(1, (600, 300)), (6, (300, 600))])
def test_a_scan_keeps_its_printed_size(name, orientation, expected):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save("in.jpg", dpi=(600, 300), exif=exif)
    filtered("in.jpg", name)
    with Image.open(name) as image:
        assert tuple(map(float, image.info["dpi"])) == pytest.approx(expected, abs=0.1)


def test_floats_may_hold_nan_but_not_overflow(capsys):
    values = PIXELS[..., 0].astype(np.float32)
    Image.fromarray(values).save("in.tif")
    assert main(["filter", "in.tif", "out.tif", "--kernel", "edges", "--repeat", "100"]) == 1
    assert "grew past" in capsys.readouterr().err
    values[3, 3] = np.nan
    Image.fromarray(values).save("in.tif")
    assert_array_equal(filtered("in.tif", "out.tif"), values)


def test_a_one_bit_image_is_black_and_white():
    image = Image.fromarray(PIXELS).convert("1")
    assert_array_equal(fc.filter2d(image, [[1]], dtype=np.uint8), image.convert("L"))


@pytest.mark.parametrize(
    "text",
    [
        "kernel = [[1, 2],\n [3, 4]]",
        "kernel = np.array([[1, 2],\n [3, 4],\n])",
        "array([[1, 2], [3, 4]])",
        "k = [1 2\n3 4];",
        "size = [2, 2]\n1 2\n3 4",
    ],
)
def test_pasted_code_loses_no_row(text, tmp_path):
    (tmp_path / "kernel.txt").write_text(text)
    assert read_kernel(tmp_path / "kernel.txt").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("text", ["np.array([[1, 2],\n[3, 4]]) / 10", "k = 0.1 * np.array([[1, 2],\n[3, 4]\n])"])
def test_a_factor_is_not_dropped(text, tmp_path):
    (tmp_path / "kernel.txt").write_text(text)
    with pytest.raises(ValueError, match="a factor outside the brackets"):
        read_kernel(tmp_path / "kernel.txt")
