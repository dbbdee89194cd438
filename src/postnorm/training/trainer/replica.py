"""A copy of the model for static training steps. It shares the model's weights, and runs torch's own kernels."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...modeling import PostNormForConditionalGeneration
from ...modeling.layers import DecoderLayer, EncoderLayer, MultiHeadAttention
from ...modeling.metadata import AttentionMetadata

LossFunction = Callable[[Any, dict[str, Tensor], Tensor], Tensor]  # (model, batch, label count) -> loss


class FusedAttention(nn.Module):
    """MultiHeadAttention with one product for the projections that share an input. It takes no cache."""

    def __init__(self, unfused: MultiHeadAttention) -> None:
        super().__init__()
        self.unfused = unfused

    def forward(self, x: Tensor, memory: Tensor, metadata: AttentionMetadata, cache: None = None) -> Tensor:
        layer = self.unfused
        if x is memory:
            projections = apply_as_one_product(x, layer.q_proj, layer.k_proj, layer.v_proj)
        else:
            projections = layer.q_proj(x), *apply_as_one_product(memory, layer.k_proj, layer.v_proj)
        context, _ = layer.attention(*map(layer.split_heads, projections), metadata.visible, metadata.kernel)
        return layer.out_proj(context.flatten(2))


def apply_as_one_product(x: Tensor, *linears: nn.Linear) -> tuple[Tensor, ...]:
    weight, bias = torch.cat([linear.weight for linear in linears]), torch.cat([linear.bias for linear in linears])
    return nn.functional.linear(x, weight, bias).split([linear.out_features for linear in linears], -1)


class Replica:
    """Its linear layers hold `dtype` copies of their weights, made in one pass. Autocast would cast each separately."""

    def __init__(self, model: PostNormForConditionalGeneration, dtype: torch.dtype) -> None:
        self.dtype = dtype
        linears = [module for module in model.model.modules() if isinstance(module, nn.Linear)]
        self.originals: list[Tensor] = [
            weight for linear in linears for weight in linear.parameters() if weight.dtype != dtype
        ]
        cast_ids = set(map(id, self.originals))
        self.parameters = {
            id(weight): nn.Parameter(
                weight.detach().to(dtype if id(weight) in cast_ids else None), weight.requires_grad
            )
            for weight in model.parameters()
        }
        self.copies: list[Tensor] = [self.parameters[id(weight)] for weight in self.originals]
        self.model = copy.deepcopy(model, dict(self.parameters)).train()
        self.layers = [module for module in self.model.modules() if isinstance(module, EncoderLayer | DecoderLayer)]
        if model.device.type == "cuda":  # on a CPU, the layers also remove padding
            self.fuse_projections()

    def fuse_projections(self) -> None:
        for layer in self.layers:
            for name, module in layer.named_children():
                if type(module) is MultiHeadAttention:
                    setattr(layer, name, FusedAttention(module))

    def compute_gradients(
        self, compute_loss: LossFunction, batch: dict[str, Tensor], label_count: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Given `compute_loss`, a GradientFunction."""
        self.refresh_weights()
        with torch.autocast(label_count.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = compute_loss(self.model, batch, label_count)
        trainable = {key: weight for key, weight in self.parameters.items() if weight.requires_grad}
        return loss.detach(), dict(zip(trainable, torch.autograd.grad(loss, list(trainable.values())), strict=True))

    @torch.no_grad()
    def refresh_weights(self) -> None:
        if self.copies:
            torch._foreach_copy_(self.copies, self.originals)
