"""The shape trace: each step of a forward pass, and one head's scores in full."""

import unicodedata
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ..data.soundmarks import SOUNDMARKS
from ..errors import PostNormError
from ..inference.translator import Translator
from ..modeling import PostNormConfig, PostNormForConditionalGeneration
from ..text.words import is_word_character
from ..tokenization import PostNormTokenizer, train_tokenizer
from .capture import Step, capture

ATTENTIONS = {
    "encoder": ("encoder", "self_attention"),
    "decoder": ("decoder", "self_attention"),
    "cross": ("decoder", "cross_attention"),
}
MAX_TOKENS = 200  # on either side: all the attention weights are kept, and they grow with the square


@dataclass(frozen=True, repr=False)
class Trace:
    steps: list[Step]
    source_tokens: list[str]  # of the batch's first pair
    target_tokens: list[str]  # as the decoder reads them, from <bos>

    def layers(self, name: str, attention: str) -> list[Tensor]:
        """A step such as "Q", "scores" or "softmax", in each layer of the "encoder", "decoder" or "cross" attention."""
        if attention not in ATTENTIONS:
            raise PostNormError(f"attention must be one of {', '.join(ATTENTIONS)}, not {attention!r}")
        expected_key = (*ATTENTIONS[attention], name)
        return [step.value for step in self.steps if (step.stack, step.sublayer, step.name) == expected_key]

    def get_labels(self, attention: str) -> tuple[list[str], list[str]]:
        """The labels of an attention's rows (the queries) and columns (the keys)."""
        rows = self.source_tokens if attention == "encoder" else self.target_tokens
        return rows, self.target_tokens if attention == "decoder" else self.source_tokens

    def format_shapes(self, all_layers: bool = False) -> str:
        lines = []
        selected_steps = [step for step in self.steps if all_layers or not step.layer]
        for (stack, layer, sublayer), steps in groupby(
            selected_steps, lambda step: (step.stack, step.layer, step.sublayer)
        ):
            lines.append(stack if layer is None else f"{stack} layer {layer}: {sublayer.replace('_', '-')}")
            for step in steps:
                # A mask has size 1 along the axes that share it.
                sizes = zip(step.axes, step.value.shape, strict=True)
                axes = ["all" if size == 1 and step.name == "mask" else axis for axis, size in sizes]
                lines.append(f"  {step.name:<23}{list(step.value.shape)!s:<20}{', '.join(axes)}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.format_shapes()

    def matrices(self, attention: str = "decoder", layer: int = 0, head: int = 0) -> str:
        """One head's scores for the first pair: before the mask, after it, and after softmax."""
        rows, columns = self.get_labels(attention)
        titles = {"scores": "QKᵀ/√d_k", "masked scores": "after the mask", "softmax": "after softmax"}
        tables = []
        for name, title in titles.items():
            layers = self.layers(name, attention)
            heads = layers[check_index("layer", layer, len(layers))][0]
            matrix = heads[check_index("head", head, len(heads))].tolist()
            cells = [[f"{value:.2f}" if value > -1e4 else f"{value:.0e}" for value in row] for row in matrix]
            body = [[label, *row] for label, row in zip(rows, cells, strict=True)]
            tables.append(
                f"{attention} attention, layer {layer}, head {head}: {title}\n{format_table([['', *columns], *body])}"
            )
        return "\n\n".join(tables)


def trace(model: str | Path | Translator | None = None, text: str | None = None, target: str | None = None) -> Trace:
    """Run a forward pass and keep every step. Print the result for its shapes.

    `model` defaults to an untrained `base`, `text` to a batch of 2 sources of 4 tokens, and `target` to the model's
    translation of `text`.
    """
    translator = build_untrained_translator() if model is None else Translator.resolve(model)
    tokenizer, config = translator.tokenizer, translator.model.config
    if text is None:
        if target is not None:
            raise PostNormError("a target needs a text")
        sources, targets = (build_sample_ids(side, config.eos_token_id) for side in (tokenizer, tokenizer.target))
    elif target is None and model is None:
        raise PostNormError("an untrained model cannot translate: give a target too, or name a model")
    else:
        sources, targets = ([ids] for ids in translator.get_token_ids(text, target, limit=MAX_TOKENS))
    return trace_ids(translator, sources, targets)


def trace_ids(translator: Translator, sources: list[list[int]], targets: list[list[int]]) -> Trace:
    model, tokenizer = translator.model, translator.tokenizer
    source = torch.tensor(sources, device=model.device)
    decoder_ids = model.prepare_decoder_input_ids_from_labels(torch.tensor(targets, device=model.device))
    steps = capture(model, source, decoder_ids)
    return Trace(
        steps, get_token_labels(tokenizer, sources[0]), get_token_labels(tokenizer.target, decoder_ids[0].tolist())
    )


def build_untrained_translator() -> Translator:
    tokenizer = train_tokenizer(SOUNDMARKS.values(), SOUNDMARKS, kind="words", joint=False)
    config = PostNormConfig.from_preset("base", source_vocab_size=len(tokenizer), vocab_size=len(tokenizer.target))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Translator(PostNormForConditionalGeneration(config), tokenizer)


def build_sample_ids(tokenizer: PostNormTokenizer, eos: int) -> list[list[int]]:
    """Two rows of three ordinary tokens and <eos>."""
    word_ids = sorted(index for token, index in tokenizer.get_vocab().items() if token[0].isalpha())
    ids = ((word_ids or [tokenizer.unk_token_id]) * 6)[:6]
    return [[*ids[:3], eos], [*ids[3:], eos]]


def get_token_labels(tokenizer: PostNormTokenizer, ids: list[int]) -> list[str]:
    """Display labels for tokens: "·" before a piece that continues a word, "␣" for a space on its own, a dotted circle
    under a lone accent, and escapes for control codes.
    """
    labels = []
    for token in tokenizer.get_display_tokens(ids):
        label = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in token)
        if unicodedata.category(label[0]).startswith("M"):
            label = "◌" + label
        elif tokenizer.is_subwords and is_word_character(label[0]):
            label = "·" + label
        labels.append(label.strip() or "␣")
    return labels


def check_index(name: str, index: int, count: int) -> int:
    if not -count <= index < count:
        raise PostNormError(f"{name} must be from 0 to {count - 1}, not {index}")
    return index


def format_table(rows: list[list[str]]) -> str:
    """Right-aligned columns, counting Chinese characters as two cells wide and accents as none."""

    def measure_width(text: str) -> int:
        return sum(
            2 if unicodedata.east_asian_width(character) in "WF" else unicodedata.category(character) != "Mn"
            for character in text
        )

    widths = [2 + max(map(measure_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "".join(" " * (width - measure_width(cell)) + cell for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
