"""The card of a trained model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...cards.rendering import BaseModel, build_card, format_code_block
from ...hub import CARD_FILE

logger = logging.getLogger(__name__)

# The arguments that describe a run with no recipe. This is an allowlist because others hold paths and tokens.
PUBLIC_ARGUMENTS = (
    *("batch_tokens", "gradient_accumulation_steps", "optim", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "label_smoothing_factor", "seed"),
)


def write_training_card(
    directory: Path,
    model: Any,
    tokenizer: Any,
    args: Any,
    *,
    step_count: int,
    scores: Mapping[str, float],
    data_description: str | None = None,
    recipe: str | None = None,
    warning: str | None = None,
    license: str | None = None,
    init_from: str | Path | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> None:
    """Write README.md. `revision` and `token` are for reading the card of `init_from`, whose licence is the default."""
    if recipe is None:
        values = args.to_dict()
        recipe = "".join(f"{name}: {values[name]}\n" for name in PUBLIC_ARGUMENTS if name in values)
    base_model = load_base_model(init_from, revision, token) if init_from else None
    provenance = "It was trained with `postnorm`"
    provenance += f", starting from {base_model.format_credit('an earlier model')}." if base_model else "."
    precision = "float32" if args.mixed_precision == "no" else f"{args.mixed_precision} mixed precision"
    card = build_card(
        model,
        tokenizer,
        provenance=provenance + (f"\n\n**{warning}**" if warning else ""),
        data=data_description or "The data was not recorded.",
        recipe=f"{step_count:,} updates in {precision}, with these settings:\n\n{format_code_block(recipe, 'yaml')}",
        scores=scores,
        base_model=base_model,
        license=license,
    )
    card.save(directory / CARD_FILE)


def load_base_model(init_from: str | Path, revision: str | None, token: str | None) -> BaseModel:
    """Training has finished by now, so an unreadable card or a lost connection must not prevent the save."""
    try:
        return BaseModel.load(init_from, revision, token)
    except (OSError, ValueError) as error:
        logger.warning(f"Could not read the card of {init_from}, so its licence was not copied: {error}")
        return BaseModel(None, {}, [])
