"""Through ``fastconv filter``, the identity kernel returns what a file held, or the command names what it cannot."""

import io
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastconv.cli import main

imagecodecs, tifffile = pytest.importorskip("imagecodecs"), pytest.importorskip("tifffile")
Image, ImageCms = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageCms")
ndimage = pytest.importorskip("scipy.ndimage")

GEOREFERENCING = [
    (33550, "d", 3, (30.0, 30.0, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4100000.0, 0.0)),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633)),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("same.txt").write_text("1")


def noise(shape, dtype=np.uint8):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return random.normal(0, 100, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(max(limits.min, -(2**52)), min(limits.max, 2**52), shape, dtype, endpoint=True)


def command(line):
    has_filter = any(option in line for option in ("--kernel", "--gauss", "--median"))
    return main(["filter", *line.split(), *([] if has_filter else ["--kernel=same.txt"])])


def run(line):
    """The output's name."""
    assert command(line) == 0
    return line.split()[1]


@pytest.fixture
def refused(capsys):
    def check(line, cause):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert command(line) == 1
        assert cause in capsys.readouterr().err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    return check


def assert_same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def frames(name, mode="RGBA"):
    with Image.open(name) as file:
        pages, times = [], []
        for index in range(file.n_frames):
            file.seek(index)
            pages.append(np.asarray(file.convert(mode)))
            times.append(file.info.get("duration"))
        return np.array(pages), times, file.info.get("loop")


def opened(name):
    return Image.open(io.BytesIO(Path(name).read_bytes()))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 7), {}),
        ((5, 7), {"byteorder": ">", "compression": "zlib"}),
        ((5, 7), {"photometric": "miniswhite", "bigtiff": True}),
        ((20, 5, 7), {"compression": "lzw"}),
        ((6, 5, 7), {"truncate": True, "byteorder": ">"}),
        ((20, 19, 3), {"photometric": "rgb", "tile": (16, 16)}),
        ((3, 5, 7), {"photometric": "rgb", "planarconfig": "separate"}),
        ((5, 7, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((5, 7, 4), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        ((5, 7, 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        ((2, 5, 7, 6), {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_a_tiff_written_over_itself(dtype, shape, options):
    def layout():
        with tifffile.TiffFile("in.tif") as file:
            return [(p.shape, p.photometric, p.extrasamples, p.compression, p.tile) for p in file.pages]

    values = noise(shape, dtype)
    tifffile.imwrite("in.tif", values, **options)
    before = layout()
    assert_same(tifffile.imread(run("in.tif in.tif")), values)
    assert layout() == before


def test_unlike_pages_keep_their_own_tags():
    pages = [noise((5, 7)), noise((9, 4, 3), "u2"), noise((2, 2), "f4")]
    with tifffile.TiffWriter("in.tif") as file:
        for index, page in enumerate(pages):
            tags = [(286, "2I", 1, (index, 3)), (315, "s", 0, "Zoë".encode())]
            file.write(page, description=f"page {index}", resolution=(index + 1, 7), metadata=None, extratags=tags)
    with tifffile.TiffFile(run("in.tif in.tif")) as file:
        for index, (page, expected) in enumerate(zip(file.pages, pages, strict=True)):
            assert_same(page.asarray(), expected)
            assert (page.description, page.resolution) == (f"page {index}", (index + 1, 7))
            assert (page.tags[286].value, page.tags[315].value) == ((index, 3), "Zoë")


@pytest.mark.parametrize("options", [{}, {"truncate": True}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_an_imagej_hyperstack(options, refused):
    values = noise((2, 3, 2, 6, 7), "u2")
    metadata = {"axes": "TZCYX", "unit": "um", "spacing": 2.5, "finterval": 0.1, "Labels": list("abcdefghijkl")}
    tifffile.imwrite("in.tif", values, imagej=True, resolution=(1 / 0.325, 1 / 0.325), metadata=metadata, **options)
    with tifffile.TiffFile("in.tif") as old, tifffile.TiffFile(run("in.tif out.tif --gaussian 1")) as new:
        assert new.imagej_metadata == old.imagej_metadata
        assert new.pages[0].tags["XResolution"].value == old.pages[0].tags["XResolution"].value
        assert new.series[0].axes == "TZCYX"
        assert new.series[0].dataoffset  # ImageJ reads all planes from one place
        assert_allclose(new.asarray(), ndimage.gaussian_filter(values.astype(float), 1, axes=(3, 4)), atol=0.52)
    refused("in.tif out.npy", "ImageJ axes")
    with tifffile.TiffFile(run("in.tif one.tif --page 12")) as file:
        assert_same(file.asarray(), values[-1, -1, -1])
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((1 / 0.325,) * 2)


def test_an_imagej_lookup_table_is_no_palette():
    values, table = noise((2, 5, 7)), noise((3, 256), "u2")
    tifffile.imwrite("in.tif", values, imagej=True, colormap=table)
    with tifffile.TiffFile(run("in.tif in.tif")) as file:
        assert_same(file.asarray(), values)
        assert_same(file.pages[0].colormap, table)


def test_an_ome_stack(refused):
    values = noise((2, 5, 6, 7), "f4")
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.325, "PhysicalSizeY": 0.65, "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("in.ome.tif", values, metadata=metadata)
    with tifffile.TiffFile("in.ome.tif") as old, tifffile.TiffFile(run("in.ome.tif out.ome.tif")) as new:
        assert (new.ome_metadata, new.series[0].axes) == (old.ome_metadata, "CZYX")
        assert_same(new.asarray(), values)
    with tifffile.TiffFile(run("in.ome.tif one.tif --page 2")) as file:
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((1 / 0.325, 1 / 0.65))
    files = "".join(f'<TiffData><UUID FileName="{name}.tif">urn:uuid:{name}</UUID></TiffData>' for name in "ab")
    tifffile.imwrite("a.tif", values[0, 0], description=f"<OME>{files}</OME>", metadata=None)
    refused("a.tif a.tif", "several files")


@pytest.mark.parametrize("name", ["in.tif", "in.npy", "in.gif"])
def test_a_stack_takes_the_memory_of_a_few_pages(name):
    values = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None, None], (200, 200, 300))
    np.save("stack.npy", values)
    run(f"stack.npy {name}")
    tracemalloc.start()
    run(f"{name} {name} --kernel blur")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.size / 2
    assert_array_equal(np.atleast_3d(np.load(run(f"{name} out.npy"))[-1])[..., 0], values[-1])


def test_a_stack_shows_its_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    np.save("in.npy", noise((20, 5, 7)))
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    run("in.npy out.tif")
    assert "0/20" in terminal.getvalue()


@pytest.mark.parametrize("source", ["gif", "png", "webp"])
@pytest.mark.parametrize("target", ["gif", "png", "webp"])
@pytest.mark.parametrize("is_clear", [False, True])
def test_animations(source, target, is_clear):
    pages = noise((4, 6, 7, 4)) // 128 * 255
    pages = pages * (pages[..., 3:] > 0) if is_clear else pages[..., :3]
    first, *others = map(Image.fromarray, pages)
    options = {"disposal": 2} if source == "gif" else {"lossless": True}
    first.save(f"in.{source}", save_all=True, append_images=others, duration=[20, 50, 1000, 70], loop=3, **options)
    before, times, _ = frames(f"in.{source}")
    after, new_times, loop = frames(run(f"in.{source} in.{target}"))
    assert_same(after * (after[..., 3:] > 0), before * (before[..., 3:] > 0))
    assert new_times == times == [20, 50, 1000, 70]
    assert loop == 3 + (source == "gif") - (target == "gif")
    Path("zero.txt").write_text("0")
    assert frames(run(f"in.{source} black.{target} --kernel zero.txt"))[1] == times  # equal frames stay apart


def test_gif_frames_that_add_up_to_many_colours():
    pages = np.repeat(noise((1, 16, 16, 3)), 2, axis=0)
    pages = np.concatenate([pages, np.zeros_like(pages)], axis=2)
    pages[:, 0] = 0
    pages[1, 1:, 16:] = 255 - pages[0, 1:, :16]
    np.save("in.npy", pages)
    run("in.npy in.gif")
    assert_same(frames(run("in.gif in.gif"), "RGB")[0], pages)


def test_a_blended_and_a_deep_animated_png(refused):
    pages = np.uint8([[[[200, 0, 0, 255]] * 2], [[[0, 0, 200, 51]] * 2]])
    Image.fromarray(pages[0]).save("in.png", save_all=True, append_images=[Image.fromarray(pages[1])], blend=1)
    if frames("in.png", "RGBA")[0][1, ..., 3].min() == 255:
        assert_same(frames(run("in.png out.png"), "RGBA")[0][1], np.uint8([[[160, 0, 40, 255]] * 2]))
    else:  # older versions of Pillow blend the alpha as if it were a colour
        refused("in.png out.png", "blended with partial transparency")
    pages[1, ..., 3] = 0, 255
    Image.fromarray(pages[0]).save("in.png", save_all=True, append_images=[Image.fromarray(pages[1])], blend=1)
    assert frames(run("in.png out.png"))[0][1, 0].tolist() == [[200, 0, 0, 255], [0, 0, 200, 255]]
    deep = noise((3, 5, 7, 3), "u2")
    Path("in.png").write_bytes(imagecodecs.apng_encode(deep))
    assert_same(imagecodecs.apng_decode(Path(run("in.png in.png")).read_bytes()), deep)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 2), (5, 7, 3), (5, 7, 4), (1, 1, 3), (3, 3)])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_png_keeps_its_depth_and_hidden_colours(shape, dtype):
    values = noise(shape, dtype) >> 4
    values[0, ..., -1] = 0
    Path("in.png").write_bytes(imagecodecs.png_encode(values))
    assert_same(imagecodecs.png_decode(Path(run("in.png in.png")).read_bytes()), values)
    assert_same(tifffile.imread(run("in.png out.tif")), values)
    assert_same(imagecodecs.png_decode(Path(run("out.tif out.png")).read_bytes()), values)


@pytest.mark.parametrize("name", ["in.png", "in.tif", "in.bmp", "in.pbm"])
def test_one_bit_stays_until_there_are_greys(name):
    values = noise((9, 11)) > 100
    Image.fromarray(values).save(name, **({"compression": "group4"} if name == "in.tif" else {}))
    assert_same(np.asarray(opened(run(f"{name} {name}"))), values)
    assert_allclose(opened(run(f"{name} {name} --gaussian 1")), ndimage.gaussian_filter(values * 255.0, 1), atol=0.51)


def test_a_stack_of_masks():
    values = noise((5, 9, 11)) > 100
    tifffile.imwrite("in.ome.tif", values)
    assert_same(tifffile.imread(run("in.ome.tif in.ome.tif")), values)
    with tifffile.TiffFile(run("in.ome.tif out.ome.tif --gaussian 1")) as file:
        assert 'Type="uint8"' in file.ome_metadata
        assert_allclose(file.asarray(), ndimage.gaussian_filter(values * 255.0, 1, axes=(1, 2)), atol=0.51)
    np.save("in.npy", values)
    assert_same(np.load(run("in.npy in.npy")), values)


@pytest.mark.parametrize("bits", [2, 4, 12])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("shape", [(6, 7), (5, 6, 7)])
def test_packed_samples_keep_their_depth(bits, photometric, shape):
    values = noise(shape, "u1" if bits < 8 else "u2") % 2**bits
    tifffile.imwrite("in.tif", values, bitspersample=bits, photometric=photometric)
    with tifffile.TiffFile(run("in.tif in.tif")) as file:
        assert file.pages[0].bitspersample == bits
        assert_same(file.asarray(), values)
    if photometric == "minisblack":
        Path("twice.txt").write_text("2")
        assert_same(tifffile.imread(run("in.tif in.tif --kernel twice.txt")), np.minimum(2 * values, 2**bits - 1))


def test_a_motion_photo_is_not_written_over(refused):
    Image.fromarray(noise((8, 8))).save("in.jpg")
    Path("in.jpg").write_bytes(Path("in.jpg").read_bytes() + b"a video")
    refused("in.jpg in.jpg", "video")
    run("in.jpg in.jpg --drop-metadata")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["out.tif", "out.png"])
def test_a_tiff_is_turned_upright(orientation, name):
    values = np.uint8([[1, 2, 3], [4, 5, 6]])
    tifffile.imwrite("in.tif", values, extratags=[(274, "H", 1, orientation)], resolution=(100, 200))
    turned = [values, values[:, ::-1], values[::-1, ::-1], values[::-1], values.T]
    turned += [[[4, 1], [5, 2], [6, 3]], [[6, 3], [5, 2], [4, 1]], [[3, 6], [2, 5], [1, 4]]]
    image = opened(run(f"in.tif {name}"))
    assert_array_equal(image, turned[orientation - 1])
    assert image.info["dpi"] == pytest.approx((100, 200) if orientation < 5 else (200, 100), abs=0.1)
    if name == "out.tif":
        assert_array_equal(tifffile.imread(name), turned[orientation - 1])


def test_zero_as_white():
    tifffile.imwrite("in.tif", np.uint16([[0, 65535]]), photometric="miniswhite")
    assert_array_equal(opened(run("in.tif out.png")), [[65535, 0]])


@pytest.mark.parametrize("name", ["in.jpg", "out.png", "out.webp"])
def test_exif_with_a_signed_altitude(name):
    def directory(*entries, next=0):
        return struct.pack(f"<H{'HHII' * len(entries)}I", len(entries), *np.ravel(entries), next)

    exif = b"II*\0\x08\0\0\0" + directory((274, 3, 1, 6), (34853, 4, 1, 38), next=64) + directory((6, 10, 1, 56))
    exif += struct.pack("<ii", -5, 1) + directory((513, 4, 1, 94), (514, 4, 1, 9)) + b"thumbnail"
    values = np.uint8(np.add.outer(np.arange(16) * 8, np.arange(24) * 3))
    Image.fromarray(values).save("in.jpg", exif=b"Exif\0\0" + exif, quality=100)
    image = opened(run(f"in.jpg {name}"))
    assert_allclose(np.asarray(image.convert("L"), int), np.rot90(values, -1), atol=3)
    assert (image.getexif()[274], image.getexif().get_ifd(34853)[6]) == (1, -5)
    assert b"thumbnail" not in Path(name).read_bytes()
    assert not opened(run(f"{name} {name} --drop-metadata")).getexif()


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.tif", "in.webp"])
def test_profiles_and_comments_are_kept(name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    chunks = pytest.importorskip("PIL.PngImagePlugin").PngInfo()
    chunks.add_text("Comment", "a remark")
    remarks = {"pnginfo": chunks, "comment": "a remark", "description": "a remark", "xmp": b"a remark"}
    Image.fromarray(noise((5, 7, 3))).save(name, icc_profile=profile, **remarks)
    before = Path(name).read_bytes().count(b"a remark")
    assert opened(run(f"{name} {name}")).info["icc_profile"] == profile
    assert Path(name).read_bytes().count(b"a remark") == before > 0


def test_a_microscopes_scale(refused):
    tifffile.imwrite("in.tif", noise((5, 7)), resolution=(1e4 / 0.325,) * 2, resolutionunit="centimeter")
    for name in ("in.tif", "out.png"):
        assert opened(run(f"in.tif {name}")).info["dpi"] == pytest.approx((25400 / 0.325,) * 2)
    refused("in.tif out.jpg", "physical scale")
    run("in.tif out.jpg --drop-metadata")


@pytest.mark.parametrize(
    ("dtype", "marker"), [("i2", "-9999"), ("u1", "0"), ("u1", "255"), ("f4", "nan"), ("f4", "-3.4028234663852886e+38")]
)
def test_a_geotiff_leaves_out_no_data(dtype, marker, refused):
    values, hole = np.full((9, 9), 100, dtype), np.zeros((9, 9), bool)
    hole[4, 4] = hole[0, :2] = True
    values[hole] = float(marker)
    statistics = '<GDALMetadata><Item name="STATISTICS_MEAN" sample="0">100</Item></GDALMetadata>'
    tags = [*GEOREFERENCING, (42113, "s", 0, marker)]
    tifffile.imwrite("in.tif", values, extratags=[*tags, (42112, "s", 0, statistics)])
    assert_same(tifffile.imread(run("in.tif out.tif")), values)
    for options in ("--gaussian 2", "--kernel blur --repeat 3", "--kernel sharpen", "--median 3"):
        with tifffile.TiffFile(run(f"in.tif out.tif {options}")) as file:
            assert_allclose(file.asarray(), values, rtol=1e-5)
            assert [file.pages[0].tags[tag[0]].value for tag in tags] == [tag[3] for tag in tags]
            assert "STATISTICS" not in file.pages[0].tags[42112].value
    # A slope is unknown beside a hole, and a slope of 0 must not pass for a hole.
    edges = tifffile.imread(run("in.tif out.tif --kernel edges"))
    unknown = ndimage.binary_dilation(hole, np.ones((3, 3)))
    assert_array_equal(edges, np.where(unknown, values[4, 4], int(marker == "0")))
    refused("in.tif out.npy", "georeferencing")


def cmyk_profile():
    """A press whose cyan prints a grey of lightness 50."""
    corners = b"".join(bytes([0 if index % 2 else 128 if index >= 8 else 255, 128, 128]) for index in range(16))
    matrix = struct.pack(">9i", *np.eye(3, dtype=int).ravel() * 65536)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + bytes(range(256)) * 4 + corners + bytes(range(256)) * 3
    header = struct.pack(
        ">I4xI12s12x4s28x3I48x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp", 63190, 65536, 54061
    )
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["in.tif", "in.jpg"])
def test_a_cmyk_profile_is_applied(name, refused):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(name, icc_profile=cmyk_profile())
    image = opened(run(f"{name} out.png"))
    assert_allclose(np.asarray(image, int), 119, atol=2)  # that grey in sRGB
    assert "icc_profile" not in image.info
    refused(f"{name} {name}", "CMYK")


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (6, 5, 7), (2, 3, 5, 7, 2), (1, 5, 7)])
@pytest.mark.parametrize("dtype", ["u1", ">i4", "f8"])
def test_npy(shape, dtype):
    native = np.dtype(dtype).newbyteorder("=")
    values = noise(shape, native)
    np.save("in.npy", np.asfortranarray(values, dtype))
    assert_same(np.load(run("in.npy in.npy")), values)
    assert_same(tifffile.imread(run("in.npy out.tif")), values)
    rows = len(shape) - 2 - (len(shape) > 2 and shape[-1] <= 4)
    blurred = ndimage.gaussian_filter(values.astype(float), 1, axes=(rows, rows + 1))
    assert_allclose(np.load(run("in.npy out.npy --gaussian 1")), blurred, atol=0.51)


def test_the_size_limit_lies_above_real_photos(refused):
    Image.new("L", (16320, 12240), 7).save("in.jpg")
    assert opened(run("in.jpg in.jpg")).size == (16320, 12240)
    Path("huge.pgm").write_bytes(b"P5 50000 50000 255\n")
    refused("huge.pgm out.png", "2,147,483,648 pixels")


@pytest.mark.parametrize("size", [(4_000_000, 1), (1, 1_000_001)])
def test_the_longest_side_of_a_png(size, refused):
    for source, target in ("in.png", "out.tif"), ("in.tif", "out.png"):
        Image.new("L", size).save(source)
        refused(f"{source} {target}", f"{size[0]}x{size[1]} is past the limit of 1,000,000 pixels")
    Image.new("L", (1_000_000, 1)).save("in.png")
    assert opened(run("in.png out.png")).size == (1_000_000, 1)


@pytest.mark.parametrize(
    ("values", "options", "output", "cause"),
    [
        (noise((2, 5, 7)), {}, "out.jpg", "2 pages"),
        (noise((2, 5, 7)), {}, "in.tif --page 1", "other pages"),
        (noise((2, 5, 7)), {}, "out.tif --page 3", "from 1 to 2"),
        (noise((5, 7), "i1"), {}, "out.png", "int8"),
        (noise((5, 7, 4)), {"extrasamples": ["unspecified"]}, "out.png", "4 bands"),
        (noise((5, 7, 3)), {"photometric": "cielab"}, "out.tif", "CIELAB"),
        (noise((2, 16, 16)), {"volumetric": True, "tile": (16, 16)}, "in.tif", "volume"),
        (noise((5, 7)), {"extratags": [(37724, "B", 8, bytes(8))]}, "in.tif", "layers"),
        (noise((5, 7), "f4"), {"compression": "lerc"}, "in.tif", "LERC"),
        (np.int64([[2**53 + 1]]), {}, "in.tif", "2**53"),
        (np.complex64([[1j]]), {}, "in.tif", "complex64"),
        (np.float16([[60000, 0]]), {}, "in.tif --kernel edges", "range of floats"),
        (noise((5, 7)), {}, "out.fits", ".tif"),
    ],
)
def test_what_cannot_be_kept_is_refused(values, options, output, cause, refused):
    tifffile.imwrite("in.tif", values, **options)
    refused(f"in.tif {output}", cause)


def test_a_pyramid_is_refused_but_for_one_page(refused):
    values = noise((8, 8))
    with tifffile.TiffWriter("in.tif") as file:
        file.write(values, extratags=GEOREFERENCING)
        file.write(values[::2, ::2], subfiletype=1)
    refused("in.tif in.tif", "pyramid")
    with tifffile.TiffFile(run("in.tif out.tif --page 1")) as file:
        assert_same(file.asarray(), values)
        assert file.is_geotiff


def test_other_formats_are_refused_by_name(refused):
    cards = ["SIMPLE  = T", "BITPIX  = 16", "NAXIS   = 2", "NAXIS1  = 1", "NAXIS2  = 1", "BZERO   = 32768", "END"]
    Path("in.fits").write_bytes("".join(card.ljust(80) for card in cards).ljust(2880).encode() + bytes(2880))
    refused("in.fits out.tif", "FITS")
    Path("in.ppm").write_bytes(b"P6 1 1 65535\n" + bytes(6))
    refused("in.ppm in.ppm", "65535")


@pytest.mark.parametrize("name", ["in.tif", "in.png", "in.webp", "in.gif", "in.npy"])
def test_a_stack_that_is_cut_short_is_left_alone(name, refused):
    np.save("in.npy", noise((6, 30, 30)))
    content = Path(run(f"in.npy {name}")).read_bytes()
    Path(name).write_bytes(content[: len(content) * 3 // 5])
    refused(f"{name} {name}", f"cannot read {name}")


def test_a_conversion_is_noted_but_never_made_over_the_input(capsys, refused):
    Path("deep.bmp").write_bytes(imagecodecs.png_encode(noise((5, 7, 4), "u2")))
    run("deep.bmp out.bmp")
    notes = capsys.readouterr().err
    assert "16 bits" in notes and "transparency" in notes
    refused("deep.bmp deep.bmp", "would lose")


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp", "a.gif", "a.bmp", "a.ppm", "a.npy"])
def test_classify_reads_the_first_page_of_every_format(name):
    from fastconv.cli._pictures import read_picture

    values = noise((2, 5, 7, 3))
    np.save("in.npy", values)
    run(f"in.npy {name}" + " --page 1" * name.endswith(("bmp", "ppm")))
    assert_same(read_picture(name).pixels, values[0])
