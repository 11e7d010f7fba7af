"""The demo from start to end."""

import torch

from advgen.demo.scenes import street_scenes
from advgen.demo.segmenter import train
from advgen.evaluation.evaluate import evaluate
from advgen.evaluation.progress import Progress
from advgen.evaluation.result import Evaluation

SPEC = """
task: segmentation
specificity: {dynamic-target: {remove: [pedestrian]}}
scope: universal
imperceptibility: {lp: {norm: linf, eps: 10/255}}
model-knowledge: white-box
data-knowledge: training-data
input-constraint: digital
attack: metzen-dynamic
parameters: {steps: 400, minibatch: 2, emphasis: 0.3}
"""


def run_demo(device: str, seed: int, progress: Progress) -> Evaluation:
    torch.manual_seed(seed)
    x, y = street_scenes(256, seed)
    model = train(x.to(device), y.to(device), progress)
    result = evaluate(
        SPEC, model, *street_scenes(32, seed + 1), fit=(x, y), seed=seed, progress=progress
    )
    result.notes.append(
        "The scenes are synthetic and the segmenter was trained just now: this shows how advgen"
        " works, and says nothing about real models."
    )
    return result
