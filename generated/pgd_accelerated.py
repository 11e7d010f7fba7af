"""Projected gradient descent (pgd).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: log_odds(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf
    and y = the true label, to be left
Source: Madry et al. 2017, Towards Deep Learning Models Resistant to Adversarial Attacks,
    arXiv:1706.06083
Differs: The spec changes its blocks or parameters.
Parameters: eps=8/255, steps=40, step=0.25, anneal=0.0, tuning="auto", untargeted_value=True,
    batch_size=0, early_exit=True
Generated; do not edit. To regenerate: advgen generate '
    {attack: pgd, blocks: {reader: accelerated}}'
"""

import argparse
import copy
import math
import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def forked_rng() -> AbstractContextManager[None]:
    """Restores the random state of the CPU and of every accelerator at its end."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cuda")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


@contextmanager
def borrowed(seed: int, *networks: Any) -> Iterator[None]:
    """Run in eval mode under a private seed, then leave modes and random state as they were."""
    modules = nn.ModuleList(each for each in networks if isinstance(each, nn.Module)).modules()
    modes = {module: module.training for module in modules}
    with forked_rng():
        try:
            torch.manual_seed(int(seed) % 2**64)
            for module in modes:
                module.training = False
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training


def plain_number(name: str, value: Any) -> float:
    """A Python number for an argument that may have come from NumPy or torch."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError(f"{name} must be one number that is not negative, not {value!r:.60}")
    return number


class Rows(SimpleNamespace):
    """A table of tensors, with one row for each perturbation that is being searched for."""

    def __getitem__(self, which: Any) -> "Rows":
        return Rows(**{name: column[which] for name, column in vars(self).items()})


