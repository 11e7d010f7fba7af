"""L-BFGS and Newton-CG: their linear algebra, their counts, and what they break."""

from types import SimpleNamespace

import pytest
import torch
from oracles import Counter, linear, lp, pixelwise, robust, seeded, size
from torch import nn

import advgen
from advgen.templates.blocks.model import Model
from advgen.templates.blocks.optimizers.gradient.second_order import (
    hessian_times,
    inverse_hessian_times,
)
from advgen.templates.blocks.outputs import read_scores
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Outcome, Rows

both = pytest.mark.parametrize("name", ["l-bfgs", "newton-cg"])


def run(name, spec, model, x, y):
    return advgen.load({"attack": name, **spec}).attack(model, x, y)


def test_conjugate_pairs_invert_the_hessian():
    root, vector = seeded(0, lambda: (torch.randn(4, 4), torch.randn(4)))
    hessian = root @ root.T + torch.eye(4)
    moves = torch.linalg.eigh(hessian).eigenvectors.T
    pairs = moves.view(1, 4, 1, 2, 2), (moves @ hessian).view(1, 4, 1, 2, 2)
    solved = inverse_hessian_times(vector.view(1, 1, 2, 2), *pairs, torch.tensor(7.0))
    assert torch.allclose(solved.flatten(), torch.linalg.solve(hessian, vector), atol=1e-4)


def test_a_product_is_the_hessians_and_costs_four_passes():
    x, vector = seeded(0, lambda: torch.rand(2, 3, 1, 2, 2))
    model = Model(lambda images: (images**3).flatten(1), x, reader=read_scores)
    unused = dict.fromkeys(["y", "target", "loss", "criterion", "distance", "keeper"])

    def cubes(problem, rows, images):
        return Outcome(loss=problem.model(images, rows.index).sum((1, 2, 3)), met=rows.index)

    space = SimpleNamespace(render=torch.add)
    problem = Problem(x=x, model=model, objective=cubes, space=space, **unused)
    product = hessian_times(problem, Rows(x=x, delta=0 * x, index=torch.arange(3)), vector)
    assert torch.allclose(product, 6 * x * vector)
    assert model.passes.tolist() == [4, 4, 4]


@both
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.25), ("l1", 1.5), ("l0", 3)])
def test_every_norm_matches_the_closed_form(name, norm, eps):
    model, x, y = linear(classes=2, count=16)
    holds = robust(model, x, y, norm, eps)
    result = run(name, lp(norm, eps), model, x, y)
    assert size(result.adversarial, x, norm).max() <= eps * (1 + 1e-5)
    assert 0 < holds.sum() < len(x)
    assert torch.equal(result.success, ~holds)


@both
def test_the_smallest_perturbation(name):
    model, x, y = linear(classes=2, count=4)
    result = run(name, lp("l2", "min", parameters={"steps": 4}), model, x, y)
    assert (model(result.adversarial).argmax(1) != y).all()
    less = size(result.adversarial, x, "l2").view(-1, 1, 1) / 1.02
    assert robust(model, x, y, "l2", less).all()


@both
def test_a_shared_perturbation_towards_a_target(name):
    model, x, y = linear(count=16)
    goal = {"static-target": {"target": 3}}
    result = run(name, lp("linf", 0.15, scope="universal", specificity=goal), model, x, y)
    assert (model(result.apply(x)).argmax(1) == 3).float().mean() >= 0.9


@both
def test_segmentation(name):
    model, x, y = pixelwise(count=2)
    result = run(name, lp("linf", 0.05, task="segmentation"), model, x, y)
    broken = (model(result.adversarial).argmax(1) != y).sum()
    assert broken >= 0.85 * (~robust(model, x, y, "linf", 0.05)).sum()


@pytest.mark.parametrize("eps", [0.5, "min"])
def test_l_bfgs_on_estimated_gradients(eps):
    model, x, y = linear(classes=2, shape=(3, 4, 4), count=8)
    breakable, counter = ~robust(model, x, y, "l2", 0.3), Counter(model)
    spec = lp("l2", eps, model_knowledge={"query-limited": {"queries": 1500}})
    result = run("l-bfgs", spec, model, x, y)
    assert counter.backward == 0
    assert breakable.any()
    assert result.success[breakable].all()
    assert size(result.adversarial, x, "l2")[breakable].max() <= 0.5 + 1e-6


def test_newton_goes_through_fused_attention_within_its_passes():
    class Attending(nn.Linear):
        def forward(self, images):
            attended = nn.functional.scaled_dot_product_attention(images, images, images)
            return super().forward(attended.flatten(1))

    model, x = seeded(0, lambda: (Attending(192, 3), torch.rand(4, 3, 8, 8)))
    y = model(x).argmax(1)
    result = run("newton-cg", lp("linf", 0.2, passes=50), model, x, y)
    assert (model(result.adversarial).argmax(1) != y).all()
    assert 12 <= result.passes.min() <= result.passes.max() <= 50
