"""One shared perturbation, fitted by all the processes of torch.distributed together."""

import torch
from torch import Tensor, distributed

from advgen.templates.blocks.model import forked_rng
from advgen.templates.blocks.problem import Judge
from advgen.templates.blocks.rows import Rows, record
from advgen.templates.blocks.scopes.shared import SharedProblem


@record
class DistributedProblem(SharedProblem):
    """All processes draw the same minibatch, measure a part of it each, and add up their sums."""

    def sum_outcome(self, row: Rows, images: Rows, judge: Judge | None) -> dict[str, Tensor]:
        rank, size = distributed.get_rank(), distributed.get_world_size()
        is_idle = rank >= len(images.index)  # it measures one all the same, for the shapes
        counters = self.model.queries, self.model.passes
        before = [each.clone() for each in counters]
        # Random views are drawn aside, or the processes would come to draw different minibatches.
        with forked_rng():
            torch.manual_seed(
                int(torch.randint(2**40, (), device="cpu")) + rank + int(before[1].sum())
            )
            sums = super().sum_outcome(row, images[:1] if is_idle else images[rank::size], judge)
        added = [now - then for now, then in zip(counters, before, strict=True)]
        for each in *sums.values(), *added:
            distributed.all_reduce(each.zero_() if is_idle else each)
        for counter, then, more in zip(counters, before, added, strict=True):
            counter.copy_(then + more)
        return sums
