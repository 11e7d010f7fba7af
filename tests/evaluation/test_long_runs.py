"""Runs that are stored as they go, killed, resumed, and shared between processes."""

import errno
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
from oracles import Counter, Wrapped, linear, lp
from typer.testing import CliRunner

import advgen
from advgen.cli import app
from advgen.evaluation.errors import InputError
from advgen.evaluation.progress import Progress
from advgen.evaluation.runs import resume

SPEC = lp("linf", 3 / 255)
PATHS = os.pathsep.join(sys.path)
ENVIRONMENT = os.environ | {"PYTHONPATH": PATHS, "OMP_NUM_THREADS": "1"}


def noisy():
    return Wrapped(linear()[0], lambda model, x: model(x + 0.01 * torch.randn_like(x)))


def steady():
    return linear()[0]


class Interrupting(Progress):
    def __init__(self, passes):
        self.left = passes

    def passed(self, passes):
        self.left -= passes
        if self.left < 0:
            raise KeyboardInterrupt


def outcome(folder):
    """All of a stored run but its time and its command."""
    run = advgen.open_run(folder)
    results = run.results | {"seconds": None, "setup": None}
    is_shared = (Path(folder) / "perturbation.safetensors").exists()
    return results, (run.perturbation.delta if is_shared else run.adversarial).tolist()


def interrupted(folder, model, x, y, **options):
    with pytest.raises(KeyboardInterrupt):
        advgen.evaluate(SPEC, model, x, y, out=folder, progress=Interrupting(2500), **options)
    assert 0 < len(list(folder.glob("parts/*"))) < 8


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, x, y = linear()
    numpy.savez("data.npz", x=x.numpy(), y=y.numpy())
    return lambda spec, model, *more: [
        *("evaluate", json.dumps(spec), "--model", f"test_long_runs:{model}"),
        *("--data", "data.npz", *more),
    ]


@pytest.mark.parametrize(
    ("spec", "model"),
    [
        (SPEC, steady),
        (SPEC | {"attack": "bim"}, noisy),
        (SPEC | {"scope": "universal", "passes": 100}, steady),
    ],
    ids=["race", "random model", "universal"],
)
def test_a_run_interrupted_at_random_points_equals_an_unbroken_one(tmp_path, spec, model):
    _, x, y = linear(count=32)
    whole = advgen.evaluate(spec, model(), x, y, out=tmp_path / "whole", shard_size=4)
    draws, interruptions = random.Random(0), 0
    while not (tmp_path / "broken/results.json").exists():
        patience = Interrupting(draws.uniform(0, 0.3 + 0.15 * interruptions) * whole.total_passes)
        try:
            folder = tmp_path / "broken"
            advgen.evaluate(spec, model(), x, y, out=folder, shard_size=4, progress=patience)
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions > 1
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_the_same_command_resumes_after_kill_9(command):
    arguments = command(SPEC, "noisy", "--shard-size", "4", "--attack", "bim")
    parts = Path("runs/run-1/parts")
    for stored in 1, 7:
        process = subprocess.Popen([sys.executable, "-m", "advgen", *arguments], env=ENVIRONMENT)
        while len(list(parts.glob("shard*"))) < stored and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        assert process.wait() != 0
    first = (parts / "shard-000000.safetensors").stat().st_mtime_ns
    assert "Taking up" in CliRunner().invoke(app, arguments).stderr
    assert (parts / "shard-000000.safetensors").stat().st_mtime_ns == first
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert outcome("runs/run-1") == outcome("runs/run-2")
    assert not [*Path("runs/run-1").rglob(".*"), *Path("runs/run-1").glob("unfinished*")]


@pytest.mark.parametrize("writes", [0, 3, 9, 13])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, writes):
    model, x, y = linear()
    left = iter(range(writes))

    def filling_up(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", filling_up)
        advgen.evaluate(SPEC, model, x, y, out=tmp_path / "full", shard_size=8)
    for name in "full", "whole":
        advgen.evaluate(SPEC, model, x, y, out=tmp_path / name, shard_size=8)
    assert outcome(tmp_path / "full") == outcome(tmp_path / "whole")


def test_stored_shards_are_not_attacked_again(tmp_path):
    model, x, y = linear()
    interrupted(tmp_path, model, x, y, shard_size=8)
    counter = Counter(model)
    result = advgen.evaluate(SPEC, model, x, y, out=tmp_path, shard_size=8)
    assert counter.forward + counter.backward < result.total_passes - 1000


@pytest.mark.parametrize("changed", ["spec", "weights", "data", "seed"])
def test_other_inputs_are_refused_and_the_run_is_kept(tmp_path, changed):
    model, x, y = linear()
    interrupted(tmp_path, model, x, y, shard_size=8)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    model[1].weight.data[0, 0] += 1e-3 * (changed == "weights")
    x[-1, 0, 0, 0] *= 0.99 if changed == "data" else 1
    spec = lp("linf", 2 / 255) if changed == "spec" else SPEC
    with pytest.raises(InputError, match=f"{changed}.* changed"):
        advgen.evaluate(spec, model, x, y, seed=int(changed == "seed"), out=tmp_path, shard_size=8)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_finished_or_running_run_is_never_overwritten(tmp_path):
    model, x, y = linear(count=4)
    result = advgen.evaluate(SPEC, model, x, y, out=tmp_path / "done")
    with pytest.raises(InputError, match="never overwritten"):
        advgen.evaluate(SPEC, model, x, y, out=tmp_path / "done")
    with pytest.raises(InputError, match="never overwritten"):
        result.save(tmp_path / "done")
    with resume.claimed(tmp_path / "busy"), pytest.raises(InputError, match="another process"):
        advgen.evaluate(SPEC, model, x, y, out=tmp_path / "busy")


def with_two_processes(arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launcher += ["--local-addr=127.0.0.1", "-m", "advgen"]
    environment = (
        ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else ENVIRONMENT
    )
    done = subprocess.run([*launcher, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_two_processes_give_the_result_of_one(command):
    arguments = command(SPEC, "steady", "--shard-size", "13", "--json")
    assert with_two_processes(arguments)["per_image"]["index"] == list(range(64))
    CliRunner().invoke(app, arguments)
    assert outcome("runs/run-1") == outcome("runs/run-2")


def test_two_processes_fit_the_perturbation_of_one(command):
    spec = lp("linf", 0.1, scope="universal", parameters={"steps": 30, "minibatch": 31})
    arguments = command(spec, "steady", "--json")
    two, one = with_two_processes(arguments), json.loads(CliRunner().invoke(app, arguments).stdout)
    assert "all_reduce" in Path("runs/run-1/attack.py").read_text()
    assert two["attack_passes"] == one["attack_passes"]
    assert two["robust_accuracy"] == one["robust_accuracy"] < 0.5
    deltas = [advgen.open_run(f"runs/run-{n}").perturbation.delta for n in (1, 2)]
    assert torch.allclose(*deltas, atol=1e-4)
