"""Data in the forms that people have it gives the right tensors, or a message with the cause."""

import io
import struct
import zipfile
import zlib

import numpy
import pytest
import torch
from oracles import linear, lp, robust
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import advgen
from advgen.evaluation.data import as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.files import load_data, read_image
from advgen.evaluation.loading.classes import read_class_names
from advgen.evaluation.loading.fingerprints import data_fingerprint
from advgen.evaluation.models import normalised

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


def noise(*shape, seed=0, high=256, dtype="uint8"):
    return numpy.random.default_rng(seed).integers(high, size=shape).astype(dtype)


def save(path, values=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = noise(6, 8, 3) if values is None else values
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path, **options)
    return path


def folder(root, *names):
    for seed, name in enumerate(names):
        save(root / name, noise(6, 8, 3, seed=seed))
    return root


def chw(values, white=255):
    return torch.from_numpy(numpy.atleast_3d(values).astype("float32")).permute(2, 0, 1) / white


def refused(match, function, *arguments, **options):
    with pytest.raises(InputError, match=match):
        function(*arguments, **options)


def test_grey_rgba_and_sixteen_bit_images_keep_their_values(tmp_path):
    grey, rgba, deep = noise(6, 8), noise(6, 8, 4), noise(6, 8, high=65536, dtype="uint16")
    assert torch.equal(read_image(save(tmp_path / "g.png", grey)), chw(grey).expand(3, -1, -1))
    assert torch.equal(read_image(save(tmp_path / "a.png", rgba)), chw(rgba[..., :3]))
    for name in "d.png", "d.tif", "d.pgm":
        assert torch.equal(read_image(save(tmp_path / name, deep), (1, 6, 8)), chw(deep, 65535))
    assert read_image(tmp_path / "d.png", (3, 3, 4)).mean() == pytest.approx(0.5, abs=0.1)
    refused("white", read_image, save(tmp_path / "f.tif", grey.astype("float32")))


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = numpy.zeros((16, 32, 3), "uint8")
    stored[:, :16] = 255
    save(tmp_path / f"a.{suffix}", stored, exif=exif)
    assert torch.allclose(load_data(tmp_path).x[0], chw(numpy.rot90(stored, -1)), atol=0.02)


def test_mixed_sizes_go_to_the_most_common_and_say_so(tmp_path):
    save(tmp_path / "a.png", noise(20, 10))
    data = load_data(folder(tmp_path, "b.png", "c.png"))
    assert data.x[:].shape == (3, 3, 6, 8) and data.y is None
    assert "1 of 3 images" in data.notes[0]
    assert load_data(tmp_path, "1x4x5").x[:].shape == (3, 1, 4, 5)
    refused("Write a size", load_data, tmp_path, "large")


def test_grey_files_have_the_channels_that_the_model_takes(tmp_path):
    save(tmp_path / "a.png", noise(6, 8))
    for channels in 1, 3:
        assert len(load_data(tmp_path, model=nn.Conv2d(channels, 2, 1)).x[0]) == channels


def test_litter_is_not_data_and_links_are(tmp_path):
    root = folder(tmp_path / "data", "cat/a.png", ".cache/b.png", "__MACOSX/cat/a.png")
    (root / "cat/._a.png").write_bytes(b"resource fork")
    (root / "dog").symlink_to(folder(tmp_path / "elsewhere", "B.PNG"))
    assert load_data(root).names == ["cat/a.png", "dog/B.PNG"]
    (root / "cat/gone.png").symlink_to(tmp_path / "nothing")
    refused("gone.png", load_data, root)


def test_every_corrupt_file_is_named(tmp_path):
    folder(tmp_path, "a.png")
    whole = save(tmp_path / "cut.jpg", noise(64, 64, 3)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    refused("cut.jpg", data_fingerprint, load_data(tmp_path))
    (tmp_path / "empty.png").touch()
    (tmp_path / "script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 6\n")
    refused(r"(?s)2 of 4.*empty.png.*script.png", load_data, tmp_path)


@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side):
    content = save(tmp_path / "bomb.png").read_bytes()
    head = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    forged = content[:12] + head + struct.pack(">I", zlib.crc32(head)) + content[33:]
    (tmp_path / "bomb.png").write_bytes(forged)
    refused("bomb.png has more than the limit of 80,000,000", load_data, tmp_path)


