import pickle

import numpy as np
import pytest
from PIL import Image

from graphs import normal
from qc.ir.errors import InputError
from qc.ir.inputs import InputFormat
from qc.runtime.labels import read_labels
from qc.runtime.reporter import Reporter
from qc.runtime.samples import open_samples

IMAGE = InputFormat("x", "float32", (None, 3, 6, 8), "nchw")
DATA = normal(5, 3, 6, 8)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read(source, *formats, reporter=None, fit="stretch"):
    samples = open_samples(source, formats or [IMAGE], reporter or Reporter(), fit)
    return np.concatenate([next(iter(feed.values())) for feed in samples])


@pytest.mark.parametrize(
    "save",
    [
        np.save,
        lambda file, data: np.savez(file, x=data),
        lambda file, data: np.savez(file, data),
        lambda file, data: np.savez_compressed(file, x=data, labels=np.arange(5)),
        lambda file, data: np.save(file, np.asfortranarray(data)),
        lambda file, data: np.savez(file, x=np.asfortranarray(data)),
        lambda file, data: np.save(file, data.astype(">f8")),
        lambda file, data: np.save(file, data[:, None]),
    ],
)
def test_array_files_as_numpy_writes_them(tmp_path, save):
    with (tmp_path / "samples").open("wb") as file:
        save(file, DATA)
    np.testing.assert_array_equal(read(tmp_path / "samples"), DATA)


def test_folders_generators_and_single_samples(tmp_path):
    for index, sample in enumerate(DATA):
        np.save(tmp_path / f"{index}.npy", sample if index % 2 else sample[None])
    for source in (tmp_path, iter(DATA), ({"x": sample[None]} for sample in DATA), list(DATA)):
        np.testing.assert_array_equal(read(source), DATA)
    np.testing.assert_array_equal(read(DATA[0]), DATA[:1])


def test_the_other_layout_is_adapted_with_a_note():
    reporter = Reporter()
    np.testing.assert_array_equal(read(DATA.transpose(0, 2, 3, 1), reporter=reporter), DATA)
    assert "NHWC" in reporter.notices[0].message
    nhwc = InputFormat("x", "float32", (1, 6, 8, 3), "nhwc")
    np.testing.assert_array_equal(read(DATA, nhwc), DATA.transpose(0, 2, 3, 1))


def test_an_ambiguous_layout_is_called_so():
    with pytest.raises(InputError, match="as NCHW and as NHWC"):
        read(
            normal(2, 3, 3, 3),
            InputFormat("x", "float32", (None, 3, None, None), "nchw"),
            reporter=Reporter(strict=True),
        )


def test_a_fixed_batch_is_filled_up():
    assert len(read(DATA, InputFormat("x", "float32", (2, 3, 6, 8), "nchw"))) == 6


@pytest.mark.parametrize(
    ("source", "formats", "message"),
    [
        (normal(5, 3, 7, 7), [IMAGE], r"\[5,3,7,7\] do not fit input 'x', \[\?,3,6,8\]"),
        (np.where(np.arange(5)[:, None, None, None] == 3, np.nan, DATA), [IMAGE], "sample 3 has NaN"),
        (DATA[:0], [IMAGE], "no samples"),
        (DATA, [InputFormat("x", "int64", (None, 3, 6, 8))], "cannot hold"),
        (DATA, [IMAGE, InputFormat("mask", "int64", (None,))], "keyed by input name"),
        ({"x": DATA, "masks": np.ones(5)}, [IMAGE, InputFormat("mask", "int64", (None,))], "did you mean 'masks'"),
        ({"x": DATA, "mask": np.ones(4)}, [IMAGE, InputFormat("mask", "int64", (None,))], "'x' has 5, 'mask' has 4"),
    ],
)
def test_wrong_samples_are_named(source, formats, message):
    with pytest.raises(InputError, match=message):
        read(source, *formats)


def test_pickles_and_truncated_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object), allow_pickle=True)
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([1]))
    np.save(tmp_path / "cut.npy", DATA)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    for name, message in (("objects.npy", "pickled"), ("list.pkl", "not a numpy array"), ("cut.npy", "truncated")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_an_untidy_image_folder_reads_as_the_equivalent_array(tmp_path):
    (tmp_path / "sub").mkdir()
    image, gray = Image.fromarray(PIXELS), PIXELS[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    image.convert("RGBA").save(tmp_path / "a.PNG")
    image.convert("CMYK").save(tmp_path / "b.tiff")
    image.rotate(90, expand=True).save(tmp_path / "c.png", exif=exif)
    Image.fromarray(gray).save(tmp_path / "d.bmp")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "sub" / "e.png")
    Image.new("RGB", (50, 9), (1, 2, 3)).save(tmp_path / "sub" / "f.png")
    for stray in ("notes.txt", "._a.png", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    expected = [PIXELS] * 3 + [np.dstack([gray] * 3)] * 2 + [np.broadcast_to([1, 2, 3], PIXELS.shape)]
    np.testing.assert_array_equal(read(tmp_path), np.stack(expected).transpose(0, 3, 1, 2))
    (tmp_path / "broken.jpg").write_text("no picture")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read(tmp_path)


def test_letterbox_fills_the_bottom_and_crop_keeps_the_centre(tmp_path):
    wide = np.zeros((6, 16, 3), np.uint8)
    wide[:, 3:13] = 200
    Image.fromarray(wide).save(tmp_path / "a.png")
    assert (read(tmp_path, fit="crop") == 200).all()
    assert read(tmp_path, fit="letterbox")[0, 0, :, 4].tolist() == [200] * 3 + [114] * 3


@pytest.mark.parametrize(
    "content",
    [
        b"7\n3\n",
        b"7.000000000000000000e+00\n3.000000000000000000e+00\n",
        b"file,label\nb.png,3\na.png,7\n",
        b"\xef\xbb\xbfMy labels;\r\n;\r\nlabel;file\r\n3;b.png\r\n7,0;A.PNG",
        "a.png\t7\nb.png\t3\n".encode("utf-16"),
        b"eval/a.png 7\neval/b.png 3\n",
        b'"a","7"\n"b","3"\n',
    ],
)
def test_labels_as_people_save_them(tmp_path, content):
    for name in ("a.png", "b.png"):
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "labels.csv").write_bytes(content)
    assert read_labels(tmp_path / "labels.csv", open_samples(tmp_path, [IMAGE], Reporter())) == [7, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [("1\n2\n", "2 labels for 5 samples"), ("1\ncat\n", r"labels\.txt:2"), ("file,label\na,NaN\n", r"labels\.txt:2")],
)
def test_wrong_labels_are_named(tmp_path, content, message):
    (tmp_path / "labels.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels.txt", open_samples(DATA, [IMAGE], Reporter()))
