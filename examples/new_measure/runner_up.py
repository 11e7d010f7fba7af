"""A measure of specificity that advgen does not ship."""

from torch import Tensor

from advgen.templates.blocks.losses import own_and_rivals
from advgen.templates.blocks.rows import Rows


def lead_over_best(scores: Tensor, rows: Rows, *, best: int = 2) -> Tensor:
    """The label's lead over the mean of its best few rivals."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.topk(min(best, scores.shape[1] - 1), 1).values.mean(1))
