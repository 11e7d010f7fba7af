"""The scores behind a hard decision: a label, a one-hot vector or a count of votes."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advgen.templates.blocks.outputs import Reader, read_scores
from advgen.templates.blocks.recovery.wrapping import as_float, called_through, operation_name

DECISIONS = ("argmax", "max", "amax", "topk", "argsort", "sort", "numpy")  # these take scores
THRESHOLDS = ("gt", "ge", "round")  # these decide between two classes
VOTE_SOFTNESS = 0.25  # a member's temperature, as a share of the deviation of its logits


def scores_behind(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """The pooled scores of the members that decide. The model's own decision is always on top."""
    return reader(called_through(read_before_decision, network), images)


def read_before_decision(network: Any, images: Tensor) -> Tensor:
    with Ballots(len(images)) as ballots:
        output = read_scores(network, images)
    members = ballots.members(output)
    if members is None:
        return output
    is_label = output.shape[1] == 1
    decision = output.long() if is_label else output.argmax(1, keepdim=True)
    if decision.max() >= members.shape[2]:
        return output
    scores = soft_vote(members)
    if scores.shape[2:] != output.shape[2:]:
        scores = functional.interpolate(scores, output.shape[2:], mode="bilinear")
    is_refused = decision < 0 if is_label else output.isnan().any(1, keepdim=True)
    return led_by(decision.relu(), scores).masked_fill(is_refused, torch.nan)


def soft_vote(members: Tensor) -> Tensor:
    """The logarithm of a soft vote, from logits of shape (members, N, classes, H, W).

    Each member is brought to the same spread, so that none outweighs the others.
    """
    if len(members) == 1:
        return members[0]
    spread = VOTE_SOFTNESS * members.detach().std(2, keepdim=True).mean((3, 4), keepdim=True)
    if members.shape[2] == 2:  # the spread is then the margin itself, which must not be lost
        spread = torch.ones_like(spread)
    return (members / spread.clamp(min=1e-12)).log_softmax(2).logsumexp(0)


def led_by(decision: Tensor, scores: Tensor) -> Tensor:
    """Where the scores disagree with the decision, it is lifted to a slight but graded lead."""
    own = scores.gather(1, decision)
    rival = scores.scatter(1, decision, -torch.inf).amax(1, keepdim=True)
    lifted = (rival + 0.01 / (1 + (rival - own).relu())).detach() + (own - own.detach())
    return scores.scatter(1, decision, own.where(own > rival, lifted))


class Ballots(TorchFunctionMode):
    """Collects all that a network bases a decision on."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count  # of the images
        self.seen: list[Tensor] = []
        self.logits: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a softmax's output
        self.sources: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a detached tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operation_name(func)
        given: Any = args[0] if args else None
        if not isinstance(given, Tensor) or not (given.is_floating_point() or given.is_quantized):
            return result
        if name in ("softmax", "sigmoid"):
            self.logits[id(result)] = as_float(given), result  # holding it keeps its id in use
        if name == "detach":  # as a bridge does, before scores leave for NumPy
            self.sources[id(result)] = given, result
        given = self.sources.get(id(given), (given,))[0]
        logits, activated = self.logits.get(id(given), (given, None))
        if name in DECISIONS and given.ndim and given.numel() >= 2:
            self.seen.append(as_float(logits))
        elif name in THRESHOLDS and given.numel() == self.count:
            level: Any = args[1] if name != "round" and len(args) > 1 else 0.5
            if isinstance(level, Real):
                level = given.new_tensor(level)
                lead = (logits - (level if activated is None else level.logit())).reshape(-1, 1)
                self.seen.append(torch.cat([torch.zeros_like(lead), lead], 1))
        return result

    def members(self, output: Tensor) -> Tensor | None:
        """Their logits as (members, N, classes, H, W), or None if no class scores were seen."""
        is_map = output[0, 0].numel() > 1
        # Without a decision, the output may still be a softmax that was rounded or cut short.
        activated = [logits for logits, _ in self.logits.values()]
        found = [*self.graded(self.seen, is_map)] or [*self.graded(activated[-1:], is_map)]
        if not found:
            return None
        classes = output.shape[1] if output.shape[1] > 1 else found[-1].shape[1]
        found = [each for each in found if each.shape[1] == classes]
        found = [each.to(output) for each in found if each.shape[2:] == found[-1].shape[2:]]
        if not found or sum(map(len, found)) % self.count:
            return None
        rows = torch.cat(found)
        by_member = rows.unflatten(0, (-1, self.count))
        if all(len(each) == self.count for each in found):
            return by_member
        # The copies of an image may also follow each other. They are more alike than other images.
        by_image = rows.unflatten(0, (self.count, -1)).transpose(0, 1)
        return min(by_member, by_image, key=lambda each: float(each.detach().var(0, False).sum()))

    def graded(self, seen: list[Tensor], is_map: bool) -> Iterator[Tensor]:
        """As (rows, classes, H, W), without counts of votes and without repeats."""
        earlier: list[Tensor] = []
        for each in sorted(seen, key=lambda each: not each.requires_grad):  # of repeats, a twin
            if each.ndim != 4 if is_map else not 0 < each.ndim < 4:
                continue
            scores = each if is_map else each.reshape(-1, each.shape[-1], 1, 1)
            values = scores.detach()
            has_ties = (values.sort(1).values.diff(dim=1) == 0).any(1).all() and values.min() >= 0
            is_count = (has_ties and scores.shape[1] > 2) or not values.frac().any()
            # Two images may be equal, so only a repeat in the same memory is one of the same rows.
            is_repeat = any(
                torch.equal(values, other)
                and (len(values) >= self.count or values.data_ptr() == other.data_ptr())
                for other in earlier
            )
            if not is_count and not is_repeat:
                earlier.append(values)
                are_probabilities = values.min() >= 0 and (values.sum(1) - 1).abs().max() < 1e-3
                yield (scores + 1e-38).log() if are_probabilities else scores