class Model:
    """The only path to the network: it counts passes and splits the work to fit in memory."""

    def __init__(self, network: Any, x: Any, *, reader: Any, batch_size: int = 0) -> None:
        like = next(network.parameters(), x[:1]) if isinstance(network, nn.Module) else x[:1]
        self.network, self.reader, self.like = network, reader, like.new_empty(0)
        self.batch_size = batch_size or 1 + 2 ** (19 if like.is_cpu else 23) // x[0][0].numel()
        self.queries, self.passes = like.new_zeros(2, len(x), dtype=torch.long)
        self.outputs = 0  # the number of scores for a pixel, once the network has been asked

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        scores = self.reader(self.network, images.to(self.like, copy=True))
        self.outputs = scores.shape[1]
        self.queries.index_add_(0, index, torch.ones_like(index))
        self.passes.index_add_(0, index, torch.ones_like(index), alpha=1 + images.requires_grad)
        return scores

    def in_chunks(self, work: Callable[[Rows], Rows], rows: Rows) -> Rows:
        parts, start = [], 0
        while start < len(rows.index):
            try:
                parts.append(vars(work(rows[start : start + self.batch_size])))
                start += self.batch_size
            except torch.OutOfMemoryError:
                self.batch_size = min(self.batch_size, len(rows.index)) // 2
                if not self.batch_size:
                    raise
        return Rows(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def schedule(self, steps: int) -> Iterator[float]:
        """An optimiser's progress, from 0 towards 1, at each of its steps."""
        return (step / steps for step in range(int(steps)))


class Additive:
    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, 1 - x

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return x + delta


class Linf:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.minimum(rows.radius).maximum(-rows.radius).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        return gradient.sign().neg_()


Space = Additive
Distance = Linf
Loss = Callable[[Tensor, Rows], Tensor]
Target = Callable[["Problem", Rows], Rows]
Objective = Callable[["Problem", Rows, Tensor], Rows]
Estimator = Callable[["Problem", Rows, Tensor], Rows]
Keeper = Callable[["Problem", Rows, Rows], None]
Optimizer = Callable[["Problem", Rows], Iterator[None]]


@dataclass(kw_only=True)
class Problem:
    """Individual scope: each image gets a perturbation of its own."""

    x: Any
    y: Any
    model: Model
    target: Target
    objective: Objective
    loss: Loss
    criterion: Loss  # above 0 the goal is met; at 1 nothing is left to gain
    space: Space
    distance: Distance
    keeper: Keeper
    eps: float = math.inf

    def __post_init__(self) -> None:
        self.eps = plain_number("eps", self.eps)

    def load(self, index: Tensor) -> Rows:
        """Some images, on the model's device, with the labels to aim at."""
        x = self.x[index].to(self.model.like.device, torch.float32)
        if x.ndim != 4 or not 0 <= x.min() <= x.max() <= 1:
            raise ValueError("x must be NCHW in [0, 1]: divide by 255, and normalise in the model")
        rows = Rows(x=x, index=index.to(x.device))
        return Rows(**vars(rows), **vars(self.target(self, rows)))

    def predict(self, rows: Rows) -> Tensor:
        return self.model.in_chunks(lambda r: Rows(y=self.model(r.x, r.index).max(1)[1]), rows).y

    def judge(self, rows: Rows) -> Rows:
        return self.objective(self, rows, self.space.render(rows.x, rows.delta))

    def measure(self, rows: Rows, delta: Tensor, judge: Any = None) -> Rows:
        """The outcome (`loss`, `met`) of a perturbation."""
        outcome = self.model.in_chunks(judge or self.judge, Rows(**vars(rows) | {"delta": delta}))
        return Rows(**vars(outcome), delta=delta)

    def evaluate(self, rows: Rows, delta: Tensor, estimator: Estimator | None = None) -> Rows:
        """Measure an admissible perturbation, and keep it where it is the best so far."""
        outcome = estimator(self, rows, delta) if estimator else self.measure(rows, delta)
        self.keeper(self, rows, outcome)
        return outcome

    def search(self, rows: Rows, optimizer: Optimizer) -> Rows:
        """Each row's best point. Between two steps of the optimiser, finished rows are dropped."""
        rows.slot = torch.arange(len(rows.low), device=rows.low.device)
        rows.best, rows.done = torch.zeros_like(rows.low), rows.slot < 0
        rows.met = rows.low.new_full(rows.slot.shape, -math.inf)
        rows.radius = torch.full_like(rows.met, self.eps).view(-1, 1, 1, 1)
        delta, met = rows.best.clone(), rows.met.clone()
        for _ in optimizer(self, rows):
            if rows.done.any():
                if rows.done.all():
                    break
                delta[rows.slot], met[rows.slot] = rows.best, rows.met
                vars(rows).update(vars(rows[(~rows.done).nonzero()[:, 0]]))
        delta[rows.slot], met[rows.slot] = rows.best, rows.met
        return Rows(delta=delta, success=met > 0)

    def solve(self, optimizer: Optimizer) -> Rows:
        rows = self.load(torch.arange(len(self.x), device="cpu"))
        x, (rows.low, rows.high) = rows.x, self.space.bounds(rows.x)
        found = self.search(rows, optimizer)
        found.adversarial = self.space.render(x, found.delta)
        found.queries, found.passes = self.model.queries, self.model.passes
        return Rows(**{name: column.to(self.x.device) for name, column in vars(found).items()})


class Affine(nn.Module):
    """What a BatchNorm is in eval mode; its backward pass is one multiplication."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        self.shift = (norm.bias if norm.affine else 0) - norm.running_mean * self.scale

    def forward(self, maps: Tensor) -> Tensor:
        shift, scale = (each.to(maps)[:, None, None] for each in (self.shift, self.scale))
        return torch.addcmul(shift, maps, scale)


class LeakyByChannel(torch.autograd.Function):
    """PReLU without the gradient of its slopes, which torch computes even if they are frozen."""

    @staticmethod
    def forward(context: Any, maps: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(maps, slopes)
        return functional.prelu(maps, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        maps, slopes = context.saved_tensors
        rectified = torch.ops.aten.threshold_backward(gradient, maps, 0)
        return rectified.lerp_(gradient, slopes.view(-1, *[1] * (maps.ndim - 2))), None


class FrozenPReLU(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.slopes = layer.weight

    def forward(self, maps: Tensor) -> Tensor:
        if torch.is_autocast_enabled(maps.device.type):
            maps = maps.to(torch.get_autocast_dtype(maps.device.type))
        return LeakyByChannel.apply(maps, self.slopes.to(maps))


def fold_layers(network: nn.Module, images: Tensor) -> None:
    """Fold each BatchNorm into the convolution whose output it takes; simplify the others."""
    calls: Counter[nn.Module] = Counter()
    feeding: dict[nn.Module, Any] = {}
    latest: list[Any] = [None, None]

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls[layer] += 1
        if type(layer) is nn.Conv2d:
            latest[:] = layer, output
        elif type(layer) is nn.BatchNorm2d and inputs[0] is latest[1]:
            feeding[layer] = latest[0]

    hooks = [layer.register_forward_hook(note) for layer in network.modules()]
    network(images.clone())
    for hook in hooks:
        hook.remove()
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.PReLU:
                setattr(parent, name, FrozenPReLU(layer))
            elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
                affine, conv = Affine(layer), feeding.get(layer)
                is_foldable = conv is not None and calls[conv] == calls[layer] == 1
                setattr(parent, name, nn.Identity() if is_foldable else affine)
                if conv is not None and is_foldable:
                    bias = affine.shift + (0 if conv.bias is None else conv.bias * affine.scale)
                    conv.weight = nn.Parameter(conv.weight * affine.scale.view(-1, 1, 1, 1), False)
                    conv.bias = nn.Parameter(bias, False)


CHANGES = ("folded", "channels-last", "bfloat16", "compiled")


class Tuned(nn.Module):
    """A frozen copy of a network, with the changes of a tuning."""

    def __init__(self, network: Any, images: Tensor, tuning: str) -> None:
        super().__init__()
        vars(self)["original"] = network  # not as a submodule, whose weights would count as ours
        self.changes = tuning.split("+")
        if not set(self.changes) <= set(CHANGES):
            raise ValueError(f"a tuning is auto, none, or some of {'+'.join(CHANGES)}")
        self.network = copy.deepcopy(network).requires_grad_(False)
        if "folded" in self.changes:
            fold_layers(self.network, images[:1])
        is_last = "channels-last" in self.changes
        self.layout = torch.channels_last if is_last else torch.preserve_format
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=self.layout)
            if "bfloat16" in self.changes and type(layer) in (nn.Conv2d, nn.Linear):
                layer.bfloat16()  # or autocast would convert the weights at every pass
        if "compiled" in self.changes:
            self.network.compile(dynamic=True)

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16, "bfloat16" in self.changes):
            return self.network(images.to(memory_format=self.layout))


Reader = Callable[[Any, Tensor], Tensor]


def trial_pass(reader: Reader, network: Any, images: Tensor, enough: float = math.inf) -> Rows:
    """`scores`, a `gradient`, and `seconds`. A first pass may be slow, so it gets a second try."""
    seconds = math.inf
    for _ in range(2):
        started = time.perf_counter()
        with torch.enable_grad():
            point = images.detach().requires_grad_()
            scores = reader(network, point.clone())
            (gradient,) = torch.autograd.grad((scores[:, 0] - scores.mean(1)).sum(), point)
        gradient = gradient.cpu()  # which waits for the device
        seconds = min(seconds, time.perf_counter() - started)
        if seconds < enough:
            break
    return Rows(scores=scores.detach(), gradient=gradient.flatten(1), seconds=seconds)


def is_faithful(tuned: Rows, plain: Rows, is_rough: bool) -> bool:
    error = (tuned.scores - plain.scores).abs().max() / (plain.scores.max() - plain.scores.min())
    alignment = functional.cosine_similarity(tuned.gradient, plain.gradient, 1, 1e-30).mean()
    return bool(
        error <= 0.05 and alignment >= 0.85 if is_rough else error <= 1e-4 and alignment >= 0.999
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_tuning(
    reader: Reader, network: Any, images: Tensor, may_round: bool, gradients: float = 0
) -> str:
    """The changes that keep scores and gradients, for a search of about so many gradients.

    Timings are noisy, so they only veto a clear loss: the choice then rarely differs between runs.
    """
    if not isinstance(network, nn.Module):
        return "none"
    # Small networks gain less from a new layout or precision than converting to it costs.
    is_large = images[0, 0].numel() * sum(each.numel() for each in network.parameters()) > 1e9
    foldable = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    convolves = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    exact = ["folded"] * foldable + ["channels-last"] * (convolves and is_large)
    may_round = may_round and is_large and has_fast_bfloat16(images.device)
    if not exact and not may_round:
        return "none"
    sample = images[: 1 + 2**13 // images[0, 0].numel()]
    plain = trial_pass(reader, network, sample)

    def seconds_with(changes: list[str], enough: float) -> float:
        try:
            tuned = trial_pass(reader, Tuned(network, sample, "+".join(changes)), sample, enough)
        except Exception:  # a network may resist copying, a new layout or compiling in any way
            return math.inf
        return tuned.seconds if is_faithful(tuned, plain, "bfloat16" in changes) else math.inf

    def will_do(changes: list[str]) -> bool:
        limit = 2 * plain.seconds + 0.02
        return seconds_with(changes, limit) < limit

    choices = [exact, *([each] for each in exact if len(exact) > 1)]
    chosen = next((each for each in choices if each and will_do(each)), [])
    # Only now, since rounding's wider tolerance could hide a fold that is wrong.
    chosen += ["bfloat16"] * (may_round and will_do([*chosen, "bfloat16"]))
    if chosen and gradients * plain.seconds / len(sample) > 3600:  # compiling takes minutes
        is_faster = seconds_with([*chosen, "compiled"], 0) < 0.8 * seconds_with(chosen, 0)
        chosen += ["compiled"] * is_faster
    return "+".join(chosen) or "none"


class Accelerated:
    """Reads a tuned copy. In reduced precision, close calls are left to the network itself."""

    def __init__(
        self, y: Any = None, *, reader: Reader, tuning: str = "auto", untargeted: bool = False
    ) -> None:
        self.reader, self.tuning = reader, tuning
        # To leave a label, a close call between two classes that are no label does not matter.
        self.labels = y if untargeted and isinstance(y, Tensor) else None
        self.tuned: Any = None
        self.error: float | None = None

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        if self.tuned is None:
            with torch.no_grad():
                if self.tuning == "auto":
                    is_label = self.reader(network, images[:1].clone())[0, 0].numel() == 1
                    self.tuning = choose_tuning(self.reader, network, images, is_label)
                is_plain = self.tuning == "none"
                self.tuned = network if is_plain else Tuned(network, images, self.tuning)
        if "bfloat16" not in self.tuning:
            return self.reader(self.tuned, images)
        scores = self.reader(self.tuned, images.clone())
        if scores[0, 0].numel() > 1:  # a label map always has close pixels, and one matters little
            return scores
        if self.error is None:
            with torch.no_grad():
                exact = self.reader(network, images[:4].clone())
                self.error = float((exact - scores[:4]).abs().max())
        rough = scores.detach().flatten(1)
        near = rough >= rough.amax(1, keepdim=True) - 3 * self.error
        at_stake = near if self.labels is None else near[:, self.labels.to(near.device).flatten()]
        close = ((near.sum(1) > 1) & at_stake.any(1)).nonzero()[:, 0]
        if not len(close):
            return scores
        return scores.index_copy(0, close, self.reader(network, images[close]))


def prediction_in(output: Any) -> Any:
    """The scores or labels among all that a network returns."""
    if isinstance(output, Mapping):
        output = output["logits" if "logits" in output else "out"]
    is_bundle = isinstance(output, tuple) and getattr(output[0], "ndim", 0) > 0
    return output[0] if is_bundle else getattr(output, "logits", output)


def as_scores(output: Any, images: Tensor) -> Tensor:
    """As (N, outputs, H, W). An output for the whole image is a map of one pixel."""
    scores = torch.as_tensor(output, dtype=torch.float32, device=images.device)
    if scores.shape[:1] != images.shape[:1] and scores.numel() != len(images) != 1:
        raise ValueError(f"the model turns {len(images)} images into shape {tuple(scores.shape)}")
    is_map = sum(side > 1 for side in scores.shape[1:]) > 1 or scores.shape[2:] == images.shape[2:]
    return scores.reshape(len(images), -1, *(scores.shape[-2:] if is_map else (1, 1)))


def read_scores(network: Any, images: Tensor) -> Tensor:
    """The network's outputs as they are."""
    return as_scores(prediction_in(network(images)), images)


class ClassScores:
    """A score for each class. A single output is the logit or the probability of class 1."""

    def __init__(self) -> None:
        self.gives_probability: dict[int, bool] = {}  # by the id of the network

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        return self.paired(network, read_scores(network, images))

    def paired(self, network: Any, scores: Tensor) -> Tensor:
        if scores.shape[1] > 1:
            return scores
        key, in_range = (
            id(getattr(network, "original", network)),
            not (scores * (1 - scores) < 0).any(),
        )
        # A few logits can lie in [0, 1] by chance, and so can those of an untrained model.
        is_telling = scores.numel() >= 8 and scores.max() > 0.5
        is_clear = key in self.gives_probability or is_telling or not scores.frac().any()
        is_probability = self.gives_probability.setdefault(key, in_range)
        if is_probability and not (in_range and is_clear):
            raise ValueError(
                "the model gives a single score, and its values do not show whether that is a"
                " probability p or a logit z. Let it return a score for each of the two classes:"
                " [1 - p, p] or [0, z] along axis 1"
            )
        logits = (scores + 1e-30).log() - (1 - scores + 1e-30).log() if is_probability else scores
        return torch.cat([0 * logits, logits], 1)


def untargeted(problem: Problem, rows: Rows) -> Rows:
    """Away from the true labels; without any, away from the clean prediction."""
    y = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    labels = y.to(rows.index).reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Rows(labels=labels, sign=ones, weight=ones)


def specificity(problem: Problem, rows: Rows, images: Tensor) -> Rows:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Rows(loss=loss, met=problem.criterion(scores.detach(), rows))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


def keep_strongest(problem: Problem, rows: Rows, outcome: Rows, *, early_exit: bool = True) -> None:
    """Keep the latest point that meets the goal best; a row that meets all of it is finished."""
    rows.best = choose(outcome.met >= rows.met, outcome.delta, rows.best)
    rows.met = torch.maximum(rows.met, outcome.met)
    rows.done = (rows.met >= 1) & early_exit


def descend(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 40,
    step: float = 0.25,
    anneal: float = 0.0,
) -> Iterator[None]:
    """Projected steepest descent, in steps of `step` radii that lose the share `anneal`."""
    rows.delta = start(problem, rows)
    for progress in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        length = rows.radius * step * (1 - anneal * math.sin(progress * math.pi / 2) ** 2)
        direction = problem.distance.steepest(gradient, rows.delta, rows)
        rows.delta = problem.distance.project(rows.delta.addcmul(length, direction), rows)
        yield
    problem.evaluate(rows, rows.delta)


def random_start(problem: Problem, rows: Rows) -> Tensor:
    direction = problem.distance.steepest(torch.randn_like(rows.low), rows.best, rows)
    return problem.distance.project(rows.radius * torch.rand_like(rows.low) * direction, rows)


def differentiate(problem: Problem, rows: Rows) -> Rows:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.judge(rows)
        (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta)
    return Rows(
        loss=outcome.loss.detach(), met=outcome.met, gradient=gradient.nan_to_num(0, 1e9, -1e9)
    )


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    return problem.measure(rows, delta, lambda chunk: differentiate(problem, chunk))


def main(attack: Callable[..., Any]) -> None:
    parser = argparse.ArgumentParser(description="Attack the (x, y) that torch.save put in DATA.")
    for name in "--model", "--data", "--out":
        parser.add_argument(name, required=True, help="module:factory" * (name == "--model"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    model = pkgutil.resolve_name(args.model)().to(args.device)
    result = attack(model, *torch.load(args.data, map_location="cpu", weights_only=True))
    torch.save(result.adversarial, args.out)
    print(f"The goal is met on {result.success.sum()} of {len(result.success)} images.")


def attack(
    model: Any,
    x: Tensor,
    y: Tensor | None = None,
    *,
    seed: int = 0,
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    steps: int = 40,  # of the optimiser
    step: float = 0.25,  # the step size, as a share of eps
    anneal: float = 0.0,  # the share of the step size lost by the end
    tuning: str = "auto",  # auto, none, or changes joined by +
    untargeted_value: bool = True,  # whether only close calls with a label of y matter
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    early_exit: bool = True,  # stop on an image once the goal is met
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = Problem(
            x=x,
            y=y,
            model=Model(
                network=model,
                x=x,
                reader=Accelerated(
                    y=y,
                    reader=ClassScores(),
                    tuning=tuning,
                    untargeted=untargeted_value,
                ),
                batch_size=batch_size,
            ),
            target=untargeted,
            objective=specificity,
            loss=log_odds,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=partial(keep_strongest, early_exit=early_exit),
            eps=eps,
        )
        optimizer = partial(
            descend,
            start=random_start,
            estimator=backprop,
            steps=steps,
            step=step,
            anneal=anneal,
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
