"""Models that come as a whole file: torch.export programs, TorchScript and ONNX."""

import hashlib
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.utils._pytree import tree_map

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import explained, require, some
from advgen.evaluation.loading.models.onnx_twin import OnnxTwin
from advgen.templates.blocks.recovery.wrapping import with_gradient_of

ONNX_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
UNLIMITED = 2**31


class Program(nn.Module):
    """Takes any number of images, whatever batch sizes the graph was saved for."""

    def __init__(self, path: Path, shape: list[Any], smallest: int, largest: int) -> None:
        super().__init__()
        self.path, self.smallest, self.largest = path, smallest, largest
        is_fixed = all(isinstance(each, int) for each in shape)
        self.input_shape = tuple(shape) if is_fixed else None

    def run(self, batch: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Any:
        if self.input_shape not in (None, images.shape[1:]):
            raise InputError(
                f"{self.path} takes images of the shape {self.input_shape}, not"
                f" {tuple(images.shape[1:])}. Set their size with --size."
            )
        outputs = []
        for batch in images.split(self.largest):
            filler = batch[:1].detach().expand(max(0, self.smallest - len(batch)), -1, -1, -1)
            outputs.append(self.run(torch.cat([batch, filler])))

        def joined(*parts: Any) -> Any:
            is_batched = isinstance(parts[0], Tensor) and parts[0].ndim
            # Only the last batch has filler.
            return torch.cat(parts)[: len(images)] if is_batched else parts[0]

        return tree_map(joined, *outputs)

    def train(self, mode: bool = True) -> Self:
        """The mode is part of the graph, and an exported module raises when asked to change it."""
        return self


class Exported(Program):
    def __init__(self, path: Path, device: str) -> None:
        from torch.export.passes import move_to_device_pass

        with path.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), device)
        inputs = program.graph_signature.user_inputs
        examples = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
        if len(inputs) != 1 or getattr(examples[0], "ndim", 0) != 4:
            raise InputError(f"{path} must take one input, a batch of images (N, C, H, W).")
        if any(map(_is_training, program.graph.nodes)):
            raise _in_training_mode(path)
        batch, *shape = examples[0].shape
        smallest = largest = batch
        if not isinstance(batch, int):
            limits = program.range_constraints[batch.node.expr]
            smallest, largest = int(limits.lower), int(min(limits.upper, UNLIMITED))
        super().__init__(path, shape, smallest, largest)
        self.network, self.dtype = program.module(), examples[0].dtype

    def run(self, batch: Tensor) -> Any:
        try:
            return self.network(batch.to(self.dtype))
        except AssertionError as error:  # a guard on the input's size
            raise InputError(
                f"{self.path} refuses images of the shape {tuple(batch.shape)}: {error}"
            ) from error


