"""One translation with the model's intermediate values, as a page or a figure."""

import base64
import html
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import PostNormError
from ..files import write_atomically
from ..inference.translator import Translator
from ..pages import render_page
from .shapes import ATTENTIONS, MAX_TOKENS, Trace, check_index, get_token_labels, trace_ids

ALTERNATIVE_COUNT = 3
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


@dataclass(frozen=True)
class Choice:
    token: str
    probability: float
    alternatives: list[tuple[str, float]]


@dataclass(frozen=True, repr=False)
class Report:
    """In a notebook, this displays as the page."""

    text: str
    translation: str
    choices: list[Choice]
    trace: Trace

    def weights(self, attention: str) -> Tensor:
        """[layers, heads, queries, keys] of the "encoder", "decoder" or "cross" attention."""
        return torch.cat(self.trace.layers("softmax", attention)).float().cpu()

    def get_labels(self, attention: str) -> tuple[list[str], list[str]]:
        """A row of cross-attention is named for the token that it helps to write, as alignments are."""
        rows, columns = self.trace.get_labels(attention)
        return [choice.token for choice in self.choices] if attention == "cross" else rows, columns

    def render_html(self) -> str:
        positions = max((step.value for step in self.trace.steps if step.name == "positions"), key=len)
        data = {
            "text": self.text,
            "translation": self.translation,
            "choices": [vars(choice) for choice in self.choices],
            "attention": {
                kind: encode_tensor(self.weights(kind)) | {"labels": self.get_labels(kind)} for kind in ATTENTIONS
            },
            "positions": encode_tensor(positions),
            "trace": self.trace.format_shapes(),
        }
        return render_page(files(__package__) / "page.html", data)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.render_html())}"></iframe>'

    def figure(self, attention: str = "cross", layer: int = -1, head: int | None = None) -> Any:
        """A matplotlib figure of one head or, by default, of the mean of a layer's heads."""
        from .figure import draw_attention_figure

        layers = self.weights(attention)
        heads = layers[check_index("layer", layer, len(layers))]
        matrix = heads.mean(0) if head is None else heads[check_index("head", head, len(heads))]
        head_label = "mean of heads" if head is None else f"head {head % len(heads)}"
        title = f"{attention.capitalize()} attention, layer {layer % len(layers)}, {head_label}"
        return draw_attention_figure(matrix.numpy(), *self.get_labels(attention), title)

    def save(self, path: str | Path, **figure_options: Any) -> None:
        """Write the page to a .html file, or the figure to a .png, .pdf or .svg."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in (".html", ".htm", *FIGURE_SUFFIXES) or not path.parent.is_dir():
            raise PostNormError(
                f"{path} must end in .html, {', '.join(FIGURE_SUFFIXES)}, and be in a directory that exists"
            )
        with write_atomically(path) as temporary_path:
            if suffix in FIGURE_SUFFIXES:
                self.figure(**figure_options).savefig(temporary_path, format=suffix[1:], dpi=200, bbox_inches="tight")
            else:
                temporary_path.write_text(self.render_html(), encoding="utf-8")


def inspect(
    model: str | Path | Translator, text: str, target: str | None = None, *, num_beams: int | None = None
) -> Report:
    """Translate `text`, or follow the given `target`, and record the model's intermediate values."""
    translator = Translator.resolve(model)
    vocabulary = translator.tokenizer.target
    source_ids, target_ids = translator.get_token_ids(text, target, num_beams, MAX_TOKENS)
    trace = trace_ids(translator, [source_ids], [target_ids])

    choices = []
    for token, probabilities in zip(target_ids, trace.steps[-1].value[0], strict=True):
        top_ids = probabilities.topk(ALTERNATIVE_COUNT + 1).indices.tolist()
        ids = [token, *[other for other in top_ids if other != token][:ALTERNATIVE_COUNT]]
        chosen, *others = zip(get_token_labels(vocabulary, ids), probabilities[ids].tolist(), strict=True)
        choices.append(Choice(*chosen, others))
    return Report(text, vocabulary.decode(target_ids, skip_special_tokens=True), choices, trace)


def encode_tensor(tensor: Tensor) -> dict[str, Any]:
    values = tensor.float().cpu().numpy().astype("<f4")
    return {"shape": values.shape, "float32": base64.b64encode(values.tobytes()).decode()}
