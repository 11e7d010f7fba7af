"""A small set of specs in whose plans the blocks meet in pairs."""

import itertools
import random

from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import fill
from advgen.synthesizer.library import load_library
from advgen.synthesizer.plan import NoPlan, best_plan, read_spec
from advgen.synthesizer.resolving.resolver import Resolver
from advgen.synthesizer.resolving.situation import situation_of

# The parts of the optimisation problem and of the search. Blocks of other roles come at least once.
PAIRED = ("optimizer", "estimator", "loss", "space", "distance", "target", "scope")
COVERED = [name for name in load_library().blocks if name != "spread"]  # it needs a process group
TRIES = 12  # threat models in which a pair must fail to resolve before it counts as incompatible

BOUNDS = [
    *({"lp": {"norm": n, "eps": eps}} for n, eps in [("linf", 0.2), ("l2", 1), ("l1", 4)] * 3),
    *({"lp": {"norm": "l0", "eps": 6, "unit": unit}} for unit in ("value", "pixel") * 2),
    *(
        {"attention": {"measure": measure, "eps": eps}}
        for measure, eps in {
            "ssim": 0.3,
            "flow": 1.5,
            "rotation-translation": 60,
            "colour": 0.2,
            "wasserstein": 0.2,
        }.items()
    ),
]
GOALS = [
    *["untargeted"] * 2,
    {"static-target": {"target": 1}},
    {"static-target": {"image": 0}},
    {"dynamic-target": {"remove": [1]}},
    {"confusing-target": {"classes": [1], "grow": 1}},
    {"static-target": {"target": "least-likely"}},
]
ACCESS = [
    *[{"model-knowledge": "white-box"}] * 4,
    {"model-knowledge": "full-black-box"},
    {"model-knowledge": "output-transparent"},
    {"model-knowledge": {"query-limited": {"queries": 2000}}},
    {"model-knowledge": "label-only", "passes": 1000},
    {"model-knowledge": "output-transparent", "model-basis": ["victim-model", "surrogate-model"]},
]
SCOPES = [*[{}] * 4, *[{"scope": "universal"}] * 2, {"data-basis": "no-data"}]
REGION = {"spatial": {"area": 0.5}}
CAMERA = {"physical": {"printability": 0.1, "smoothness": 0.1}}


def draw_threat_model(draw):
    [(kind, bound)] = draw.choice(BOUNDS).items()
    measures = {kind: bound | ({"eps": "min"} if draw.random() < 0.25 else {})}
    if kind == "attention" and draw.random() < 0.4:
        is_sparse_possible = bound["measure"] not in ("rotation-translation", "wasserstein")
        measures["lp"] = draw.choice(BOUNDS[: 13 if is_sparse_possible else 3])["lp"]
    measures |= draw.choice([*[{}] * 8, {"output": {}}, {"detector": {}}])
    spec = {
        "task": draw.choice(["classification", "segmentation"]),
        "specificity": draw.choice(GOALS),
        "imperceptibility": measures,
        "input-constraint": draw.choice([*["digital"] * 12, REGION, REGION, CAMERA]),
        **draw.choice(SCOPES),
        **draw.choice(ACCESS),
    }
    # No attack can aim at these: a goal that depends on what it cannot see, or one turn for all.
    is_blind = "data-basis" in spec and spec["specificity"] not in GOALS[:3]
    is_shared = "scope" in spec or "data-basis" in spec
    sees_no_scores = spec["model-knowledge"] in ("label-only", "full-black-box")
    is_blind |= sees_no_scores and spec["specificity"] == GOALS[-1]
    if is_blind or (is_shared and bound.get("measure") == "rotation-translation"):
        return draw_threat_model(draw)
    if draw.random() < 0.04:  # a region in any colour
        spec["input-constraint"] = draw.choice([REGION, REGION | CAMERA])
        del spec["imperceptibility"]
    return spec