def _is_training(node: torch.fx.Node) -> bool:
    """Batch statistics would let the images of a batch, and its filler, change each other."""
    names = [each.name for each in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return given.get("training") is True and given.get("running_mean") is not None


def _in_training_mode(path: Path) -> InputError:
    return InputError(
        f"{path} was saved in training mode, so its batch normalisation depends on the other"
        " images of a batch. Call model.eval() and save it again."
    )


class Scripted(nn.Module):
    """A TorchScript program, scripted or traced."""

    def __init__(self, path: Path, device: str) -> None:
        super().__init__()
        self.network = torch.jit.load(path, map_location=device).eval()
        graph = self.network.inlined_graph  # its nodes live only as long as it does
        for node in graph.findAllNodes("aten::batch_norm"):
            running_mean, training = node.inputsAt(3), node.inputsAt(5)
            if training.toIValue() is True and running_mean.type().kind() != "NoneType":
                raise _in_training_mode(path)
        # A frozen program has no parameters to show its device or to tell it from another.
        self.register_buffer("placement", torch.empty(0, device=device))
        self.digest = _digest(path)

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def get_extra_state(self) -> str:
        return self.digest


class Onnx(Program):
    """Scores come from onnxruntime. A twin in torch is built once a gradient is asked for."""

    def __init__(self, path: Path, device: str, output: str | None = None) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reports home by default
        runtime = require("onnxruntime", "onnx", "An ONNX model")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        providers: list[Any] = ["CPUExecutionProvider"]
        place = torch.device(device)
        if place.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": place.index or 0}))
        session = runtime.InferenceSession(path, options, providers=providers)
        source, *others = session.get_inputs()
        if others or len(source.shape) != 4 or source.type not in ONNX_TYPES:
            taken = [f"{each.name}: {each.type} {each.shape}" for each in (source, *others)]
            raise InputError(f"{path} must take one input, a batch of images, but takes {taken}.")
        batch, *shape = source.shape
        is_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
        sizes = (batch, batch) if isinstance(batch, int) and batch > 0 else (1, UNLIMITED)
        super().__init__(path, [shape[2], *shape[:2]] if is_last else shape, *sizes)
        self.session, self.source, self.has_channels_last = session, source, is_last
        self.output = _chosen_output(path, [each.name for each in session.get_outputs()], output)
        self.twin: OnnxTwin | None = None
        self.gradient_note = ""  # set by the first attempt to build the twin

    def run(self, batch: Tensor) -> Tensor:
        dtype = ONNX_TYPES[self.source.type]
        given = batch.movedim(1, 3) if self.has_channels_last else batch
        if dtype == torch.uint8:
            if given.min() < 0 or given.max() > 1:
                raise InputError(f"{self.path} takes 8-bit pixels, so leave out --mean and --std.")
            given = (given * 255).round()
        given = given.to(dtype)
        with DisableTorchFunction():  # a bridge would take this for a step that hides gradients
            feed = {self.source.name: given.contiguous().numpy(force=True)}
            with explained(f"{self.path} fails on images of shape {tuple(batch.shape)}"):
                output = torch.from_numpy(self.session.run([self.output], feed)[0]).to(batch.device)
        if batch.requires_grad and torch.is_grad_enabled() and output.is_floating_point():
            output = self._with_gradient(given, output)
        is_last = self.has_channels_last and output.ndim == 4
        return output.movedim(3, 1) if is_last and output.shape[2:] != batch.shape[2:] else output

    def _with_gradient(self, given: Tensor, output: Tensor) -> Tensor:
        if not self.gradient_note:
            with DisableTorchFunction(), torch.no_grad():
                self._build_twin(given.detach(), output)
        if not self.twin:
            return output
        own = self.twin(given.clone())
        with DisableTorchFunction():
            return with_gradient_of(own, output)

    def _build_twin(self, given: Tensor, output: Tensor) -> None:
        try:
            twin = OnnxTwin(self.path, self.output)
            twin.check(twin(given.clone()), output)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a graph may defeat the converter in any way
            cause = str(error).partition("\n")[0].rstrip(".")
            self.gradient_note = f"The ONNX graph could not be turned into torch ({cause:.200})."
        else:
            self.twin = twin
            self.gradient_note = (
                "The ONNX graph was turned into torch for its gradients, and the two agree."
                " All scores come from onnxruntime."
            )

    def get_extra_state(self) -> str:
        """The digest of the weights, which large models keep in files beside the graph."""
        graph = require("onnx", "onnx", "An ONNX model").load(self.path, load_external_data=False)
        entries = (entry for tensor in graph.graph.initializer for entry in tensor.external_data)
        beside = sorted({entry.value for entry in entries if entry.key == "location"})
        digests = [_digest(self.path.parent / name) for name in (self.path.name, *beside)]
        return " ".join([*digests, self.output])


def _chosen_output(path: Path, names: list[str], wanted: str | None) -> str:
    if wanted is None and len(names) == 1:
        return names[0]
    if found := [name for name in ([wanted] if wanted else ["logits", "out"]) if name in names]:
        return found[0]
    raise InputError(
        f"{path} has the outputs {some(names, 10)}. Name the one that holds the prediction after"
        f" the file, as in --model {path}:{names[-1]}."
    )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
