"""Models that come as a whole file: torch.export programs and ONNX."""

import hashlib
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import explained, require
from advgen.evaluation.subject import unwrap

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

    def forward(self, images: Tensor) -> Tensor:
        if self.input_shape not in (None, images.shape[1:]):
            raise InputError(
                f"{self.path} takes images of {self.input_shape}, not {tuple(images.shape[1:])}"
            )
        outputs = []
        for batch in images.split(self.largest):
            filler = batch[:1].detach().expand(max(0, self.smallest - len(batch)), -1, -1, -1)
            full = torch.cat([batch, filler])
            outputs.append(unwrap(self.run(full), full)[: len(batch)])
        return torch.cat(outputs)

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
            raise InputError(f"{path} must take one input, images of (N, C, H, W)")
        if any(map(_is_training, program.graph.nodes)):
            raise InputError(f"{path} was exported in training mode: export model.eval()")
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
            raise InputError(f"{self.path} refuses {tuple(batch.shape)}: {error}") from error


def _is_training(node: torch.fx.Node) -> bool:
    """Batch statistics would let the images of a batch, and its filler, change each other."""
    names = [each.name for each in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return given.get("training") is True and given.get("running_mean") is not None


class Onnx(Program):
    """Gives scores and no gradients."""

    def __init__(self, path: Path, device: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reports home by default
        runtime = require("onnxruntime", "onnx", "an ONNX model")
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
            raise InputError(f"{path} must take one input, a batch of images, but takes {taken}")
        batch, *shape = source.shape
        is_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
        sizes = (batch, batch) if isinstance(batch, int) and batch > 0 else (1, UNLIMITED)
        super().__init__(path, [shape[2], *shape[:2]] if is_last else shape, *sizes)
        self.session, self.source, self.has_channels_last = session, source, is_last
        names = [each.name for each in session.get_outputs()]
        self.output = next((name for name in ("logits", "out") if name in names), names[0])

    def run(self, batch: Tensor) -> Tensor:
        dtype = ONNX_TYPES[self.source.type]
        given = batch.movedim(1, 3) if self.has_channels_last else batch
        if dtype == torch.uint8:
            if given.min() < 0 or given.max() > 1:
                raise InputError(f"{self.path} takes bytes, so it needs no mean and std")
            given = (given * 255).round()
        feed = {self.source.name: given.to(dtype).contiguous().numpy(force=True)}
        with explained(f"{self.path} fails on images of shape {tuple(batch.shape)}"):
            output = torch.from_numpy(self.session.run([self.output], feed)[0]).to(batch.device)
        is_last = self.has_channels_last and output.ndim == 4
        return output.movedim(3, 1) if is_last and output.shape[2:] != batch.shape[2:] else output

    def get_extra_state(self) -> str:
        """The digest of the weights, which large models keep in files beside the graph."""
        graph = require("onnx", "onnx", "an ONNX model").load(self.path, load_external_data=False)
        entries = (entry for tensor in graph.graph.initializer for entry in tensor.external_data)
        beside = sorted({entry.value for entry in entries if entry.key == "location"})
        digests = []
        for name in self.path.name, *beside:
            with (self.path.parent / name).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return " ".join(digests)
