"""Seq2SeqTrainingArguments, with token budgets, weight averaging, and the fastest precision by default."""

import os
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from ...errors import PostNormError

STOCK_BATCH_SIZE = 8
DEFAULT_BATCH_TOKENS = 4096
SOAP = "soap"


@dataclass
class PostNormTrainingArguments(Seq2SeqTrainingArguments):
    """docs/training.md describes the added fields."""

    batch_tokens: int | None = None  # source plus target; None: 4,096, unless per_device_train_batch_size is given
    per_device_train_batch_size: int | None = None
    bf16: bool | None = None  # both None: the fastest precision that the device has
    fp16: bool | None = None
    average_window: float = 0.0  # the weights are averaged over this most recent fraction of the steps
    patience: int = 0  # validations without an improvement before training stops; 0: never
    r_drop: float = 0.0  # the weight of the symmetric KL divergence between two dropout masks
    noise: float = 0.0  # the fraction of source tokens to mask, for the denoising objective
    cpu_kernels: bool = True  # on a CPU, compiled kernels replace autograd where they can
    sequence_packing: bool | None = None  # batches of static shape; None: on a CUDA GPU, where possible
    update_mode: Literal["auto", "eager", "captured", "compiled"] = "auto"  # how such batches run on a GPU
    logging_nan_inf_filter: bool = False  # it hides divergence, and waits for the device at every step
    use_cpu: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_tokens", "per_device_train_batch_size"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise PostNormError(f"{name} must be at least 1, not {size}")
        for name in ("average_window", "label_smoothing_factor", "noise"):
            if not 0 <= getattr(self, name) < 1:
                raise PostNormError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")
        if self.r_drop < 0:
            raise PostNormError(f"r_drop must be at least 0, not {self.r_drop}")
        if self.update_mode not in ("auto", "eager", "captured", "compiled"):
            raise PostNormError(f"update_mode must be auto, eager, captured or compiled, not {self.update_mode!r}")
        if self.sequence_packing and self.noise:
            raise PostNormError("sequence_packing cannot be used with noise, which changes the lengths at each step")
        if self.per_device_train_batch_size is None:
            self.batch_tokens = self.batch_tokens or DEFAULT_BATCH_TOKENS
            self.per_device_train_batch_size = STOCK_BATCH_SIZE
        # Without use_cpu, each process that torchrun starts on a CPU would train a copy of its own.
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None and self.fp16 is None and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no":
            dtype = get_fastest_dtype(self.use_cpu)
            self.bf16, self.fp16 = dtype == torch.bfloat16, dtype == torch.float16
        self.bf16, self.fp16 = bool(self.bf16), bool(self.fp16)
        if vars(self).get("ddp_find_unused_parameters") is None:
            self.ddp_find_unused_parameters = False  # every parameter gets a gradient, so the search is wasted
        uses_soap = vars(self)["optim"] == SOAP
        if uses_soap:  # the base class validates `optim` against its own enumeration
            if self.optim_args:
                raise PostNormError("soap takes no optim_args: it follows adam_beta1, adam_beta2 and adam_epsilon")
            self.optim = "adamw_torch"
        super().__post_init__()
        if uses_soap:
            self.optim = SOAP
        process_count = int(os.environ.get("WORLD_SIZE", 1))
        if process_count != self.world_size:
            raise PostNormError(
                f"{process_count} processes were launched, but they would not share their gradients on {self.device}. "
                "Pass --use_cpu, or launch one process."
            )

    @property
    def n_gpu(self) -> int:
        """A process uses one GPU. DataParallel, which Trainer would use for several, is slower than one CUDA graph."""
        return min(super().n_gpu, 1)

    @property
    def adam_options(self) -> dict[str, Any]:
        return {"lr": self.learning_rate, "betas": (self.adam_beta1, self.adam_beta2), "eps": self.adam_epsilon}

    @classmethod
    def from_arguments(cls, args: TrainingArguments | None) -> Self:
        """Convert stock arguments. Every value is kept, including the stock batch size and precision."""
        if isinstance(args, cls):
            return args
        if args is None:
            return cls()
        return cls(**{field.name: getattr(args, field.name) for field in fields(args) if field.init})


def get_fastest_dtype(use_cpu: bool) -> torch.dtype:
    """For the matrix products. The weights and the optimiser stay in float32."""
    if not use_cpu:
        if not torch.cuda.is_available():
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Emulated bfloat16 is many times slower than float32, and that includes oneDNN held to an older instruction set.
    flags = torch.cpu.get_capabilities()
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "DEFAULT")).upper()
    is_allowed = any(name in max_isa for name in ("DEFAULT", "ALL", "BF16", "FP16", "AMX", "AVX10"))
    is_native = flags.get("avx512_bf16") or flags.get("amx_bf16")
    return torch.bfloat16 if is_native and is_allowed and torch.backends.mkldnn.is_available() else torch.float32
