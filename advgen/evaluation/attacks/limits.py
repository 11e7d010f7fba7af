"""One limit on queries or passes, shared by all the attacks that an image meets."""

from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.attacks.shard import Shard
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import QUERY_LIMITED


def limits_of(spec: Spec) -> dict[str, int]:
    stated = {"queries": spec.values(QUERY_LIMITED).get("queries"), "passes": spec.passes}
    return {name: limit for name, limit in stated.items() if limit}


def allowance(
    spec: Spec, shard: Shard, which: Tensor, attack: Attack, sharing: int
) -> dict[str, int]:
    """What the attack may spend on each of some images, if so many attacks share what is left."""
    left = {}
    for name, limit in limits_of(spec).items():
        spent = shard.queries if name == "queries" else shard.passes
        in_all = (limit * len(spent) - int(spent.sum())) // len(which)
        # A race pools the passes of all images, so that one image may have had more than the limit.
        is_pooled = name == "passes" and attack.is_pooled
        own = limit if is_pooled else limit - int(spent[which].max())
        if attack.takes(name) or attack.plan is None:
            left[name] = -(-min(own, in_all) // sharing)
    return left
