"""Median distance to an adversarial example: the minimum-norm attacks beside their peers.

python benchmarks/minimum_norm.py cifar10_resnet2b mnist_madry_tiny [--only l2] [--keep FILE]
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import Counted, load_data, load_model, peer, print_table
from gradient import in_art
from torch import Tensor, nn

import advgen

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]
ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
PASSES = 2000
STEPS = PASSES // 2
PRESETS = {
    "l0": ["fmn", "sigma-zero"],
    "l1": ["fmn", "fab", "ead"],
    "l2": ["fmn", "fab", "ddn", "deepfool", "cw-l2", "l-bfgs"],
    "linf": ["fmn", "fab", "deepfool"],
}


def ours(norm: str, passes: int, **spec: Any) -> Attack:
    spec |= {"imperceptibility": {"lp": {"norm": norm, "eps": "min"}}, "passes": passes}
    return lambda model, x, y: advgen.load(spec).attack(model, x, y).adversarial


def foolbox(name: str, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        library = peer("foolbox")
        wrapped = library.PyTorchModel(model, bounds=(0, 1), device=x.device)
        return getattr(library.attacks, name)(**settings).run(wrapped, x, y)

    return attack


def adv_lib(name: str, **settings: Any) -> Attack:
    return lambda *given: getattr(peer("adv_lib.attacks"), name)(*given, **settings)


def torchattacks(name: str, **settings: Any) -> Attack:
    return lambda model, x, y: getattr(peer("torchattacks"), name)(model, **settings)(x, y)


def art(name: str, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        built = getattr(peer("art.attacks.evasion"), name)(
            in_art(model, x), batch_size=len(x), verbose=False, **settings
        )
        return torch.from_numpy(built.generate(x.numpy(), y.numpy())).float()

    return attack


def contenders(norm: str) -> Iterator[tuple[str, Attack]]:
    """The peers' steps are set so that they spend about PASSES, unless they stop by themselves."""
    yield "advgen default", ours(norm, PASSES // 2)
    for name in PRESETS[norm]:
        yield f"advgen {name}", ours(norm, PASSES, attack=name)
    in_norm, prefix = partial(adv_lib, norm=ORDERS[norm]), norm.capitalize()
    # Under Linf, FMN's default step is too short to converge.
    first_step = 10 if norm == "linf" else 1
    yield "adv-lib fmn", in_norm("fmn", steps=STEPS, α_init=first_step)
    fmn = f"{prefix.replace('inf', 'Inf')}FMNAttack"
    yield "foolbox fmn", foolbox(fmn, steps=STEPS, max_stepsize=first_step)
    if norm != "l2":
        yield "adv-lib pdpgd", in_norm("pdpgd", num_steps=STEPS)
    if norm != "l0":
        yield "adv-lib fab", in_norm("fab", n_iter=PASSES // 12)
    if norm in ("l1", "l2"):
        first_step = 0.5 if norm == "l1" else 0.1
        alma = adv_lib("alma", distance=norm, num_steps=STEPS, init_lr_distance=first_step)
        yield "adv-lib alma", alma
    if norm in ("l2", "linf"):  # under L1, torchattacks' FAB raises an error
        yield "torchattacks fab", torchattacks("FAB", norm=prefix, eps=1e3, steps=PASSES // 12)
        yield "adv-lib deepfool", in_norm("df")
        yield "foolbox deepfool", foolbox(f"{prefix}DeepFoolAttack")
    if norm == "l0":
        yield "adv-lib sigma-zero", adv_lib("sigma_zero", num_steps=STEPS)
    # Five rounds from a constant of one: the peers' own first constants waste most rounds.
    rounds = {"binary_search_steps": 5, "initial_const": 1.0}
    if norm == "l1":
        yield "foolbox ead", foolbox("EADAttack", steps=130, decision_rule="L1", **rounds)
        yield "torchattacks ead", torchattacks("EADL1", max_iterations=200, **rounds)
        yield "art ead", art("ElasticNet", max_iter=25, decision_rule="L1", **rounds)
    if norm == "l2":
        yield "adv-lib pdgd", adv_lib("pdgd", num_steps=STEPS)
        yield "adv-lib ddn", adv_lib("ddn", steps=STEPS, levels=None)
        yield "foolbox ddn", foolbox("DDNAttack", steps=STEPS)
        yield "torchattacks deepfool", torchattacks("DeepFool")
        yield "art deepfool", art("DeepFool", epsilon=0.02)
        yield "foolbox cw-l2", foolbox("L2CarliniWagnerAttack", steps=200, stepsize=0.1, **rounds)
        settings = {"max_iterations": 200, "learning_rate": 0.1, **rounds}
        yield "adv-lib cw-l2", adv_lib("carlini_wagner_l2", **settings)
        yield "torchattacks cw-l2", torchattacks("CW", c=10, steps=STEPS, lr=0.1)
        yield "art cw-l2", art("CarliniL2Method", max_iter=30, **rounds)


def measure(attack: Attack, name: str, norm: str, count: int) -> dict[str, Any]:
    """On the first images that the model gets right. Each result is checked alone."""
    model = load_model(name).requires_grad_(False)
    x, y = load_data(f"{name.partition('_')[0]}_test", 4 * count)
    right = (model(x).argmax(1) == y).nonzero()[:count, 0]
    x, y, counted = x[right], y[right], Counted(model)
    torch.manual_seed(0)
    try:
        adversarial = attack(counted, x.clone(), y).detach()
    except IndexError:  # Foolbox's L0 FMN, once its radius is the whole image
        return {}
    fooled = torch.cat([model(image[None]).argmax(1) for image in adversarial]) != y
    sizes = torch.linalg.vector_norm((adversarial - x).flatten(1), ORDERS[norm], dim=1)
    return {"sizes": sizes.where(fooled, math.inf).tolist(), "passes": counted.passes / len(x)}


def summary(result: dict[str, Any]) -> str:
    if not result:
        return "raises IndexError"
    sizes = torch.tensor(result["sizes"])
    middle = sizes.sort().values[[(len(sizes) - 1) // 2, len(sizes) // 2]].mean()
    failed = f", {sizes.isinf().sum()} failed" if sizes.isinf().any() else ""
    return f"{middle:.4g} ({result['passes']:.0f}{failed})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument("--only", default="", help="a pattern for 'NORM LIBRARY ATTACK'")
    parser.add_argument("--keep", type=Path, help="a JSON file of results, to resume from")
    args = parser.parse_args()
    results = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    table = []
    for norm in ORDERS:
        for title, attack in contenders(norm):
            if not re.search(args.only, f"{norm} {title}"):
                continue
            table.append([norm, title])
            for name in args.models:
                key = f"{name} {args.images} {norm} {title}"
                if key not in results:
                    results[key] = measure(attack, name, norm, args.images)
                    if args.keep:
                        args.keep.write_text(json.dumps(results))
                table[-1].append(summary(results[key]))
    print_table(["Norm", "Attack", *args.models], table)


if __name__ == "__main__":
    main()
