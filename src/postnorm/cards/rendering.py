"""Generating a model's card from model_card.md, whose marked sections are replaced."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from ..hub import CARD_FILE, find_file
from .document import FRONT_MATTER, LOCAL_MODEL_ID, Card, format_title, normalize_license
from .usage import build_example_input, list_language_codes

SCORE_LABELS = {
    "bleu": "BLEU (sacreBLEU, cased)",
    "chrf": "chrF",
    "exact_match": "Exact match, %",
    "token_error_rate": "Token error rate, %",
    "character_accuracy": "Character accuracy, %",
    "loss": "Loss",
}
LICENSE_KEYS = ("license", "license_name", "license_link")
SECTION = re.compile(r"<!-- (\w+) -->.*?<!-- /\1 -->", re.DOTALL)


@dataclass(frozen=True)
class BaseModel:
    """The model that another was converted or fine-tuned from."""

    repo_id: str | None  # None if only a local path is known, which must not be published
    license_metadata: dict[str, str]
    languages: list[str]

    @classmethod
    def load(cls, path_or_repo_id: str | Path, revision: str | None = None, token: str | None = None) -> Self:
        """Read the model's card. For a local directory, credit the repository that its card names."""
        card = Card.load(find_file(path_or_repo_id, CARD_FILE, revision, token))
        metadata = card.metadata
        repo_id: Any = str(path_or_repo_id)
        if Path(path_or_repo_id).expanduser().is_dir():
            repo_id = metadata.get("base_model") if card.model_id == LOCAL_MODEL_ID else card.model_id
        return cls(
            repo_id if isinstance(repo_id, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id) else None,
            {key: metadata[key] for key in LICENSE_KEYS if key in metadata},
            # YAML reads the unquoted code of Norwegian as false.
            ["no" if language is False else language for language in metadata.get("language", [])],
        )

    def format_credit(self, fallback: str) -> str:
        return f"[{self.repo_id}](https://huggingface.co/{self.repo_id})" if self.repo_id else fallback


def build_card(
    model: Any,
    tokenizer: Any,
    *,
    provenance: str = "",
    data: str = "The data was not recorded.",
    recipe: str = "The training settings were not recorded.",
    scores: Mapping[str, float] | None = None,
    base_model: BaseModel | None = None,
    license: str | None = None,
) -> Card:
    """Generate the card of a model that has not been pushed. `provenance`, `data` and `recipe` are Markdown."""
    config = model.config
    scores = {name: float(scores[name]) for name in SCORE_LABELS if scores and name in scores}
    summary = (
        f"A sequence-to-sequence Transformer with {model.num_parameters():,} parameters: {config.encoder_layers} "
        f"encoder and {config.decoder_layers} decoder layers of width {config.d_model}. {provenance}"
    )
    sections = {
        "summary": f"{format_title(LOCAL_MODEL_ID)}\n\n{summary}",
        "data": data,
        "recipe": recipe,
        "scores": format_scores(scores),
    }
    template = FRONT_MATTER.sub("", (files(__package__) / "model_card.md").read_text(encoding="utf-8"))
    template = template.replace('"a text"', json.dumps(build_example_input(config, tokenizer), ensure_ascii=False))

    # The template's licence covers the code. That of the weights is the owner's choice, or else the base model's.
    inherited_license = base_model.license_metadata if base_model else {}
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "translation",
        "tags": ["postnorm", "encoder-decoder", "custom_code"],
        "language": list_language_codes(config, tokenizer) or (base_model.languages if base_model else None),
        **({"license": normalize_license(license)} if license else inherited_license),
        "base_model": base_model.repo_id if base_model else None,
        "metrics": [name for name in scores if name != "loss"],
        "model-index": [{"results": [build_result(scores)]}] if scores else None,
    }
    return Card.from_generated(metadata, SECTION.sub(lambda match: sections[match[1]], template))


def build_result(scores: Mapping[str, float]) -> dict[str, Any]:
    """One entry of the Hub's `model-index`. The Hub requires a data set, and the user's file name is private."""
    metrics = [{"type": name, "name": SCORE_LABELS[name], "value": round(value, 2)} for name, value in scores.items()]
    dataset = {"type": "custom", "name": "Validation pairs", "split": "validation"}
    return {"task": {"type": "translation"}, "dataset": dataset, "metrics": metrics}


def format_scores(scores: Mapping[str, float]) -> str:
    if not scores:
        return "No scores were measured."
    rows = "".join(f"\n| {SCORE_LABELS[name]} | {value:.2f} |" for name, value in scores.items())
    return (
        "On the validation pairs. They were also used to select the weights, so new text may score a little lower.\n\n"
        f"| score | value |\n| --- | --- |{rows}"
    )


def format_code_block(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in `text`, so that the text cannot close it."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
