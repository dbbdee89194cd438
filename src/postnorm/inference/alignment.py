"""Word alignments, from cross-attention."""

import unicodedata
from dataclasses import dataclass

import torch

from ..modeling import PostNormForConditionalGeneration
from ..text.words import is_word_character
from ..tokenization import PostNormTokenizer


@dataclass(frozen=True)
class Alignment:
    source: list[str]
    target: list[str]
    links: list[tuple[int, int]]  # (source word, target word): one for each target word


def align_words(
    model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, source_ids: list[int], target_ids: list[int]
) -> Alignment:
    """Link each target word to the source word that the decoder attended to most, over all layers and heads."""
    source, labels = (torch.tensor([ids], device=model.device) for ids in (source_ids, target_ids))
    with torch.inference_mode():
        layers = model(source, labels=labels, loss_only=True, output_attentions=True).cross_attentions
    weights = torch.cat(layers).float().mean((0, 1))  # [target tokens, source tokens]
    source_words, target_words = group_words(tokenizer.source, source_ids), group_words(tokenizer.target, target_ids)
    by_word = torch.stack([weights[:, positions].sum(1) for _, positions in source_words], dim=1)
    links = [(int(by_word[positions].sum(0).argmax()), index) for index, (_, positions) in enumerate(target_words)]
    return Alignment([word for word, _ in source_words], [word for word, _ in target_words], links)


def group_words(tokenizer: PostNormTokenizer, ids: list[int]) -> list[tuple[str, list[int]]]:
    """Each word, and the positions of its tokens. Only subwords of a spaced script are joined into larger words."""
    groups: list[list[int]] = []
    previous = " "
    for position, token in enumerate(tokenizer.get_display_tokens(ids)):
        if ids[position] == tokenizer.eos_token_id:
            break
        if tokenizer.is_subwords and token.startswith("<0x"):  # a byte of a rare character
            token = "x"
        continues_word = tokenizer.is_subwords and is_word_character(previous[-1]) and is_word_character(token[0])
        if groups and (continues_word or unicodedata.category(token[0]).startswith("M")):
            groups[-1].append(position)
        else:
            groups.append([position])
        previous = token if not unicodedata.category(token[-1]).startswith("M") else "x"
    decoded = [(tokenizer.decode([ids[position] for position in group]).strip(), group) for group in groups]
    return [(word, group) for word, group in decoded if word]
