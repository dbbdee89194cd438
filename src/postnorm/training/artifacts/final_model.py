"""The finished model: its files, its card, and its upload."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from ...errors import PostNormError
from ...evaluation.overlap import record_training_sources
from ...hub import push_directory
from ...text.tags import prepend_language_tag
from ..config.recipes import RECIPE_FILE, format_recipe
from ..config.schema import Settings
from ..corpora import TextData, TokenizedData
from ..ensemble import remove_members
from ..trainer.callbacks import log_info
from ..trainer.validation import ValidatingTrainer
from .card import write_training_card
from .output_directory import OutputDirectory

COLLAPSE_WARNING = (
    "The model has collapsed: it gives nearly the same output for every input. Train for longer, or try a lower "
    "--learning_rate with more --warmup_steps."
)


@dataclass(frozen=True)
class FinalModel:
    trainer: ValidatingTrainer
    text: TextData
    data: TokenizedData
    settings: Settings  # those that ran
    scores: dict[str, float]
    card_options: Settings  # license, init_from, revision and token

    @property
    def warning(self) -> str | None:
        return COLLAPSE_WARNING if self.trainer.validation_set.is_collapsed(self.trainer.validation_outputs) else None

    def save(self, directory: OutputDirectory) -> None:
        if self.warning:
            log_info(self.warning)
        if self.trainer.is_world_process_zero():
            keep_checkpoints = bool({"save_steps", "save_total_limit"} & self.settings.keys())
            directory.commit_model(self.write_files, keep_checkpoints)
            remove_members(directory.path)
            sources = (source for corpus in self.text.mixture.train for source in corpus.iter_texts("source"))
            record_training_sources(directory.path, sources)
            log_info(f"The model is in {directory.path}")
            if self.trainer.args.push_to_hub:
                self.upload(directory.path)
        self.trainer.accelerator.wait_for_everyone()

    def write_files(self, directory: Path) -> None:
        trainer, recipe = self.trainer, format_recipe(self.settings)
        trainer.model.save_pretrained(directory)
        trainer.processing_class.save_pretrained(directory)
        (directory / RECIPE_FILE).write_text(recipe, encoding="utf-8")
        write_training_card(
            directory,
            trainer.model,
            trainer.processing_class,
            trainer.args,
            step_count=trainer.state.global_step,
            scores=self.scores,
            data_description=self.describe_data(),
            recipe=recipe,
            warning=self.warning,
            **self.card_options,
        )

    def describe_data(self) -> str:
        mixture = self.text.mixture
        pair_count = len(self.data.train) if len(mixture.train) == 1 else sum(map(len, mixture.train))
        facts = [f"{pair_count:,} training pairs and {len(self.trainer.validation_set.sources):,} validation pairs."]
        if self.settings.get("denoising"):
            facts.append("Each pair is a corrupted text and its original: fine-tune this model before you use it.")
        if self.text.is_distilled:
            facts.append("The training targets were written by a teacher model.")
        if (ensemble_size := self.settings["ensemble_size"]) > 1:
            facts.append(f"The model also learnt the outputs of an ensemble of {ensemble_size} models.")
        elif len(self.data.blend.examples) > len(self.data.train):
            facts.append(
                f"They were blended with {'replayed' if self.card_options['init_from'] else 'synthetic'} pairs."
            )
        if mixture.tags:
            tags = ", ".join(f"`{prepend_language_tag(language)}`" for language in mixture.tags)
            facts.append(f"Start each text with the language to write ({tags}), or give `Translator` a `target_lang`.")
        return " ".join(facts)

    def upload(self, output_directory: Path) -> None:
        """From a fresh copy, since the output directory may hold a README.md that is the user's own."""
        args, repo_id = self.trainer.args, self.trainer.hub_model_id
        try:
            with tempfile.TemporaryDirectory() as directory:
                self.write_files(Path(directory))
                commit = push_directory(
                    Path(directory),
                    repo_id,
                    private=args.hub_private_repo,
                    token=args.hub_token,
                    revision=args.hub_revision,
                )
        except Exception as error:  # whatever failed, the user must learn that the model is saved
            private = ", private=True" if args.hub_private_repo else ""
            raise PostNormError(
                f"the model is finished, but the upload failed ({error}). Try again from Python: "
                f"Translator.from_pretrained({str(output_directory)!r}).push_to_hub({repo_id!r}{private})"
            ) from error
        log_info(f"Pushed to {commit.commit_url}")