def fitting_blocks(spec):
    library = load_library()
    resolver = Resolver(library, situation_of(fill(read_spec(spec), Spec())), {})
    # Where there are scores, `missed` throws them away, and only searches for labels can use it.
    pointless = {"missed"} if "scores" in resolver.situation.given else set()
    return library.blocks.keys() - resolver.pruned.keys() - pointless


def burden(spec):
    """How much of what makes a run long, or its goal hard to reach, a spec has."""
    words = "min", "segmentation", "universal", "no-data", "attention", "physical", "output"
    text = str(spec)
    return sum(f"'{word}'" in text for word in words) + 2 * (
        "passes" in spec or "quer" in text or "transparent" in text
    )


def with_pins(spec, names):
    """The spec with these blocks pinned and the names of all blocks in its plan, or None."""
    pins = {}
    for name in names:
        pin = {name: {"optimizers": [{"descend": {"steps": 2}}, "adam"]}}
        pins[load_library().blocks[name].role] = pin if name == "cascade" else name
    try:
        plan = best_plan(spec | {"blocks": pins})
    except NoPlan:
        return None
    return spec | {"blocks": pins}, {choice.block.name for choice in plan.choices()}


def pairwise_cover():
    """Greedy: start from a pair that has not met yet, then pin what brings most new pairs."""
    draw, blocks = random.Random(0), {name: load_library().blocks[name] for name in COVERED}
    threats = [draw_threat_model(draw) for _ in range(1000)]
    fitting = [fitting_blocks(spec) for spec in threats]
    burdens = [burden(spec) for spec in threats]
    homes = {name: {i for i, fit in enumerate(fitting) if name in fit} for name in blocks}
    by_role = {role: [n for n in blocks if blocks[n].role == role] for role in PAIRED}
    wanted = [
        pair
        for roles in itertools.combinations(PAIRED, 2)
        for pair in itertools.product(*map(by_role.get, roles))
    ] + [(name,) for name in blocks]

    def news(name, others):
        return sum(frozenset([name, other]) in left for other in others)

    def promise(place, pinned):
        settled = [
            n for role in ("distance", "target") for n in by_role[role] if n in fitting[place]
        ]
        return burdens[place] - sum(news(name, pinned) for name in settled) / len(settled)

    # A block that only some optimisers have a slot for needs one of those pinned beside it.
    wanted += [
        (name, optimizer)
        for name, optimizer in itertools.product(blocks, by_role["optimizer"])
        if blocks[name].role not in PAIRED
        and blocks[name].role in (slot.role for slot in blocks[optimizer].slots)
    ]
    left, cover = set(map(frozenset, wanted)), []
    for pinned in wanted:
        if frozenset(pinned) not in left:
            continue
        places = sorted(set.intersection(*map(homes.get, pinned)))
        places = draw.sample(places, min(TRIES if len(pinned) > 1 else 5 * TRIES, len(places)))
        for place in sorted(places, key=lambda place: promise(place, pinned)):
            if found := with_pins(threats[place], pinned):
                break
        else:
            continue
        for role in "estimator", "loss", "space", "target":
            if role not in found[0]["blocks"]:
                names = [name for name in by_role[role] if name in fitting[place]]
                best = max(names, key=lambda name: news(name, found[1]), default=None)
                if best and (more := with_pins(threats[place], [*pinned, best])):
                    found, pinned = more, [*pinned, best]
        left -= {frozenset(pair) for pair in itertools.product(found[1], repeat=2)}
        cover.append(found)
    # Pairs reach some blocks only once or twice, and perhaps where the goal is out of reach.
    for name in blocks:
        if sum(name in names for _, names in cover) < 4:
            easiest = sorted(homes[name], key=lambda place: (burdens[place], place))
            plans = filter(None, (with_pins(threats[place], [name]) for place in easiest))
            cover += itertools.islice(plans, 3)
    return cover
