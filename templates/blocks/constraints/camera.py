"""A simulated camera: objectives that show the model a random view of the perturbed scene."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.resampling import (
    affine_coordinates,
    interpolate_at,
    interpolate_on_black,
    with_moved_labels,
)
from advgen.templates.blocks.core.tensors import clip
from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Outcome, Rows
from advgen.templates.blocks.spaces.regions import box_mask, central_square


def view_draws(rows: Rows, *shape: int) -> Tensor:
    """Uniform in [-1, 1]. A fixed view is drawn once for all rows, however they are batched."""
    if rows.has_fixed_view:
        return (2 * torch.rand(shape, device="cpu") - 1).to(rows.x).expand(len(rows.x), *shape)
    return rows.x.new_empty(len(rows.x), *shape).uniform_(-1, 1)


def mean_of_views(outcomes: list[Outcome], needed: float) -> Outcome:
    met = torch.stack([outcome.met > 0 for outcome in outcomes]).float().mean(0)
    return Outcome(
        loss=torch.stack([outcome.loss for outcome in outcomes]).mean(0), met=met - needed
    )


def over_views(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, views: int = 4
) -> Outcome:
    """The mean loss over new views. The goal has to be met in most of them."""
    return mean_of_views([objective(problem, rows, images) for _ in range(views)], 0.5)


def over_fixed_views(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, views: int = 8
) -> Outcome:
    """The same views at every step, so that losses can be compared. Success takes nearly all."""
    rows, outcomes = replace(rows, has_fixed_view=True), []
    with torch.random.fork_rng([]):
        seed = torch.initial_seed()
        for view in range(views):
            torch.default_generator.manual_seed((seed + view + 1) % 2**63)
            outcomes.append(objective(problem, rows, images))
    return mean_of_views(outcomes, 0.8)


def placed_anywhere(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    area: float = 0.1,
    patch_rotation: float = 20.0,
    patch_scale: float = 0.2,
) -> Outcome:
    """The patch is lifted from the centre and put down elsewhere, turned and scaled."""
    square, draws = central_square(images, area), view_draws(rows, 4, 1, 1)
    zoom = 1 + patch_scale * draws[:, :1]
    free = (images.new_tensor(images.shape[2:]).view(2, 1, 1) - zoom * square[2]).relu() / 2
    places = affine_coordinates(images, patch_rotation * draws[:, 1:2], free * draws[:, 2:], zoom)
    layer = functional.pad(images, (0, 0, 0, 0, 0, 1), value=1) * box_mask(images, [square])
    layer = interpolate_on_black(layer, places)
    return objective(problem, rows, clip(layer[:, :-1] + (1 - layer[:, -1:]) * rows.x))


def from_any_viewpoint(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    view_rotation: float = 10.0,
    view_scale: float = 0.1,
    view_translation: float = 0.05,
    view_perspective: float = 0.1,
) -> Outcome:
    """The camera is turned, nearer or farther, off centre and at a slant."""
    sides, draws = images.new_tensor(images.shape[2:]).view(2, 1, 1), view_draws(rows, 6, 1, 1)
    angle, offset = view_rotation * draws[:, :1], view_translation * sides * draws[:, 1:3]
    centre = (sides - 1) / 2
    flat = affine_coordinates(images, angle, offset, 1 + view_scale * draws[:, 3:4]) - centre
    depth = 1 + view_perspective * (draws[:, 4:] * 2 * flat / sides).sum(1, keepdim=True)
    places = centre + flat / depth.clamp(min=0.1)
    return objective(problem, with_moved_labels(rows, places), clip(interpolate_at(images, places)))


def in_any_light(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    view_lighting: float = 0.1,
) -> Outcome:
    """A gain, and half as much of an offset and of a gain for each channel."""
    draws = view_lighting * view_draws(rows, 2 + images.shape[1], 1, 1)
    lit = images * (1 + draws[:, :1] + draws[:, 2:] / 2) + draws[:, 1:2] / 2
    return objective(problem, rows, clip(lit))


def out_of_focus(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, view_blur: float = 0.6
) -> Outcome:
    """A Gaussian blur, whose deviation is up to `view_blur` pixels."""
    deviation = (view_blur * view_draws(rows, 1, 1, 1).abs()).clamp(min=0.01)
    reach = int(3 * view_blur + 1)
    apart = torch.arange(-reach, reach + 1, device=images.device)
    taps = (-0.5 * (apart / deviation).square()).softmax(3).split(1, 3)
    for _ in range(2):
        padded, blurred = functional.pad(images, (reach, reach, 0, 0), "replicate"), 0 * taps[0]
        for start, tap in enumerate(taps):
            blurred = blurred + tap * padded[..., start : start + images.shape[3]]
        images = blurred.mT
    return objective(problem, rows, clip(images))


def with_sensor_noise(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, view_noise: float = 0.02
) -> Outcome:
    normal = 2**0.5 * (0.999999 * view_draws(rows, *images.shape[1:])).erfinv()
    return objective(problem, rows, clip(images + view_noise * normal))


def printable(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    printability: float = 1.0,
    smoothness: float = 0.5,
    palette: Sequence[Sequence[float]] = (),
) -> Outcome:
    """Adds, over the changed pixels, the way to a printable colour and to the next pixel's.

    Without a palette, anything but the darkest and the brightest twentieth counts as printable.
    """
    if palette and len(palette[0]) != images.shape[1]:
        raise ValueError(f"a colour of the palette needs {images.shape[1]} values, as a pixel has")
    nearest = images.detach().clamp(0.05, 0.95)
    if palette:
        inks, pixels = images.new_tensor(palette), images.detach().movedim(1, 3)
        nearest = inks[(2 * pixels @ inks.T - inks.square().sum(1)).argmax(3)].movedim(3, 1)
    changed = (images != rows.x).any(1, keepdim=True)
    cost = printability * ((images - nearest).abs() * changed).sum((1, 2, 3))
    for values, inside in (images, changed), (images.mT, changed.mT):
        steps = values.diff().abs() * (inside[..., 1:] & inside[..., :-1])
        cost = cost + smoothness * steps.sum((1, 2, 3))
    outcome = objective(problem, rows, images)
    outcome.loss = outcome.loss + cost / (images.shape[1] * changed.sum((1, 2, 3))).clamp(min=1)
    return outcome
