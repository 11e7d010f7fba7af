"""Perceptual, physical and detector-aware attacks on CIFAR-10, beside the peers that have them.

Run: python benchmarks/perceptual.py [measures] [rotation] [patch] [wasserstein] [camera] [detector]
"""

import sys
from typing import Any

import numpy
import torch
from common import Counted, load_data, load_model, peer, print_table
from gradient import in_art
from scipy import optimize, sparse
from torch import Tensor

import advgen
from advgen.detectors import FeatureSqueezing
from advgen.synthesizer.filling import DEFAULT_CAMERA
from advgen.synthesizer.plan import best_plan

MODEL = "cifar10_resnet2b"


def accuracy(model: Any, images: Tensor, y: Tensor) -> str:
    return f"{(model(images).argmax(1) == y).float().mean():.1%}"


def measures() -> None:
    model, (x, y), rows = load_model(MODEL), load_data("cifar10_test", 50), []
    for measure, eps in ("ssim", 0.001), ("flow", 0.05), ("colour", 0.015), ("wasserstein", 0.002):
        spec = {"imperceptibility": {"attention": {"measure": measure, "eps": eps}}}
        for attack in None, best_plan(spec).name, "pgd":
            result = advgen.evaluate(spec, model, x, y, attack)
            figures = f"{result.robust_accuracy:.0%}", int(result.passes.sum())
            rows.append([f"{measure}, {eps}", result.attacks[0], *figures])
    print_table(["Measure", "Attack", f"Accuracy (clean {accuracy(model, x, y)})", "Passes"], rows)


def rotation() -> None:
    network, (x, y), rows = load_model(MODEL), load_data("cifar10_test", 200), []
    foolbox = peer("foolbox")
    for degrees, points in (30, 3), (30, 5), (10, 5):
        model = Counted(network)
        grid = foolbox.attacks.SpatialAttack(degrees / 10, degrees, points, points)
        theirs = grid(foolbox.PyTorchModel(model, (0, 1)), x, y)[1]
        measure = {"measure": "rotation-translation", "eps": degrees}
        spec = {"imperceptibility": {"attention": measure}, "passes": model.passes // len(x)}
        ours = advgen.evaluate(spec, network, x, y, "rotation-translation")
        figures = f"{ours.robust_accuracy:.1%}", int(ours.passes.sum())
        rows.append([degrees, accuracy(network, theirs, y), model.passes, *figures])
    print_table(["Degrees", "Foolbox", "Passes", "advgen", "Passes"], rows)


def patch() -> None:
    """ART's threat model, with no camera and no printing, and both patches placed by ART."""
    network, fit, rows = load_model(MODEL), load_data("cifar10_train", 256), []
    x = load_data("cifar10_test", 500)[0].numpy()
    physical = dict.fromkeys([*DEFAULT_CAMERA, "printability", "smoothness"], 0)
    for target in 1, 5:
        model = Counted(network)
        art = peer("art.attacks.evasion").AdversarialPatchPyTorch(
            in_art(model, fit[0]),
            rotation_max=20,
            scale_min=0.8 * 14 / 32,
            scale_max=1.2 * 14 / 32,
            learning_rate=0.05,
            max_iter=20,
            batch_size=32,
            patch_shape=(3, 14, 14),
            patch_type="square",
            verbose=False,
        )
        theirs = art.generate(fit[0].numpy(), numpy.eye(10)[[target] * 256])[0]
        spec = {
            "attack": "adversarial-patch",
            "specificity": {"static-target": {"target": target}},
            "input-constraint": {"physical": physical, "spatial": {"area": 0.2}},
            "passes": model.passes // 256,
        }
        ours = advgen.load(spec).attack(network, *fit)
        shares = []
        for each in theirs, ours.apply(fit[0][:1])[0, :, 9:23, 9:23].numpy():
            placed = torch.from_numpy(art.apply_patch(x, 14 / 32, each))
            shares.append(accuracy(network, placed, torch.tensor(target)))
        rows.append([target, shares[0], model.passes, shares[1], int(ours.passes.sum())])
    print_table(["Target", "ART", "Passes", "advgen", "Passes"], rows)


def least_work(before: Tensor, after: Tensor) -> float:
    """Over moves within 5x5 pixels, with each channel of `after` scaled to its former mass."""
    places = numpy.indices(before.shape[1:]).reshape(2, -1).T
    apart = places[:, None] - places
    is_basic = (numpy.abs(apart).max(2) <= 2) & (numpy.gcd(apart[..., 0], apart[..., 1]) == 1)
    source, sink = is_basic.nonzero()
    eye = sparse.eye(len(places), format="csc")
    balance, cost = (eye[:, sink] - eye[:, source])[1:], numpy.hypot(*apart[source, sink].T)
    work = 0.0
    for old, new in zip(before.double().flatten(1), after.double().flatten(1), strict=True):
        change = new * old.sum() / new.sum() - old
        work += optimize.linprog(cost, A_eq=balance, b_eq=change[1:].numpy()).fun
    return work / float(before.sum())


def wasserstein() -> None:
    network, (x, y) = load_model(MODEL), load_data("cifar10_test", 12)
    model = Counted(network)
    art = peer("art.attacks.evasion").Wasserstein(
        in_art(model, x),
        eps=0.01,
        eps_step=0.01,
        eps_iter=100,
        max_iter=10,
        conjugate_sinkhorn_max_iter=30,
        projected_sinkhorn_max_iter=30,
        batch_size=len(x),
        verbose=False,
    )
    theirs = torch.from_numpy(art.generate(x.numpy(), y.numpy())).float()
    ours = advgen.evaluate({"attack": "wasserstein", "passes": model.passes // 12}, network, x, y)
    rows = [
        [name, accuracy(network, images, y), int(passes), f"{max(map(least_work, x, images)):.4f}"]
        for name, images, passes in (
            ("ART", theirs, model.passes),
            ("advgen", ours.adversarial, ours.passes.sum()),
        )
    ]
    print_table(["", f"Accuracy (clean {accuracy(network, x, y)})", "Passes", "Distance"], rows)


def camera() -> None:
    """An attack that was made for the camera, beside one that was not."""
    model, (x, y), rows = load_model(MODEL), load_data("cifar10_test", 30), []
    digital = advgen.load({"attack": "pgd", "parameters": {"early_exit": False}}).attack
    for name, attack in ("pgd, made without the camera", digital), ("eot", "eot"):
        result = advgen.evaluate({"input-constraint": "physical"}, model, x, y, attack)
        rows.append([name, f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}"])
    print_table(["Attack", "Clean", "Under attack"], rows)


def detector() -> None:
    model, (x, y), rows = load_model(MODEL), load_data("cifar10_test", 30), []
    squeezing = FeatureSqueezing(model).calibrate(load_data("cifar10_train", 500)[0], 0.3)
    attacks = {"apgd, unaware of it": advgen.load("apgd").attack}
    attacks |= {name: name for name in ("detector-aware", "race")}
    for name, attack in attacks.items():
        result = advgen.evaluate({}, model, x, y, attack, detectors=[squeezing])
        rows.append([name, f"{result.robust_accuracy:.0%}", f"{result.metrics['false_alarm']:.0%}"])
    rows.append(["no detector", f"{advgen.evaluate('apgd', model, x, y).robust_accuracy:.0%}", ""])
    print_table(["Attack", "Accuracy under attack", "False alarms"], rows)


if __name__ == "__main__":
    for part in measures, rotation, patch, wasserstein, camera, detector:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            torch.manual_seed(0)
            numpy.random.seed(0)
            part()
