"""The Trainer hooks that hand packed batches to StaticUpdate. The rest of the training loop is Trainer's own."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import DistributedType

from ...data.packing import BatchShape
from ...errors import PostNormError
from ...modeling import PostNormForConditionalGeneration
from ...modeling.loss import IGNORE_INDEX
from .arguments import PostNormTrainingArguments
from .replica import Replica
from .static_update import Batch, GradientFunction, StaticUpdate
from .update_mode import choose_update_mode, find_kernel_obstacle
from .uploads import UploadingTrainer

DATA_PARALLEL_TYPES = DistributedType.NO, DistributedType.MULTI_GPU, DistributedType.MULTI_CPU


class StaticUpdateTrainer(UploadingTrainer):
    args: PostNormTrainingArguments
    static_shape: BatchShape | None = None  # the main shape of the batches; None: Trainer's own step runs
    static_update: StaticUpdate | None = None
    update_mode: str | None = None

    def train(self, *args: Any, **options: Any) -> Any:
        try:
            return super().train(*args, **options)
        except torch.OutOfMemoryError as error:
            name = "batch_tokens" if self.args.batch_tokens else "per_device_train_batch_size"
            raise PostNormError(
                f"{self.args.device} ran out of memory. Lower --{name} from {getattr(self.args, name):,}; a higher "
                "--gradient_accumulation_steps keeps the size of an update."
            ) from error
        finally:
            self.static_update = None  # frees its graphs and buffers

    def enable_static_update(self, shape: BatchShape | None) -> None:
        """For the next run of the training loop, if its batches have static shapes and nothing else prevents it."""
        self.static_update = None
        obstacle = "sequence_packing is off" if shape is None else self.find_static_update_obstacle()
        if self.args.update_mode == "compiled":
            obstacle = obstacle or find_kernel_obstacle(self.model)
        if obstacle and self.args.update_mode in ("captured", "compiled"):
            raise PostNormError(f"update_mode {self.args.update_mode} cannot be used: {obstacle}")
        self.static_shape = None if obstacle else shape

    def find_static_update_obstacle(self) -> str | None:
        args, model = self.args, self.model
        obstacles = {
            "the model has an adapter": type(model) is not PostNormForConditionalGeneration
            or hasattr(model, "peft_config"),
            "the weights are not float32": any(weight.dtype != torch.float32 for weight in model.parameters()),
            "the precision needs loss scaling": args.mixed_precision not in ("no", "bf16"),
            "activation checkpointing is on": any(
                getattr(module, "gradient_checkpointing", False) for module in model.modules()
            )
            or args.activation_checkpointing,
            "torch_compile is on": args.torch_compile,
            "the model is sharded": self.accelerator.distributed_type not in DATA_PARALLEL_TYPES,
        }
        return next((description for description, applies in obstacles.items() if applies), None)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The label count stays on the host: copying it to the device would wait for the previous update."""
        if self.static_shape is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = list(islice(epoch_iterator, num_batches))
        return batches, sum(int((batch["labels"].numpy() != IGNORE_INDEX).sum()) for batch in batches)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self.static_shape is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self.static_update = update = self.static_update or self.build_static_update(self.static_shape)
        if not model.training:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimisers have two modes
            self.optimizer.train()
        loss = update.accumulate_gradients(inputs, num_items_in_batch)
        if self.args.world_size > 1 and self.accelerator.sync_gradients:
            update.average_across_processes(num_items_in_batch if self.args.average_tokens_across_devices else 1)
        return loss

    def build_static_update(self, shape: BatchShape) -> StaticUpdate:
        args, self.update_mode = self.args, self.args.update_mode
        dtype = torch.bfloat16 if args.mixed_precision == "bf16" else torch.float32
        if self.update_mode == "auto":
            batch_tokens = shape.row_count * (shape.source_width + shape.target_width) * (2 if args.r_drop else 1)
            step_count = (
                args.max_steps if args.max_steps > 0 else self.state.max_steps
            )  # a timed run revises the latter
            batch_count = step_count * args.gradient_accumulation_steps
            self.update_mode = choose_update_mode(self.model, dtype, batch_count, batch_tokens)
        return StaticUpdate(
            self.model,
            self.build_gradient_function(dtype),
            is_captured=self.update_mode != "eager",
            accumulates=args.gradient_accumulation_steps > 1,
        )

    def build_gradient_function(self, dtype: torch.dtype) -> GradientFunction:
        if self.update_mode != "compiled":
            return partial(Replica(self.model, dtype).compute_gradients, self.compute_static_loss)
        from ..cuda.step import FusedStep  # it imports Triton

        return FusedStep(self.model, dtype, self.args.label_smoothing_factor, self.args.r_drop)

    def compute_static_loss(self, model: Any, batch: Batch, label_count: torch.Tensor) -> torch.Tensor:
        inputs, label_count = self.add_loss_options(batch, label_count, loss_only=True)
        return model(**inputs, num_items_in_batch=label_count).loss

    def add_loss_options(self, inputs: Any, label_count: Any, loss_only: bool) -> tuple[dict[str, Any], Any]:
        """The model's inputs for the training loss, and their label count. R-Drop repeats the batch."""
        inputs = {**inputs, "smoothing": self.args.label_smoothing_factor, "loss_only": loss_only}
        if not self.args.r_drop:
            return inputs, label_count
        inputs = {name: torch.cat([x, x]) if torch.is_tensor(x) else x for name, x in inputs.items()}
        return inputs | {"r_drop": self.args.r_drop}, None if label_count is None else 2 * label_count

    def _clip_grad_norm(self, model: Any) -> Any:
        """Trainer's own method takes the host longer than a small model's whole update takes the GPU."""
        if self.static_update is None:
            return super()._clip_grad_norm(model)
        return self.static_update.clip_gradients(self.args.max_grad_norm)
