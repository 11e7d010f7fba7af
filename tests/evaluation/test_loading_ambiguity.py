"""Data that could be read in two ways is read rightly, or stops with the option that settles it."""

import json
import random
import struct
import zlib
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from oracles import linear, lp
from PIL import Image
from test_loading_data import chw, folder, noise, refused, save, scene, table
from torch.utils.data import DataLoader, Subset, TensorDataset
from typer.testing import CliRunner

from advgen import load_data
from advgen.cli import app
from advgen.evaluation.data import as_data
from advgen.evaluation.files import read_image
from advgen.evaluation.loading.classes import read_class_names
from advgen.evaluation.loading.common import read_text

_, X, Y = linear(count=5)


def dataset(make):
    return Subset([make(x, int(y)) for x, y in zip(X, Y, strict=True)], range(len(X)))


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: {"img": x, "label": y, "coarse_label": 0},
        lambda x, y: (x, y, "a.png"),
        lambda x, y: (x, "a.png", y),
        lambda x, y: (x, {"label": y}),
        lambda x, y: SimpleNamespace(image=x, label=y),
        lambda x, y: namedtuple("Item", "label image")(y, x),
        lambda x, y: make_dataclass("Item", ["image", "target"])(x, y),
        lambda x, y: (x.permute(1, 2, 0).numpy(), str(y)),
    ],
)
def test_the_label_of_an_item_is_found(make):
    data = as_data(dataset(make))
    assert torch.equal(data.x[:], X) and torch.equal(data.y[:], Y)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda x, y: {"img": x, "fine_label": y, "coarse_label": 0}, "fine_label"),
        (lambda x, y: {"image": x, "label": y, "target": 0}, "label"),
        (lambda x, y: {"image": x, "species": str(y)}, "species"),
        (lambda x, y: SimpleNamespace(image=x, gt=y), "gt"),
        (lambda x, y: (x, 0, y), 2),
    ],
)
def test_a_label_that_is_in_doubt_is_never_dropped(make, key):
    source = dataset(make)
    refused(f"{key}.*label_key", as_data, source)
    assert torch.equal(load_data(source, label_key=key).y[:], Y)
    assert load_data(source, unlabelled=True).y is None
    assert torch.equal(as_data(source, Y).y, Y)


def test_labels_in_batches_attributes_archives_and_forgotten_tables(tmp_path):
    loader = DataLoader(dataset(lambda x, y: {"image": x, "gt": y}), 2, sampler=[4, 0, 1])
    refused("gt", as_data, loader)
    assert torch.equal(load_data(loader, label_key="gt").y[:], Y[[4, 0, 1]])
    bare = TensorDataset(X)
    bare.targets = Y
    refused("dataset.targets", as_data, bare)
    assert as_data(dataset(lambda x, y: {"image": x, "path": "a.png"})).y is None
    numpy.savez(tmp_path / "a.npz", x=X, gt=Y)
    refused("gt.*--label-key", load_data, tmp_path / "a.npz")
    assert torch.equal(load_data(tmp_path / "a.npz", label_key="gt").y, Y)
    assert load_data(tmp_path / "a.npz", unlabelled=True).y is None
    (folder(tmp_path / "flat", "a.png") / "labels.csv").write_text("file,label\na.png,1")
    refused("labels.csv.*--labels", load_data, tmp_path / "flat")


def test_a_table_with_several_columns_of_labels(tmp_path):
    text = "file,class,target,kind\na.png,1,0,3\nsub/é b.png,1,2,4"
    refused("class, target.*--label-key", table, tmp_path, text)
    assert table(tmp_path, text, label_key="kind").y.tolist() == [3, 4]
    agreeing = "file,class_id,class_name\na.png,1,dog\nsub/é b.png,0,cat"
    assert table(tmp_path, agreeing).y.tolist() == [1, 0]


@pytest.mark.parametrize("numbers", [range(12), range(1, 11), [0, 1, 10]])
def test_numbered_folders_need_their_order(tmp_path, numbers):
    names = sorted(map(str, numbers))
    folder(tmp_path, *(f"{name}/a.png" for name in names))
    refused("--class-order", load_data, tmp_path)
    assert load_data(tmp_path, class_order="sorted").y.tolist() == list(range(len(names)))
    assert load_data(tmp_path, class_order="numeric").y.tolist() == list(map(int, names))


def test_padded_numbers_have_one_order(tmp_path):
    assert load_data(folder(tmp_path, "02/a.png", "10/a.png")).y.tolist() == [2, 10]


def test_a_sorted_order_holds_only_for_a_model_with_just_those_classes(tmp_path):
    data = load_data(folder(tmp_path, "cat/a.png", "dog/b.png"))
    data.check_class_count(2)
    refused("3 classes.*--class-names", data.check_class_count, 3)
    named = as_data(data, class_names=["dog", "bird", "cat"])
    named.check_class_count(3)
    assert named.y[:].tolist() == [2, 0]


