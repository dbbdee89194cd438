"""A search by generate(): the reference for our search, and the backend for the settings that only generate() has."""

from typing import Any

import torch

from ..errors import PostNormError, wrap_value_errors
from ..modeling import PostNormForConditionalGeneration
from ..modeling.pipeline_postnorm import convert_stop_strings
from .batch import Hypothesis, Sentence
from .search_config import SearchConfig, find_unsupported_options

CALLBACK_OPTIONS = {"logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria"}


@torch.inference_mode()
def search_with_generate(
    model: PostNormForConditionalGeneration, target_tokenizer: Any, config: SearchConfig, sentences: list[Sentence]
) -> None:
    """One call for each sentence, since each has its own output limit. `stop_strings` needs `target_tokenizer`."""
    known_options = vars(model.generation_config).keys() | CALLBACK_OPTIONS
    if unknown_options := config.unsupported_options.keys() - known_options:
        raise PostNormError(f"{min(unknown_options)} is neither an option of translate nor a generation setting")
    options = {
        "num_beams": config.num_beams,
        "num_return_sequences": config.num_beams,
        "decoder_start_token_id": config.decoder_start_token_id,
        "eos_token_id": config.eos_token_id,
        "forced_eos_token_id": config.forced_eos_token_id,
        "suppress_tokens": config.suppress_tokens.tolist() or None,
        "renormalize_logits": config.renormalize_logits,
        "max_new_tokens": None,
        "return_dict_in_generate": True,
        "output_scores": config.num_beams > 1,
        "output_logits": config.num_beams == 1,
    }
    if config.num_beams > 1:  # generate() warns about these in greedy search
        options |= {"length_penalty": config.length_penalty, "early_stopping": config.early_stopping}
    # A keyword may have disabled a setting that the model's generation config enables.
    options = dict.fromkeys(find_unsupported_options(model.generation_config.to_diff_dict())) | options
    options |= config.unsupported_options | convert_stop_strings(config.unsupported_options, target_tokenizer)
    for sentence in sentences:
        input_ids = torch.tensor([sentence.source], device=model.device)
        with wrap_value_errors():
            outputs = model.generate(input_ids, max_length=sentence.limit + 1, **options)
        sentence.finished = get_hypotheses(model, config, outputs)


def get_hypotheses(model: PostNormForConditionalGeneration, config: SearchConfig, outputs: Any) -> list[Hypothesis]:
    if config.num_beams == 1:
        log_probs = model.compute_transition_scores(outputs.sequences, outputs.logits, normalize_logits=True)[0]
        score = log_probs.sum().item() / len(log_probs) ** config.length_penalty
        return [Hypothesis(score, outputs.sequences[0, 1:].tolist())]
    lengths = (outputs.beam_indices >= 0).sum(1).tolist()
    rows = zip(outputs.sequences_scores.tolist(), outputs.sequences.tolist(), lengths, strict=True)
    return [Hypothesis(score, tokens[1 : 1 + length]) for score, tokens, length in rows]
