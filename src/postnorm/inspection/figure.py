"""An attention map for print."""

import logging
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

logger = logging.getLogger(__name__)

CELL_INCHES = 0.22


def draw_attention_figure(weights: np.ndarray, rows: list[str], columns: list[str], title: str) -> Figure:
    cell = max(CELL_INCHES, 2.5 / max(weights.shape))
    figure = Figure(figsize=(cell * len(columns), cell * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1))
    image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    style: dict[str, Any] = {
        "fontfamily": find_font_families("".join(rows + columns)),
        "fontsize": 10,
        "parse_math": False,
    }
    axes.set_yticks(range(len(rows)), rows, **style)
    axes.set_xticks(range(len(columns)), columns, **style)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    for label, text in zip(axes.get_xticklabels(), columns, strict=True):
        label.set_rotation(90 if len(text) > 1 else 0)
    axes.set_xlabel(title, labelpad=8)
    figure.colorbar(image, axes.inset_axes((1 + 0.5 / len(columns), 0, 0.15 / cell / len(columns), 1)))
    return figure


def find_font_families(text: str) -> list[str]:
    """matplotlib's own font, which has IPA, then whichever installed ones are needed for the other characters."""

    def find_missing_characters(font: FT2Font, characters: set[str]) -> set[str]:
        return {character for character in characters if not font.get_char_index(ord(character))}

    families = ["DejaVu Sans"]
    missing = find_missing_characters(font_manager.get_font(font_manager.findfont(families[0])), set(text))
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(OSError, RuntimeError):  # a bitmap or corrupt font
            font = font_manager.get_font(path)
            if (
                (remaining := find_missing_characters(font, missing)) != missing
                and font.scalable
                and "Last" not in font.family_name
            ):
                font_manager.fontManager.addfont(path)  # its cached list may be older than the font
                families.append(font.family_name)
                missing = remaining
        if not missing:
            break
    if missing:
        logger.warning(f"No installed font has {''.join(sorted(missing))}. Install one, such as Noto Sans CJK.")
    return families
