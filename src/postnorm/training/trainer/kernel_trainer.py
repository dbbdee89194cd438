"""The Trainer hooks that hand batches to the CPU kernels. The rest of the training loop is Trainer's own."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from ...inference.cpu.structs import BLOCK
from ...inference.cpu.target import get_target
from ...modeling.loss import IGNORE_INDEX
from ..cpu.engine import TrainingEngine, is_supported
from ..cpu.library import TrainingLibrary, load_training_library
from ..cpu.optimizers import KernelAdamW, KernelSoap
from .arguments import SOAP
from .static_trainer import StaticUpdateTrainer

OptimizerSpec = tuple[Any, dict[str, Any]]  # the class and its keyword arguments
# From this width on, torch's bfloat16 products gain more over float32 than the kernels gain around the products.
MIN_BFLOAT16_WIDTH = 512


class KernelTrainer(StaticUpdateTrainer, ABC):
    engine: TrainingEngine | None = None
    is_engine_prepared = False

    @abstractmethod
    def has_builtin_step(self) -> bool: ...

    @abstractmethod
    def apply_noise(self, inputs: Any, generator: torch.Generator | None = None) -> Any: ...

    def can_use_kernels(self) -> bool:
        args = self.args
        is_single_cpu_process = args.device.type == "cpu" and args.world_size == 1
        has_torch_options = args.sequence_packing or args.torch_compile or args.neftune_noise_alpha
        return bool(
            args.cpu_kernels
            and is_single_cpu_process
            and not (has_torch_options or args.activation_checkpointing)
            and self.has_builtin_step()
            and is_supported(self.model)
            and not self.model.is_activation_checkpointing
            and (args.mixed_precision == "no" or self.model.config.d_model < MIN_BFLOAT16_WIDTH)
        )

    def train(self, *args: Any, **options: Any) -> Any:
        try:
            return super().train(*args, **options)
        finally:
            self.engine, self.is_engine_prepared = None, False  # frees its buffers

    def get_library(self) -> TrainingLibrary | None:
        return load_training_library(get_target(int8=False)) if self.can_use_kernels() else None

    def select_kernel_optimizer(self) -> OptimizerSpec | None:
        args, library = self.args, self.get_library()
        is_adamw = args.optim in ("adamw_torch", "adamw_torch_fused") and not args.optim_args
        fills_vectors = all(weight.numel() % BLOCK == 0 for weight in self.model.parameters())
        if library is None or not (args.optim == SOAP or (is_adamw and fills_vectors)):
            return None
        return KernelAdamW if is_adamw else KernelSoap, args.adam_options | {"library": library}

    def prepare_engine(self) -> None:
        library = self.get_library()
        self.engine = TrainingEngine(self.model, library) if library else None
        self.is_engine_prepared = True

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if not self.is_engine_prepared or (self.engine and self.engine.is_stale(self.model)):
            self.prepare_engine()
        if self.engine is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self.enter_training_mode(model)
        args, input_ids, labels = self.args, self.apply_noise(inputs)["input_ids"], inputs["labels"]
        if num_items_in_batch is None:
            num_items_in_batch = (labels != IGNORE_INDEX).sum() * self.current_gradient_accumulation_steps
        label_count = int(num_items_in_batch)
        return self.engine.accumulate_gradients(
            input_ids, labels, label_count, args.label_smoothing_factor, args.r_drop
        )

    def _clip_grad_norm(self, model: Any) -> Any:
        return self.engine.clip_gradients(self.args.max_grad_norm) if self.engine else super()._clip_grad_norm(model)
