"""Seq2SeqTrainer on the tuned path: token-budget batches, a loss without logits, and averaged weights."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from ...data.batching import PaddingCollator, get_pair_lengths
from ...data.noise import add_noise
from ...data.packing import PackedDataset
from ...errors import PostNormError
from ...modeling import PostNormForConditionalGeneration
from ...modeling.pipeline_postnorm import convert_stop_strings
from .arguments import SOAP, PostNormTrainingArguments
from .batch_plan import ResumableDataLoader, has_fixed_examples, plan_batches
from .captured_adamw import CapturedAdamW
from .checkpoints import list_checkpoints
from .kernel_trainer import KernelTrainer, OptimizerSpec
from .selection import WeightSelectionCallback
from .soap import Soap

STEP_METHODS = "compute_loss", "training_step"


class PostNormTrainer(KernelTrainer):
    """Takes Seq2SeqTrainer's arguments. Examples need only `input_ids` and `labels`, and no collator."""

    args: PostNormTrainingArguments

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *others: Any,
        optimizer_cls_and_kwargs: OptimizerSpec | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, PostNormTrainingArguments.from_arguments(args), data_collator, *others, **options)
        if self.args.r_drop and self.compute_loss_func is not None:
            raise PostNormError("r_drop is part of the built-in loss, so it cannot be used with compute_loss_func")
        self.data_collator = data_collator or PaddingCollator(self.model.config.pad_token_id)
        self.label_smoother = None  # it needs all the logits; the model smooths instead
        self.model.config.use_cache = True  # Trainer disables it permanently; this model skips it while it trains
        self.custom_optimizer = optimizer_cls_and_kwargs
        self.selection: WeightSelectionCallback | None = None
        self.final_weights_description = "the last weights"
        if self.args.auto_find_batch_size and self.args.batch_tokens:
            # Trainer reduces this number after an out-of-memory error, and stores it in checkpoints.
            self._train_batch_size = self.args.batch_tokens

    # ---- Batches

    def get_batch_tokens(self) -> int | None:
        """The token budget of this process, after any reduction by `auto_find_batch_size`."""
        is_adaptive = self.args.auto_find_batch_size and self.args.batch_tokens
        return self._train_batch_size if is_adaptive else self.args.batch_tokens

    def get_train_dataloader(self) -> DataLoader:
        args, dataset = self.args, self.train_dataset
        is_sampled = has_length(dataset) and args.train_sampling_strategy == "random"
        can_pack = is_sampled and self.can_pack_sequences()
        if args.sequence_packing and not can_pack:
            raise PostNormError(
                "sequence_packing needs a plain model, a list or Dataset with no transform, random sampling, and the "
                "built-in collator and loss"
            )
        if not is_sampled:
            self.enable_static_update(None)
            if args.auto_find_batch_size and args.batch_tokens:
                raise PostNormError("auto_find_batch_size needs per_device_train_batch_size for this kind of sampling")
            return super().get_train_dataloader()
        lengths, collator = get_pair_lengths(dataset), self.data_collator
        sampler, packing = plan_batches(args, lengths, self.get_batch_tokens(), self._train_batch_size, can_pack)
        self.enable_static_update(packing.shapes[0] if packing else None)
        if packing:
            dataset, collator = PackedDataset(dataset, lengths, packing, self.model.config.pad_token_id), dict
        elif not isinstance(collator, PaddingCollator):
            collator = self._get_collator_with_removed_columns(collator, description="training")
        return ResumableDataLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=collator,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory,
            generator=torch.Generator(),  # otherwise each epoch would advance the generator that dropout uses
        )

    def can_pack_sequences(self) -> bool:
        return self.has_builtin_step() and has_fixed_examples(self.train_dataset)

    def has_builtin_step(self) -> bool:
        """False if a user's code would receive the batches, or would expect to be called for each of them."""
        overrides = (getattr(type(self), name) is not getattr(PostNormTrainer, name) for name in STEP_METHODS)
        return (
            type(self.model) is PostNormForConditionalGeneration
            and type(self.data_collator) is PaddingCollator
            and self.compute_loss_func is None
            and not any(overrides)
        )

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if not isinstance(dataloader, ResumableDataLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.resume_batch_index = num_batches
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Trainer tests its stop condition only after a step, so it would add one to a finished run's checkpoint."""
        if self.control.should_training_stop or self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    # ---- The update step

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if model.training:
            inputs = self.apply_noise(inputs)
        if self.compute_loss_func is not None:
            if "labels" in inputs and "decoder_input_ids" not in inputs:  # Trainer withholds the labels from the model
                decoder_input_ids = self.model.prepare_decoder_input_ids_from_labels(inputs["labels"])
                inputs = {**inputs, "decoder_input_ids": decoder_input_ids}
        elif model.training:
            inputs, num_items_in_batch = self.add_loss_options(inputs, num_items_in_batch, not return_outputs)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def apply_noise(self, inputs: Any, generator: torch.Generator | None = None) -> Any:
        """<unk> is the mask token: it already represents text that the model cannot see."""
        if not self.args.noise:
            return inputs
        if self.processing_class is None:
            raise PostNormError("noise needs the tokenizer: pass it as processing_class")
        mask_id, pad_id = self.processing_class.unk_token_id, self.model.config.pad_token_id
        return {**inputs, **add_noise(inputs["input_ids"], self.args.noise, mask_id, pad_id, generator)}

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        # Chosen here and not in __init__, since a hyperparameter search changes the arguments for each trial.
        is_captured = self.static_shape is not None and self.args.update_mode != "eager"
        self.optimizer_cls_and_kwargs = (
            self.custom_optimizer or self.select_kernel_optimizer() or select_optimizer(self.args, is_captured)
        )
        return super().create_optimizer(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Without clipping, Trainer would read all the gradients twice a step only to log their norm."""
        return None if grad_norm is None else super()._get_grad_norm(model, grad_norm)

    @cached_property
    def non_embedding_parameter_count(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True)

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer's estimate, without counting the parameters again at every step."""
        return 6 * inputs["input_ids"].numel() * self.non_embedding_parameter_count if "input_ids" in inputs else 0

    # ---- Averaging and selecting weights

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        args = self.args
        if resume_from_checkpoint is True and (checkpoints := list_checkpoints(args.output_dir)):
            resume_from_checkpoint = str(checkpoints[-1])
        if not (args.average_window or args.patience):
            return super().train(resume_from_checkpoint, *others, **options)
        self.selection = selection = WeightSelectionCallback(args, resume_from_checkpoint)
        self.add_callback(selection)
        self.checkpoint_writers.append(selection.save_state)
        try:
            result = super().train(resume_from_checkpoint, *others, **options)
        finally:
            self.checkpoint_writers.remove(selection.save_state)
            self.remove_callback(selection)
            self.selection = None
        self.load_final_weights(selection)
        return result

    def load_final_weights(self, selection: WeightSelectionCallback) -> None:
        """Keep the best validated weights, unless the last unaveraged ones score better."""
        description = "the averaged weights" if selection.average else "the weights"
        if selection.best:
            history = [entry for entry in self.state.log_history if entry["step"] == selection.best_step]
            best_metrics: dict[str, float] = next(
                (entry for entry in history if f"eval_{selection.metric}" in entry), {}
            )
            if selection.get_score(self.evaluate()) <= selection.best_score:
                selection.restore_best_weights()
                self.final_weights_description = f"{description} of step {selection.best_step:,}"
                # The last scores in the log are then those of the final weights.
                self.log({name: value for name, value in best_metrics.items() if name.startswith("eval_")})
        elif selection.average:  # nothing was validated
            selection.swap_weights()
            self.final_weights_description = description

    # ---- Evaluation

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> dict[str, float]:
        """During training, the validation set is scored with the averaged weights."""
        selection = self.selection
        if selection is None or eval_dataset is not None:
            return super().evaluate(eval_dataset, *others, **options)
        with selection.use_averaged_weights():
            metrics = super().evaluate(eval_dataset, *others, **options)
            selection.record_validation(metrics, self.state.global_step)
        if selection.should_stop:
            self.control.should_training_stop = True
        return metrics

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        # Seq2SeqTrainer's plain gather would keep the examples that are repeated to fill the last batch.
        self.gather_function = self.accelerator.gather_for_metrics
        # It also writes every default into the generation config, which would then be saved as the model's own.
        generation_config = copy.deepcopy(self.model.generation_config)
        try:
            return super().evaluation_loop(*args, **options)
        finally:
            self.model.generation_config = generation_config

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None, **options: Any
    ) -> Any:
        inputs = self.apply_noise(inputs, torch.Generator().manual_seed(0))  # the same at every validation
        is_generating = self.args.predict_with_generate and not prediction_loss_only
        if is_generating or (prediction_loss_only and self.compute_loss_func is None):
            inputs = {**inputs, "loss_only": True}
        if is_generating:
            options = self.get_generation_options(options)
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **options)

    def get_generation_options(self, options: dict[str, Any]) -> dict[str, Any]:
        options = options or getattr(self, "_gen_kwargs", {})
        options = {name: value for name, value in options.items() if value is not None}
        requested = self.model.generation_config.to_dict() | options
        return options | convert_stop_strings(requested, self.processing_class)


def select_optimizer(args: PostNormTrainingArguments, is_captured: bool) -> OptimizerSpec | None:
    """Trainer's `optimizer_cls_and_kwargs`, or None where its own choice for `args.optim` applies."""
    if args.optim == SOAP:
        return Soap, args.adam_options
    if args.optim == "adamw_torch_fused" and is_captured and args.device.type == "cuda" and not args.optim_args:
        return CapturedAdamW, args.adam_options
    if args.optim == "sgd" and args.device.type in ("cpu", "cuda"):  # Trainer fuses only AdamW
        optimizer_class, options = PostNormTrainer.get_optimizer_cls_and_kwargs(args)
        return optimizer_class, options | {"fused": True}
    return None
