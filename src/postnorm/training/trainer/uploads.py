"""Trainer's Hub methods, routed through `postnorm.hub`, which uploads no pickle and enforces `private`."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from ...hub import create_repository, push_directory
from ..artifacts.card import write_training_card
from .checkpoints import AtomicCheckpointTrainer


class UploadingTrainer(AtomicCheckpointTrainer):
    def get_repo_id(self) -> str:
        return self.args.hub_model_id or Path(self.args.output_dir).resolve().name

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = create_repository(
                self.get_repo_id(), private=private, token=token or self.args.hub_token
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> CommitInfo | None:
        """Upload the model, tokenizer, code and card. Always blocks until the upload has finished."""
        with tempfile.TemporaryDirectory() as directory:
            self.save_model(directory, _internal_call=True)
            if not self.is_world_process_zero():
                return None
            validations = [entry for entry in self.state.log_history if "eval_loss" in entry]
            scores = {key.removeprefix("eval_"): value for entry in validations[-1:] for key, value in entry.items()}
            write_training_card(
                Path(directory),
                self.model,
                self.processing_class,
                self.args,
                step_count=self.state.global_step,
                scores=scores,
                license=card_options.get("license"),
            )
            return push_directory(
                Path(directory),
                self.get_repo_id(),
                commit_message=commit_message,
                token=token or self.args.hub_token,
                revision=revision or self.args.hub_revision,
                private=self.args.hub_private_repo if private is None else private,
            )