def test_a_data_set_whose_classes_differ_from_the_models():
    source = TensorDataset(X[:2], torch.tensor([0, 2]))
    source.classes = ["airplane", "bird", "cat"]
    assert as_data(source, class_names=["plane", "bird", "cat"]).y[:].tolist() == [0, 2]
    refused("class_order", as_data, source, class_names=["cat", "bird", "plane"])
    as_is = load_data(source, class_names=["cat", "bird", "plane"], class_order="numeric")
    assert as_is.y[:].tolist() == [0, 2]


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_scans_that_use_part_of_sixteen_bits(tmp_path, bits):
    scan = noise(6, 8, high=2**bits, dtype="uint16")
    file = save(tmp_path / "scans/a.png", scan)
    save(tmp_path / "tiffs/a.tif", scan)
    numpy.savez(tmp_path / "a.npz", x=scan[None])
    files = tmp_path / "scans", tmp_path / "tiffs", tmp_path / "a.npz"
    for source in *files, [Image.fromarray(scan)], [(scan, 0)]:
        refused(f"--bit-depth {bits}", load_data, source)
        assert torch.equal(load_data(source, bit_depth=bits).x[0][:1], chw(scan, 2**bits - 1))
        assert torch.equal(load_data(source, bit_depth=16).x[0][:1], chw(scan, 65535))
        refused("white", lambda each: load_data(each, bit_depth=bits - 1).x[0], source)
    refused("--bit-depth", read_image, file)
    save(tmp_path / "scans/b.png", noise(6, 8, high=2**16, dtype="uint16"))
    assert torch.equal(load_data(tmp_path / "scans").x[0][:1], chw(scan, 65535))


def save_deep_colour(path, values):
    """Pillow cannot write 16-bit colour."""
    head = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_sixteen_bit_colour_is_not_read_too_dark(tmp_path):
    full = noise(6, 8, 3, high=2**16, dtype="uint16")
    save_deep_colour(tmp_path / "a.png", full)
    assert torch.allclose(load_data(tmp_path).x[0], chw(full, 65535), atol=1 / 255)
    save_deep_colour(tmp_path / "a.png", full >> 4)
    refused("--bit-depth 12", load_data, tmp_path)
    refused("npz", lambda: load_data(tmp_path, bit_depth=12).x[0])


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8, 1), (8, 6, 4), (16, 16, 13), (8, 3, 8)])
def test_a_tensor_whose_channels_are_not_first(shape):
    x = torch.linspace(0, 1, 2 * numpy.prod(shape)).view(2, *shape)
    for given in x, x.numpy():
        refused("channels first", as_data, given)
    assert torch.equal(load_data(x, layout="NHWC").x, x.permute(0, 3, 1, 2))
    assert torch.equal(as_data(load_data(x, layout="NCHW")).x, x)


@pytest.mark.parametrize("shape", [(3, 8, 1), (13, 16, 20), (200, 9, 9), (8, 1, 1)])
def test_many_channels_and_narrow_images_are_fine(shape):
    assert as_data(torch.zeros(2, *shape)).x.shape[1:] == shape


def test_text_survives_the_encodings_of_spreadsheets(tmp_path):
    draw, file = random.Random(0), tmp_path / "a.txt"
    western = ["piéton", "Fußgänger", "niño", "blåbær", "maçã", "città", "€5", "a_1.png"]
    for words in western, [*western, "кошка", "猫", "łódź"]:
        for _ in range(40):
            text = "\n".join(draw.choices(words, k=draw.choice([1, 2, 5, 200])))
            for encoding in ["utf-8", "utf-8-sig", "utf-16", *["cp1252"] * (words is western)]:
                file.write_text(text, encoding, newline="\r\n")
                assert read_text(file) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_tables_names_and_palettes_as_excel_saves_them(tmp_path, encoding):
    names, palette = tmp_path / "names.txt", tmp_path / "palette.txt"
    names.write_text("vélo\npiéton", encoding)
    palette.write_text("9;0;0;piéton\n0;9;0;vélo", encoding)
    text = "file;label\r\nsub/é b.png;piéton\r\n".encode(encoding)
    assert table(tmp_path / "photos", text, class_names=names).y.tolist() == [1]
    mask = numpy.full((6, 8, 3), (9, 0, 0), "uint8")
    assert scene(tmp_path, mask, palette=palette, class_names=names).y[0].unique().tolist() == [1]


