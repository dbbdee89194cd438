"""Weight averaging, selection of the best validated weights, and early stopping."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import TrainerCallback, TrainerControl, TrainerState

from .arguments import PostNormTrainingArguments

SELECTION_FILE = "selection.safetensors"
PERFECT_SCORES = {"chrf": 100, "bleu": 100, "exact_match": 100, "character_accuracy": 100, "token_error_rate": 0}
PATIENCE_AT_PERFECT_SCORE = 3


class WeightSelectionCallback(TrainerCallback):
    """Holds up to two more copies of the weights. Its state is in each checkpoint, so resuming is exact."""

    def __init__(self, args: PostNormTrainingArguments, checkpoint: str | Path | None) -> None:
        self.args, self.checkpoint = args, checkpoint
        self.metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
        self.sign = 1 if args.greater_is_better else -1
        self.weights: dict[str, torch.Tensor] = {}
        self.average: dict[str, torch.Tensor] = {}
        self.reset_best()

    def reset_best(self) -> None:
        self.best: dict[str, torch.Tensor] = {}
        self.best_score, self.best_step = float("-inf"), 0
        self.stale_count = 0  # validations since the last improvement
        self.should_stop = False

    def on_train_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, *, model: torch.nn.Module, **_: Any
    ) -> None:
        self.reset_best()  # auto_find_batch_size restarts the loop
        self.weights = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
        if self.args.average_window:
            self.average = {name: weight.clone() for name, weight in self.weights.items()}
        if self.checkpoint and Path(self.checkpoint, SELECTION_FILE).exists():
            self.load_state(Path(self.checkpoint))
            control.should_training_stop = control.should_training_stop or self.should_stop

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.average:  # an exponential moving average whose window grows with the step count
            weight = min(1 / (self.args.average_window * state.global_step), 1.0)
            torch._foreach_lerp_(list(self.average.values()), list(self.weights.values()), weight)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        self.swap_weights()
        try:
            yield
        finally:
            self.swap_weights()

    def swap_weights(self) -> None:
        """Exchange the model's weights with their average, in place."""
        for name, average in self.average.items():
            current = self.weights[name].clone()
            self.weights[name].copy_(average)
            average.copy_(current)

    def get_score(self, metrics: dict[str, float]) -> float:
        """The selection metric, signed so that greater is better."""
        return self.sign * metrics[f"eval_{self.metric}"]

    def record_validation(self, metrics: dict[str, float], step: int) -> None:
        """Record the score of the weights that the model holds now, and update `should_stop`."""
        score = self.get_score(metrics)
        self.stale_count = 0 if score > self.best_score else self.stale_count + 1
        if score >= self.best_score:  # a tie goes to the later step
            self.best_score, self.best_step = score, step
            self.best = {name: weight.to("cpu", copy=True) for name, weight in self.weights.items()}
        is_perfect = self.sign * score == PERFECT_SCORES.get(self.metric)
        patience = min(self.args.patience, PATIENCE_AT_PERFECT_SCORE) if is_perfect else self.args.patience
        self.should_stop = 0 < patience <= self.stale_count

    def restore_best_weights(self) -> None:
        for name, best in self.best.items():
            self.weights[name].copy_(best)

    def save_state(self, checkpoint: Path) -> None:
        tensors = {f"average.{name}": weight for name, weight in self.average.items()}
        tensors |= {f"best.{name}": weight for name, weight in self.best.items()}
        progress = json.dumps([self.best_score, self.best_step, self.stale_count])
        save_file(tensors, checkpoint / SELECTION_FILE, {"progress": progress, "stopped": json.dumps(self.should_stop)})

    def load_state(self, checkpoint: Path) -> None:
        with safe_open(checkpoint / SELECTION_FILE, "pt") as file:
            self.best_score, self.best_step, self.stale_count = json.loads(file.metadata()["progress"])
            self.should_stop = json.loads(file.metadata().get("stopped", "false"))
            for name, average in self.average.items():
                average.copy_(file.get_tensor(f"average.{name}"))
            stored_names = set(file.keys())
            if all(f"best.{name}" in stored_names for name in self.weights):
                self.best = {name: file.get_tensor(f"best.{name}").clone() for name in self.weights}
