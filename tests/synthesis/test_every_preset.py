"""What holds for every preset, whatever it does."""

import ast
import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracles import Counter, Wrapped, linear, pixelwise

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.presets import presets

CONFIG = Path(__file__).parents[2] / "pyproject.toml"
UNUSUAL = {
    "with_a_map": {"specificity": {"static-target": {"target": [[0, 1], [1, 0]]}}},
    "with_a_list": {"specificity": {"static-target": {"target": list(range(30))}}},
    "with_a_mask": {"scope": "universal", "input-constraint": {"spatial": {"mask": [[0, 1]]}}},
    "with_detectors": {"imperceptibility": "detector", "blocks": {"objective": "safety-margin"}},
}
every_preset = pytest.mark.parametrize("name", presets())


def short_run(name, shape=(3, 8, 8), count=3):
    """The attack on a small budget, with a model and images that suit it."""
    plan = best_plan(name)
    build = pixelwise if plan.provides("segmentation") else linear
    model, x, y = build(shape=shape, count=count)
    module = advgen.load({"attack": name, "passes": 60})
    inputs = {"surrogate": copy.deepcopy(model)} if plan.provides("prior") else {}
    return lambda *given, **more: module.attack(*given, **inputs, **more), model, x, y


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    for name in presets():
        (folder / f"attack_{name.replace('-', '_')}.py").write_text(advgen.generate(name))
    for name, spec in UNUSUAL.items():
        (folder / f"{name}.py").write_text(advgen.generate(spec, script=True))
    return folder


@pytest.mark.parametrize(
    "command", [["ruff", "check"], ["ruff", "format", "--diff"], ["mypy"]], ids=" ".join
)
def test_generated_modules_are_clean(folder, command):
    config = "--config-file" if command == ["mypy"] else "--config"
    arguments = [sys.executable, "-m", *command, config, CONFIG, *folder.glob("*.py")]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=CONFIG.parent)
    assert done.returncode == 0, done.stdout + done.stderr


@every_preset
def test_imports_only_torch_and_the_standard_library(name):
    nodes = list(ast.walk(ast.parse(advgen.generate(name))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    assert {each.partition(".")[0] for each in modules} - sys.stdlib_module_names == {"torch"}


@every_preset
@pytest.mark.parametrize("shape", [(3, 8, 32), (3, 32, 8), (1, 16, 16), (4, 7, 9)], ids=str)
def test_any_image_shape_with_true_counts(name, shape):
    attack, model, x, y = short_run(name, shape, count=1 if shape[0] == 1 else 3)
    counter = Counter(model)
    result = attack(model, x, y)
    assert result.adversarial.shape == x.shape
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert result.success.shape == result.queries.shape == (len(x),)
    assert result.queries.sum() == counter.forward
    assert counter.forward + counter.backward <= result.passes.sum() <= 60 * len(x)


@every_preset
def test_same_seed_same_bytes_in_any_mode_and_global_state_untouched(name):
    attack, model, x, y = short_run(name)
    state, original = torch.get_rng_state(), x.clone()
    first = attack(model, x, y, seed=3).adversarial
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        second = attack(model, x.clone(), y.clone(), seed=3).adversarial
    with torch.device("meta"):  # a bare constructor would land there, as it would beside a GPU
        third = attack(model, x, y, seed=3).adversarial
    assert torch.equal(first, second)
    assert torch.equal(first, third)
    assert torch.equal(x, original)
    assert not first.requires_grad


@every_preset
def test_the_model_is_left_as_found_even_after_an_error(name):
    attack, core, x, y = short_run(name)
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3), core).train()
    model[1].eval().requires_grad_(False)

    def snapshot():
        flags = [(each.requires_grad, each.grad) for each in model.parameters()]
        modes = [(each.training, len(each._forward_hooks)) for each in model.modules()]
        return flags, modes, [each.tolist() for each in model.state_dict().values()]

    before = snapshot()
    attack(model, x, y)
    assert snapshot() == before
    with pytest.raises(ZeroDivisionError):
        attack(Wrapped(model, lambda model, x: (model(x), 1 / 0)), x, y)
    assert snapshot() == before


@every_preset
def test_the_batch_shrinks_when_memory_runs_out(name):
    def small_memory(model, x):
        if len(x) > 3:
            raise torch.OutOfMemoryError
        return model(x)

    attack, model, x, y = short_run(name, count=7)
    counter = Counter(model)
    result = attack(Wrapped(model, small_memory), x, y)
    assert result.queries.sum() == counter.forward > 0