@pytest.mark.parametrize(
    "text",
    [
        "class_name\ncat\ndog",
        'sep=;\nClasses\n\nName;ID;Remark\n"dog";1.0;x\n;;\ncat;0;',
        '"cat";\n"dog";\n;\n',
        "id,name\n1,dog\n0,cat",
        "0: cat\n1: dog",
        "cat\rdog",
    ],
)
def test_lists_of_class_names_as_people_write_them(tmp_path, text):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert read_class_names(tmp_path / "names.txt") == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label\ncat\ndog", "heading or a class"),
        ("id,name\n1,a\n2,b", "from 0"),
        ("", "no classes"),
    ],
)
def test_lists_of_class_names_that_could_shift_the_classes(tmp_path, text, cause):
    (tmp_path / "names.txt").write_text(text)
    refused(cause, read_class_names, tmp_path / "names.txt")


def test_void_never_collides_with_a_class_of_a_large_model(tmp_path):
    values = numpy.array([[0, 1, 254, 255, 256, 257, 300, 1]] * 6, "uint16")
    assert scene(tmp_path, values).y[0].tolist() == values.tolist()
    shifted = scene(tmp_path, values, mask_ids="from-one").y[0]
    assert shifted[0].tolist() == [-1, 0, 253, 254, 255, 256, 299, 0]
    small = {"mask_ids": "from-one", "class_names": "a,b"}
    assert scene(tmp_path, values.clip(255, 255), **small).y[0].unique().tolist() == [-1]
    colours = "".join(f"{n % 256} {n // 256} 1\n" for n in range(300)) + "0 0 0 void"
    (tmp_path / "palette.txt").write_text(colours)
    mask = numpy.array([[[255, 0, 1], [0, 0, 0]] * 4] * 6, "uint8")
    assert scene(tmp_path, mask, palette=tmp_path / "palette.txt").y[0][0, :2].tolist() == [255, -1]


def test_black_and_white_masks_are_binary_only_for_two_classes(tmp_path):
    labels = noise(6, 8, high=2)
    image = Image.fromarray(noise(6, 8, 3))
    numpy.savez(tmp_path / "a.npz", x=noise(1, 3, 6, 8), y=labels[None] * 255)
    pairs = [(image, Image.fromarray(labels * 255))]
    for data in scene(tmp_path, labels * 255), load_data(tmp_path / "a.npz"), load_data(pairs):
        assert data.y[0].tolist() == labels.tolist()
        data.check_class_count(2)
        refused("--mask-ids plain", data.check_class_count, 300)


def test_a_hugging_face_data_set():
    hf = pytest.importorskip("datasets")
    colour, grey, labels = noise(6, 8, 3), noise(6, 8), noise(6, 8, high=3)
    pictures = [Image.fromarray(colour), Image.fromarray(grey)]
    features = hf.Features(image=hf.Image(), label=hf.ClassLabel(names=["cat", "dog"]))
    source = hf.Dataset.from_dict({"image": pictures, "label": [0, 1]}, features)
    expected = torch.stack([chw(colour), chw(grey).expand(3, -1, -1)])
    for form in source, source.to_iterable_dataset():
        data = as_data(form, class_names=["dog", "bird", "cat"])
        assert torch.equal(data.x[:], expected) and data.y[:].tolist() == [2, 0]
    for form in "torch", "numpy":
        assert torch.equal(as_data(source.select([0]).with_format(form)).x[:], expected[:1])
    assert as_data(source).class_names == ["cat", "dog"]
    refused("split", as_data, hf.DatasetDict(test=source))
    masks = [Image.fromarray(labels), Image.fromarray(labels[:3, :4])]
    scenes = hf.Dataset.from_dict(
        {"image": [pictures[0], pictures[0].resize((4, 3))], "annotation": masks}
    )
    refused("shape=", as_data, scenes)
    data = load_data(scenes, (6, 8), mask_ids="from-one")
    assert data.y[:].shape == (2, 6, 8) and (data.y[0] + 1).tolist() == labels.tolist()


def test_the_command_line_settles_order_and_depth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for index, name in enumerate(sorted(map(str, range(12)))):
        save(tmp_path / f"val/{name}/a.png", numpy.full((4, 4), 300 * index, "uint16"))
    (tmp_path / "levels.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return lambda x: -(x.mean((1, 2, 3))[:, None] - torch.arange(12) * 300 / 4095) ** 2\n"
    )
    words = ["evaluate", json.dumps(lp("linf", 1e-4)), "--model", "levels.py:build"]
    words += ["--data", "val", "--attack", "fgsm", "--json", "--bit-depth", "12"]
    stopped = CliRunner().invoke(app, words)
    assert stopped.exit_code == 2 and "--class-order" in stopped.stderr
    done = CliRunner().invoke(app, [*words, "--class-order", "sorted"])
    assert json.loads(done.stdout)["clean_accuracy"] == 1
