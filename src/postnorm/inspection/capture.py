"""Recording every step of a real forward pass, from outside the model."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modeling import PostNormForConditionalGeneration
from ..modeling.layers import FeedForward, MultiHeadAttention, PositionalEncoding, ScaledDotProductAttention

Observations = list[tuple[str, Tensor, str]]  # a step's name, its value and its axes


@dataclass(frozen=True)
class Step:
    stack: str  # "encoder", "decoder" or "output"
    layer: int | None  # from 0
    sublayer: str  # such as "self_attention"; empty outside the layers
    name: str
    axes: tuple[str, ...]
    value: Tensor


class Recorder(TorchFunctionMode):
    """Hooks see what enters and leaves each module. This mode sees the operations in between, such as the masking."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.last_arguments: dict[str, tuple[Any, ...]] = {}  # the arguments of each operation's last call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.last_arguments[getattr(function, "__name__", "")] = args
        return function(*args, **(kwargs or {}))

    def record_output(self, path: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        _, stack, *rest = path.split(".") if "." in path else ("", "output")
        layer, sublayer = (int(rest[1]), rest[2].removesuffix("_norm")) if len(rest) > 2 else (None, "")
        length = "source" if stack == "encoder" else "target"
        keys = "source" if sublayer == "cross_attention" else length
        for name, value, axes in self.list_observations(path.rpartition(".")[2], module, inputs, output):
            axis_names = tuple(axes.format(length=length, keys=keys).split())
            self.steps.append(Step(stack, layer, sublayer, name, axis_names, value))

    def list_observations(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Observations:
        hidden = "batch {length} d_model"
        if name == "embed_tokens":
            return [("ids", inputs[0], "batch {length}"), ("embedding", output, hidden)]
        if isinstance(module, PositionalEncoding):
            sinusoids = self.last_arguments["add"][1]
            shared = sinusoids if sinusoids.ndim == 2 else sinusoids[0]  # a GPU computes them for each row
            return [("positions", shared, "{length} d_model"), ("embedding + positions", output, hidden)]
        if isinstance(module, ScaledDotProductAttention):
            (q, k, v, visible, _), (context, weights) = inputs, output
            square = "batch heads {length} {keys}"
            return [
                ("Q", q, "batch heads {length} d_k"),
                ("K", k, "batch heads {keys} d_k"),
                ("V", v, "batch heads {keys} d_v"),
                ("scores", self.last_arguments["masked_fill"][0], square),
                ("mask", visible, square),
                ("masked scores", self.last_arguments["softmax"][0], square),
                ("softmax", weights, square),
                ("context", context, "batch {length} heads d_v"),
            ]
        if name == "out_proj":
            return [("heads joined", inputs[0], "batch {length} heads*d_v")]
        if name == "activation":
            return [("linear, activation", output, "batch {length} d_ff")]
        if isinstance(module, MultiHeadAttention | FeedForward):
            return [("linear", output, hidden)]
        if isinstance(module, nn.LayerNorm):
            return [("add", inputs[0], hidden), ("norm", output, hidden)]
        if name == "lm_head":
            axes = "batch {length} vocabulary"
            return [("logits", output, axes), ("probabilities", output.float().softmax(-1), axes)]
        return []


def capture(model: PostNormForConditionalGeneration, source: Tensor, target: Tensor) -> list[Step]:
    """Run the model once, without dropout, and return its steps in order."""
    recorder = Recorder()
    with ExitStack() as cleanup, torch.no_grad():
        cleanup.callback(model.train, model.training)
        for path, module in model.eval().named_modules():
            if "." in path or path == "lm_head":
                cleanup.enter_context(module.register_forward_hook(partial(recorder.record_output, path)))
        with recorder:  # asking for the weights selects the attention that computes each step separately
            model(source, decoder_input_ids=target, use_cache=False, output_attentions=True)
    return recorder.steps