def test_class_folders_are_matched_by_name_or_their_order_is_noted(tmp_path):
    folder(tmp_path, "cat/a.png", "sea_lion/b.png")
    assert load_data(tmp_path, None, ["Sea lion", "x", "tabby, cat"]).y.tolist() == [2, 0]
    refused("sea_lion", load_data, tmp_path, None, "cat,dog")
    (tmp_path / "dog").mkdir()
    data = load_data(tmp_path)
    assert data.y.tolist() == [0, 2] and "0 = cat, 1 = dog, 2 = sea_lion" in data.notes[0]


def test_numbered_folders_are_indices_unless_they_are_names(tmp_path):
    folder(tmp_path, "10/a.png", "2/b.png")
    assert load_data(tmp_path, class_order="numeric").y.tolist() == [10, 2]
    assert load_data(tmp_path, None, ["2", "5", "10"]).y.tolist() == [2, 0]


def test_wordnet_folders_find_their_imagenet_class(tmp_path):
    pytest.importorskip("timm")
    folder(tmp_path, "n02102040/a.png", "n03888257 parachute/b.png")
    without_ids = [name.rpartition(",")[0] for name in read_class_names("imagenet")]
    for names in "imagenet", without_ids:
        assert load_data(tmp_path, None, names).y.tolist() == [217, 701]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/cat/a.png", "val/cat/a.png"], "splits"),
        (["photos/a.png"], "only class"),
        (["a.png", "cat/b.png"], "beside"),
        (["bonn/a_leftImg8bit.png", "ulm/b_leftImg8bit.png"], "Cityscapes"),
    ],
)
def test_folders_that_are_not_classes_are_refused(tmp_path, names, cause):
    refused(cause, load_data, folder(tmp_path, *names))
    assert load_data(tmp_path, unlabelled=True).y is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcat\r\ndog\r\n\r\n"),
        ("a.json", '["cat", "dog"]'),
        ("a.json", '{"1": "dog", "0": "cat"}'),
        ("a.json", '{"dog": 1, "cat": 0}'),
    ],
)
def test_files_of_class_names(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_names(tmp_path / name) == ["cat", "dog"]


def table(tmp_path, text, **options):
    folder(tmp_path, "a.png", "sub/é b.png")
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(tmp_path / "labels.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nsub/é b.png,2\na.png,0\n",
        "\ufeffsep=;\r\nMy labels;\r\n\r\n Label ;File Name;\r\n2,0;sub\\é b.png;\r\n;;\r\n0;a.png",
        'image_id\tclass\n"e\u0301 b"\t2.0\nimage_id\tclass\na\t0\n',
        "file,label\nsub/é b.png,2.000000000000000000e+00\na.png,\uff10\n",
        "./sub/é b.png, 2\ra.png, 0\r",
        '"sub/é b.png" 2\na.png 0\n',
        ",path,label\n0,sub/é b.png,bird\n1,a.png, Cat\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    data = table(tmp_path, text, class_names="cat,dog,bird")
    assert (data.names, data.y.tolist(), data.notes) == (["sub/é b.png", "a.png"], [2, 0], [])
    assert torch.equal(data.x[1], chw(noise(6, 8, 3)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\na.png,1\ngone.png,0", r"'gone.png' \(line 3\)"),
        ("file,label\nother/a.png,1", "other/a.png"),
        ("file,label\na.png,1\n./a.png,1", "Line 3 .* again"),
        ("file,label\na.png,", "Line 2 .* no label"),
        ("file,label\na.png,N/A", "no label"),
        ("file,label\na.png,1.000", "not a class index"),
        ("file,label\na.png,-1", "not a class index"),
        ("file,label\na.png,1,2", "more cells"),
        ("file,label\na.png,cat\nsub/é b.png,Cat", "may be one class"),
        ('file,label,tags\na.png,1,"x\nsub/é b.png,0,y\n', "never closed"),
        ("file,label\na.png,cat\nsub/é b.png,cat.", "may be one class"),
        ("file,kind,tags\na.png,1,x", "needs a header"),
        ("file,label,label\na.png,1,2", "two columns"),
        ("file,label\n", "no images"),
        ("file,label\na.png,1".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_faulty_table_names_the_cause(tmp_path, text, cause):
    refused(cause, table, tmp_path, text)


def test_tags_are_read_and_unlisted_images_are_counted(tmp_path):
    data = table(tmp_path, 'file,label,tags\na.png,1,"night; rain"\n')
    assert data.tags == [{"night", "rain"}] and "1 images are not in" in data.notes[0]


def scene(root, mask, name="a.png", **options):
    save(root / "images/a.png")
    save(root / "masks" / name, mask)
    return load_data(root, **options)


def test_grey_and_palette_masks_give_their_indices(tmp_path):
    labels = noise(6, 8, high=4) * 85
    indexed = Image.fromarray(labels)
    indexed.putpalette(noise(768).tobytes())
    for mask in labels, indexed, labels.astype("uint16"), numpy.dstack([labels] * 3):
        assert scene(tmp_path, mask, "a_mask.png").y[0].tolist() == labels.tolist()
    doubled = load_data(tmp_path / "images", "12x24", masks=tmp_path / "masks")
    assert doubled.y[0].tolist() == labels.repeat(2, 0).repeat(3, 1).tolist()


def test_other_conventions_for_mask_values(tmp_path):
    labels = noise(6, 8, high=2)
    data = scene(tmp_path, labels * 255)
    assert data.y[0].tolist() == labels.tolist() and "class 1" in data.notes[0]
    assert scene(tmp_path, labels * 255, mask_ids="plain").y[0].max() == 255
    assert scene(tmp_path, labels * 3, mask_ids="from-one").y[0].unique().tolist() == [-1, 2]


def test_colour_masks_need_a_palette(tmp_path):
    labels = noise(6, 8, high=3)
    mask = numpy.array([[128, 0, 0], [192, 128, 128], [224, 224, 192]], "uint8")[labels]
    refused("in colour.*--palette", scene, tmp_path, mask)
    file = tmp_path / "palette.txt"
    file.write_text("224 224 192 Void\n128,0,0,sky\n192 128 128\troad\n")
    for options, indices in [
        ({"palette": "voc"}, [1, 15, -1]),
        ({"palette": file}, [0, 1, -1]),
        ({"palette": file, "class_names": "road,sky"}, [1, 0, -1]),
    ]:
        assert load_data(tmp_path, **options).y[0].tolist() == numpy.array(indices)[labels].tolist()
    refused("#800000", data_fingerprint, load_data(tmp_path, palette="cityscapes"))


def test_cityscapes_names_and_ids(tmp_path):
    ids = numpy.array([[7, 24, 33, 0, 9, 26, 23, 8]] * 6, "uint8")
    save(tmp_path / "leftImg8bit/val/ulm/ulm_01_leftImg8bit.png")
    for kind, mask in ("labelIds", ids), ("color", None), ("instanceIds", ids):
        save(tmp_path / f"gtFine/val/ulm/ulm_01_gtFine_{kind}.png", mask)
    data = load_data(tmp_path)
    assert data.y[0][0].tolist() == [0, 11, 18, -1, -1, 13, 10, 1] and len(data.notes) == 1


def test_the_cityscapes_table_agrees_with_torchvision():
    datasets = pytest.importorskip("torchvision.datasets")
    from advgen.evaluation.loading.masks import MASK_IDS, read_palette

    for each in datasets.Cityscapes.classes[:-1]:
        expected = -1 if each.ignore_in_eval else each.train_id
        assert MASK_IDS["cityscapes"][each.id] == expected
        if each.name != "polegroup":  # it has the colour of pole
            assert read_palette("cityscapes", None)[int.from_bytes(each.color)] == expected


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("b.png", (6, 8), "no mask.*a.png"),
        ("a.png", (8, 6), "same view"),
        ("a.jpg", (6, 8), "JPEG"),
    ],
)
def test_masks_that_do_not_fit(tmp_path, name, shape, cause):
    refused(cause, scene, tmp_path, noise(*shape, high=3), name)


def test_npz_layouts_and_types(tmp_path):
    x, y, file = noise(5, 3, 6, 8), noise(5, 6, 8, high=4), tmp_path / "a.npz"
    last = x.transpose(0, 2, 3, 1)
    for stored in x, last, x / 255, x.astype(">u2") * 257, numpy.asfortranarray(x):
        numpy.savez_compressed(file, x=stored, y=y[..., None], tags=["day"] * 5)
        data = load_data(file)
        assert torch.allclose(data.x[:], torch.from_numpy(x) / 255)
        assert data.labels(torch.arange(5)).tolist() == y.tolist() and data.tags[4] == {"day"}
    numpy.savez(file, x[:2, 0], ["dog", "cat"])
    data = load_data(file, None, "cat,dog")
    assert data.x[:].shape == (2, 1, 6, 8) and data.y.tolist() == [1, 0]
    numpy.savez(file, x=noise(2, 3, 8, 1))
    refused("first or last", load_data, file)
    assert load_data(file, "1x3x8").x[0].shape == (1, 3, 8)


def test_bad_archives(tmp_path, monkeypatch):
    file = tmp_path / "a.npz"
    for arrays, cause in [
        ({"x": numpy.array([{}])}, "pickled"),
        ({"pictures": noise(2, 3, 6, 8)}, "pictures"),
        ({"x": noise(2, 3, 6, 8), "y": [1]}, "2 images, but 1 labels"),
        ({"x": noise(2, 3, 6, 8) * 1.0}, "255"),
    ]:
        numpy.savez(file, **arrays)
        refused(cause, load_data, file)
    claim = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 3, 99, 99)}
    numpy.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", claim.getvalue())
    refused("damaged", load_data, file)
    monkeypatch.setattr("advgen.evaluation.loading.archives.ALWAYS_UNPACKED", 2**20)
    numpy.savez_compressed(file, x=numpy.zeros((1, 3, 999, 999), "uint8"))
    refused("limit of 100 times", load_data, file)
    file.write_text("no archive")
    refused("Cannot read", load_data, file)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ({"image": x, "label": int(y)} for x, y in zip(self.x, self.y, strict=True))


def test_data_sets_and_loaders_equal_their_tensors():
    _, x, y = linear(count=7)
    pairs, state = TensorDataset(x, y), torch.get_rng_state()
    for source in (
        pairs,
        DataLoader(pairs, 3, shuffle=True, drop_last=True),
        Stream(x, y),
        DataLoader(Stream(x, y), 3),
    ):
        assert data_fingerprint(as_data(source)) == data_fingerprint(as_data(x, y))
    assert torch.equal(as_data(DataLoader(pairs, 2, sampler=[5, 1, 2])).x[:], x[[5, 1, 2]])
    assert as_data(TensorDataset(x)).y is None
    assert torch.equal(state, torch.get_rng_state())


def test_random_augmentation_is_refused():
    class Augmented(TensorDataset):
        def __getitem__(self, number):
            image = self.tensors[0][number]
            return image.flip(2) if torch.rand(()) < 0.5 else image

    refused("augmentation", as_data, Augmented(linear(count=2)[1]))


def test_an_image_folder_is_matched_to_the_model_by_name(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    source = datasets.ImageFolder(folder(tmp_path, "cat/a.png", "dog/b.png"))
    data = as_data(source, class_names=["dog", "bird", "cat"])
    assert data.y[:].tolist() == [2, 0] and torch.equal(data.x[:], load_data(tmp_path).x[:])


def test_eps_holds_in_pixels_for_a_normalised_data_set():
    model, x, y = linear(count=24)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    stored = (x - mean) / std
    refused("mean and std", as_data, stored)
    refused("other values", as_data, stored, mean=0.5, std=0.5)
    assert as_data(x, mean=MEAN, std=STD).x.data_ptr() == x.data_ptr()
    victim = normalised(lambda images: model(images * std + mean), MEAN, STD)
    data = as_data(TensorDataset(stored, y), mean=MEAN, std=STD)
    result = advgen.evaluate(lp("linf", 0.01), victim, data)
    exact = float(robust(model, x, y, "linf", 0.01).float().mean())
    assert 0 < exact < 1 and result.robust_accuracy == pytest.approx(exact)
    assert (result.adversarial - x).abs().max() == pytest.approx(0.01, abs=1e-5)


def test_a_fingerprint_changes_with_anything_that_changes_the_result():
    _, x, y = linear(count=4)
    edited = x.clone()
    edited[3, 2, 7, 7] /= 2
    variants = (x, y), (edited, y), (x, y + 1), (x,), (x.flip(0), y.flip(0)), (x, y, "abcd")
    assert len({data_fingerprint(as_data(*each)) for each in variants}) == len(variants)
