"""Score-based attacks beside their peers, at 500 counted queries for each image.

python benchmarks/scores.py [default] [presets]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from common import Counted, load_data, load_model, peer, print_table
from torch import Tensor, nn

import advgen

NETWORKS = ["cifar10_cnn_a_adv", "cifar10_cnn_a_mix", "cifar10_resnet2b"]
BALLS = {
    "Linf 2/255": ("linf", 2 / 255),
    "Linf 8/255": ("linf", 8 / 255),
    "L2 0.5": ("l2", 0.5),
    "L1 12": ("l1", 12.0),
}
QUERIES = 500
Attack = Callable[[nn.Module], Tensor]


class Trial:
    """The images that a network gets right, and a referee for attacks on them."""

    def __init__(self, network: str, count: int, norm: str, eps: float, targeted: bool = False):
        self.model, self.norm, self.eps = load_model(network).requires_grad_(False), norm, eps
        x, y = load_data("cifar10_test", count)
        correct = self.model(x).argmax(1) == y
        self.x, self.y = x[correct], y[correct]
        self.target = (self.y + 1) % 10 if targeted else None
        self.results: list[Any] = []

    def score(self, attack: Attack) -> str:
        """The images that are broken within the ball, and the mean queries."""
        torch.manual_seed(0)
        np.random.seed(0)
        counted = Counted(self.model)
        adversarial = torch.as_tensor(attack(counted)).detach().float()
        change = adversarial - self.x
        if self.norm == "l0":
            size = (change.abs() > 1e-6).any(1).sum((1, 2))
        else:
            size = torch.linalg.vector_norm(change.flatten(1), float(self.norm[1:]), 1)
        labels = self.model(adversarial).argmax(1)
        met = labels != self.y if self.target is None else labels == self.target
        broken = met & (size <= self.eps * 1.0001)
        return f"{broken.sum()} ({counted.forwards / len(self.x):.0f})"

    def ours(self, name: str | None, queries: int = QUERIES, surrogate: str | None = None) -> str:
        unit = {"unit": "pixel"} if self.norm == "l0" else {}
        spec: dict[str, Any] = {
            "attack": name,
            "imperceptibility": {"lp": {"norm": self.norm, "eps": self.eps, **unit}},
            "model-knowledge": {"query-limited": {"queries": queries}},
        }
        inputs: dict[str, Any] = {}
        if self.target is not None:
            spec["specificity"], inputs["target"] = "static-target", self.target
        if surrogate:
            spec["model-basis"] = ["victim-model", "surrogate-model"]
            inputs["surrogate"] = load_model(surrogate)

        def attack(model: nn.Module) -> Tensor:
            result = advgen.load(spec).attack(model, self.x, self.y, **inputs)
            assert result.queries.sum() == model.forwards
            assert result.queries.max() <= queries
            self.results.append(result)
            return result.adversarial

        return self.score(attack)

    def square(self, model: nn.Module) -> Tensor:
        attack = peer("pyautoattack.square").SquareAttack(
            model, self.norm.capitalize(), QUERIES - 1, self.eps, device="cpu"
        )
        attack.init_hyperparam(self.x)
        attack.targeted = self.target is not None
        return attack.attack_single_run(self.x, self.y if self.target is None else self.target)[1]

    def spsa(self, model: nn.Module) -> Tensor:
        attack = peer("torchattacks").SPSA(model, self.eps, lr=0.02, nb_iter=10, nb_sample=25)
        return attack(self.x, self.y)

    def one_pixel(self, model: nn.Module) -> Tensor:
        attack = peer("torchattacks").OnePixel(model, int(self.eps), steps=15, popsize=30)
        return attack(self.x, self.y)

    def genattack(self, model: nn.Module) -> Tensor:
        foolbox = peer("foolbox")
        attack = foolbox.attacks.GenAttack(
            steps=QUERIES // 6,
            population=6,
            # Its default mutations are too small to get anywhere in so few steps.
            mutation_probability=0.3,
            mutation_range=1,
            sampling_temperature=0.05,
            reduced_dims=(8, 8),
        )
        victim = foolbox.PyTorchModel(model, (0, 1), "cpu")
        goal = foolbox.criteria.TargetedMisclassification(self.target)
        return attack(victim, self.x, goal, epsilons=self.eps)[1]

    def for_art(self, model: nn.Module) -> Any:
        return peer("art.estimators.classification").PyTorchClassifier(
            nn.Sequential(model, nn.Softmax(1)), None, self.x.shape[1:], 10, clip_values=(0, 1)
        )

    def art_square(self, model: nn.Module) -> Tensor:
        # Each of its steps takes three queries.
        attack = peer("art.attacks.evasion").SquareAttack(
            self.for_art(model), float(self.norm[1:]), max_iter=QUERIES // 3, eps=self.eps
        )
        attack.verbose = False
        return attack.generate(self.x.numpy(), self.y.numpy())

    def torchattacks_square(self, model: nn.Module) -> Tensor:
        attack = peer("torchattacks").Square(model, self.norm.capitalize(), self.eps, QUERIES - 3)
        return attack(self.x, self.y)

    def art_pixel(self, model: nn.Module) -> Tensor:
        # Its population is fixed at about 400, so even one generation passes the limit.
        attack = peer("art.attacks.evasion").PixelAttack(self.for_art(model), int(self.eps), 1, 1)
        return attack.generate(self.x.numpy(), self.y.numpy())

    def simba(self, model: nn.Module) -> Tensor:
        # It knows no ball, so it gets the longest steps that cannot leave this one.
        steps = QUERIES // 2
        attack = peer("art.attacks.evasion").SimBA(
            self.for_art(model), "dct", steps, "diag", self.eps / steps**0.5, 10, verbose=False
        )
        return np.concatenate([attack.generate(image[None].numpy()) for image in self.x])

    def zoo(self, model: nn.Module) -> Tensor:
        attack = peer("art.attacks.evasion").ZooAttack(
            self.for_art(model),
            learning_rate=self.eps / (QUERIES // 2) ** 0.5,
            max_iter=10,
            initial_const=100,
            abort_early=False,
            use_resize=False,
            use_importance=False,
            nb_parallel=24,
            verbose=False,
        )
        return attack.generate(self.x.numpy(), self.y.numpy())


def default() -> None:
    rows = []
    for network, surrogate in zip(NETWORKS, np.roll(NETWORKS, 1), strict=True):
        for label, ball in BALLS.items():
            trial = Trial(network, 100, *ball)
            row = [network, label, len(trial.x), trial.score(trial.square), trial.ours("square")]
            row += [trial.ours(None), trial.ours(None, QUERIES // 2)]
            row += [trial.ours(None, QUERIES // 2, str(surrogate))]
            both = trial.results[-2].success & trial.results[-1].success
            alone, helped = (each.queries[both].float().mean() for each in trial.results[-2:])
            rows.append([*row, f"{helped / alone:.2f}"])
    headers = ["Network", "Ball", "Images", "pyautoattack's Square", "square", "default"]
    print_table([*headers, "default, 250", "with surrogate, 250", "Ratio"], rows)


def presets() -> None:
    squares = {"ART": Trial.art_square, "torchattacks": Trial.torchattacks_square}
    pixels = {"ART": Trial.art_pixel, "torchattacks": Trial.one_pixel}
    rows = []
    for name, norm, eps, targeted, peers in [
        ("square", "linf", 8 / 255, False, squares),
        ("square", "l2", 1.0, False, squares),
        ("spsa", "linf", 8 / 255, False, {"torchattacks": Trial.spsa}),
        ("nes", "linf", 8 / 255, False, {}),
        ("random-search", "linf", 8 / 255, False, {}),
        ("simba", "l2", 1.0, False, {"ART": Trial.simba}),
        ("zoo", "l2", 1.0, False, {"ART": Trial.zoo}),
        ("one-pixel", "l0", 3, False, pixels),
        ("sparse-rs", "l0", 3, False, {}),
        ("genattack", "linf", 16 / 255, True, {"Foolbox": Trial.genattack}),
        ("square", "linf", 16 / 255, True, {"pyautoattack": Trial.square}),
        ("linear-probe", "linf", 16 / 255, True, {}),
    ]:
        trial = Trial(NETWORKS[1], 100, norm, eps, targeted)
        theirs = [f"{who}: {trial.score(partial(run, trial))}" for who, run in peers.items()]
        ball = f"{norm.capitalize()} {eps:.3g}" + ", targeted" * targeted
        rows.append([name, ball, len(trial.x), trial.ours(name), ", ".join(theirs)])
    print_table(["Preset", "Ball", "Images", "advgen", "Peers"], rows)


if __name__ == "__main__":
    for part in default, presets:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
