"""An ONNX graph as a torch module, which serves for its gradients only."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advgen.evaluation.loading.common import require

# Of the range of the scores. On an int8 graph, onnxruntime's fused kernels differ from its own
# plain ones by up to a fifth of it.
TOLERANCE, INTEGER_TOLERANCE = 0.01, 0.4


class OnnxTwin:
    """Not a module itself, so that its weights do not count as those of the model."""

    def __init__(self, path: Path, output: str) -> None:
        converter = require("onnx2pytorch", "onnx", "A gradient of an ONNX model")
        model = _simplified(path)
        self.is_quantised = any("QuantizeLinear" in node.op_type for node in model.graph.node)
        self.place = [each.name for each in model.graph.output].index(output)
        with warnings.catch_warnings(action="ignore"):  # the comparison with onnxruntime decides
            self.network: nn.Module = converter.ConvertModel(model).eval().requires_grad_(False)

    def __call__(self, given: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # on its indexing
            outputs = self.network.to(given.device)(given)
        return outputs[self.place] if isinstance(outputs, list) else outputs

    def check(self, own: Tensor, real: Tensor) -> None:
        if own.shape != real.shape:
            raise ValueError(f"its output has the shape {tuple(own.shape)} in torch")
        error = float((own.detach() - real).float().abs().max())
        span = float(real.max() - real.min().clamp(max=0))
        if not error <= (INTEGER_TOLERANCE if self.is_quantised else TOLERANCE) * span:
            raise ValueError(f"its scores in torch are off by {error:.2g}")


def _simplified(path: Path) -> Any:
    """With constants folded, since the converter needs a layer's weights as plain tensors."""
    onnx, runtime = (require(name, "onnx", "An ONNX model") for name in ("onnx", "onnxruntime"))
    model = onnx.load(path)
    nodes = [each for node in model.graph.node for each in _in_standard_operators(node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # folds int8 weights too
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "model.onnx")
        runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return onnx.load(options.optimized_model_filepath)


def _in_standard_operators(node: Any) -> list[Any]:
    """An integer operator of onnxruntime's own becomes: dequantise, float operator, quantise."""
    kind, inputs = node.op_type, list(node.input)
    if node.domain != "com.microsoft" or not (kind.startswith("QLinear") or kind == "QGemm"):
        return [node]
    helper = require("onnx", "onnx", "An ONNX model").helper
    name, nodes = node.output[0], []
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if settings.pop("channels_last", 0):
        return [node]
    settings.pop("opset", None)
    if kind == "QGemm":  # the bias is in units of the product of both scales
        bias, result, inputs = inputs[6:7], inputs[7:], inputs[:6]
        if any(bias):
            nodes.append(helper.make_node("Mul", [inputs[1], inputs[4]], [f"{name}/unit"]))
            inputs += [*bias, f"{name}/unit", ""]
    elif kind == "QLinearConcat":
        result, inputs = inputs[:2], inputs[2:]
    else:
        result, inputs = inputs[-2:], inputs[:-2]
    operands = [f"{name}/operand{number}" for number in range(len(inputs) // 3)]
    for number, operand in enumerate(operands):
        axis = int(number == 1 and not settings.get("transB"))  # of a scale for each output
        given = list(filter(None, inputs[3 * number : 3 * number + 3]))
        nodes.append(helper.make_node("DequantizeLinear", given, [operand], axis=axis))
    plain = kind.removeprefix("QLinear").removeprefix("Q")
    if not any(result):
        return [*nodes, helper.make_node(plain, operands, [name], **settings)]
    nodes.append(helper.make_node(plain, operands, [f"{name}/float"], **settings))
    return [*nodes, helper.make_node("QuantizeLinear", [f"{name}/float", *result], [name])]
