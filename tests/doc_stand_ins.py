"""Small stand-ins for the models and data that the docs' examples take for granted."""

import itertools
import re
import runpy
import shutil
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import advgen

SPEC = "imperceptibility: {lp: {norm: linf, eps: 4/255}}\n"
CLASSES = ["cat", "dog", "person"]
SIDE = 16
# The class of an image, or of a pixel, is its brightest colour channel.
FACTORY = """
from torch import nn

def {name}():
    colours = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(colours.weight)
    network = nn.Sequential(colours, {head})
    network.class_names = {classes}
    return network
"""


def python_names():
    """What a Python example may use without defining it."""
    torch.manual_seed(0)
    model, surrogate = (nn.Sequential(nn.Flatten(), nn.Linear(192, 10)).eval() for _ in range(2))
    x, x_train = torch.rand(2, 16, 3, 8, 8)
    y, y_train = model(x).argmax(1), model(x_train).argmax(1)
    names = {"model": model, "surrogate": surrogate, "spec": SPEC, "x": x, "y": y}
    names |= {"x_train": x_train, "y_train": y_train, "mean": [0.5] * 3, "std": [0.25] * 3}
    names["loader"] = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
    return names | {"advgen": advgen, "torch": torch, "__name__": "__docs__"}


def make_inputs(arguments):
    """Write the files that a command names, unless the page has made them."""
    flags = dict(itertools.pairwise(arguments))
    is_segmenter = "--masks" in flags
    for word in arguments:
        if re.fullmatch(r"[\w/-]+\.ya?ml", word) and is_missing(word):
            Path(word).write_text(SPEC)
    for role, weights in ("--model", "--weights"), ("--surrogate", "--surrogate-weights"):
        if ".py:" in flags.get(role, ""):
            make_model(*flags[role].split(":"), flags.get(weights), is_segmenter)
    for images, prefix in ("--data", "--"), ("--fit", "--fit-"):
        if images in flags:
            labels, masks = flags.get(f"{prefix}labels"), flags.get(f"{prefix}masks")
            make_images(flags[images], labels, masks, seed=len(prefix))
    if arguments[0] in ("apply", "compare") and is_missing(arguments[1]):
        make_run(arguments[1])
    if arguments[0] == "compare" and is_missing(arguments[2]):
        shutil.copytree(arguments[1], arguments[2])
    if arguments[0] == "apply":
        make_images(arguments[2])


def at_small_size(arguments):
    """The arguments with any `--size` replaced, since large images only make an example slow."""
    pairs = itertools.pairwise(["", *arguments])
    return [str(SIDE) if flag == "--size" else word for flag, word in pairs]


def is_missing(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return not Path(name).exists()


def make_model(file, name, weights, is_segmenter):
    if is_missing(file):
        head = "" if is_segmenter else "nn.AdaptiveAvgPool2d(1), nn.Flatten()"
        Path(file).write_text(FACTORY.format(name=name, head=head, classes=CLASSES))
    if weights and is_missing(weights):
        save = save_file if weights.endswith(".safetensors") else torch.save
        save(runpy.run_path(file)[name]().state_dict(), weights)


def make_images(folder, labels=None, masks=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    names = {f"{CLASSES[n % 3]}/{n}.png": n % 3 for n in range(12)}
    if is_missing(folder):
        for name, label in names.items():
            pixels = torch.randint(60, 100, (SIDE, SIDE, 3), generator=generator)
            pixels[..., label] += 80
            save_image(pixels, Path(folder, name))
    if masks and is_missing(masks):
        for name, label in names.items():
            save_image(torch.full((SIDE, SIDE), label), Path(masks, name))
    if labels and is_missing(labels):
        rows = [f"{name},{CLASSES[label]}" for name, label in names.items()]
        Path(labels).write_text("\n".join(["file,label", *rows]))


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.byte().numpy()).save(path)


def make_run(folder):
    """A universal attack, so that the folder serves both `compare` and `apply`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE * SIDE, 10))
    x = torch.rand(16, 3, SIDE, SIDE)
    advgen.evaluate(SPEC + "scope: universal", model, x, model(x).argmax(1)).save(folder)
