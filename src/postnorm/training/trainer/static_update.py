"""The forward and backward pass on batches of static shape, in static buffers, with no wait for the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...inference.cuda.graphs import GraphCache
from ...modeling import PostNormForConditionalGeneration

Batch = dict[str, Tensor]
# (batch, label count of the whole update) -> the loss, and the gradients by the id of their weight
GradientFunction = Callable[[Batch, Tensor], tuple[Tensor, dict[int, Tensor]]]


class StaticUpdate:
    """All the gradients are views of one flat tensor, so accumulating, reducing and clipping are one operation each."""

    def __init__(
        self,
        model: PostNormForConditionalGeneration,
        compute_gradients: GradientFunction,
        is_captured: bool,
        accumulates: bool,
    ) -> None:
        self.compute_gradients, self.device = compute_gradients, model.device
        self.graphs = GraphCache(self.device, enabled=is_captured, release_memory=True)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.batch_gradient, self.batch_gradient_views = self.allocate_gradients()
        self.gradient, self.gradient_views = (
            self.allocate_gradients() if accumulates else (self.batch_gradient, self.batch_gradient_views)
        )
        self.inputs: dict[tuple[torch.Size, ...], Batch] = {}
        self.label_count = torch.zeros((), device=self.device)
        self.loss = torch.zeros((), device=self.device)

    def allocate_gradients(self) -> tuple[Tensor, list[Tensor]]:
        """Each view starts on a 16-byte boundary, which the fused kernels need for vector loads."""
        sizes = [weight.numel() + -weight.numel() % 4 for weight in self.weights]
        flat = torch.zeros(sum(sizes), device=self.device)
        chunks = zip(flat.split(sizes), self.weights, strict=True)
        return flat, [chunk[: weight.numel()].view_as(weight) for chunk, weight in chunks]

    def accumulate_gradients(self, batch: Batch, label_count: int) -> Tensor:
        """Add the gradient of `batch`, whose tensors are on the host, to the weights' `grad`. Returns its loss."""
        key = tuple(tensor.shape for tensor in batch.values())
        if key not in self.inputs:
            self.inputs[key] = {name: torch.empty_like(tensor, device=self.device) for name, tensor in batch.items()}
        for name, tensor in batch.items():
            self.inputs[key][name].copy_(tensor, non_blocking=True)
        self.label_count.fill_(label_count)
        self.graphs.run(key, partial(self.compute_batch_gradient, self.inputs[key]))

        if self.weights[0].grad is not None:
            self.gradient += self.batch_gradient
        else:  # Trainer has started a new update
            if self.gradient is not self.batch_gradient:
                self.gradient.copy_(self.batch_gradient)
            for weight, view in zip(self.weights, self.gradient_views, strict=True):
                weight.grad = view
        return self.loss.clone()

    def compute_batch_gradient(self, batch: Batch) -> None:
        loss, gradients_by_id = self.compute_gradients(batch, self.label_count)
        gradients = [gradients_by_id[id(weight)] for weight in self.weights]
        for dtype in {gradient.dtype for gradient in gradients}:  # the fused copy takes one source dtype at a time
            indices = [index for index, gradient in enumerate(gradients) if gradient.dtype == dtype]
            views = [self.batch_gradient_views[index] for index in indices]
            torch._foreach_copy_(views, [gradients[index].contiguous() for index in indices])
        self.loss.copy_(loss)

    def average_across_processes(self, weight: float) -> None:
        """Replace the gradient with the mean over all processes, in which this one has `weight`."""
        total_weight = torch.full((), float(weight), device=self.device)
        torch.distributed.all_reduce(total_weight)
        torch.distributed.all_reduce(self.gradient.mul_(weight / total_weight))

    def clip_gradients(self, max_norm: float) -> Tensor:
        """As `clip_grad_norm_`, whose result it returns."""
        norm = torch.linalg.vector_norm(self.gradient)
        self.gradient *= (max_norm / (norm + 1e-6)).clamp(max=1)
        return norm
