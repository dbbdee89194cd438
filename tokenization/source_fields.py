"""Normalizer and pre-tokenizer rules that make each tag of a tab-separated source one token.

They are stored in tokenizer.json, so they apply wherever the tokenizer runs. They leave a text with no tab unchanged,
which lets the targets share the vocabulary.
"""

from collections.abc import Sequence

from tokenizers import Regex, normalizers

from postnorm.text.fields import FIELD_SEPARATOR, TAG_FIELD, TAG_SEPARATORS

TAG_MARKER = "\u241e"  # starts a tag's token, so that the tag N differs from the letter N
BOUNDARIES = FIELD_SEPARATOR + TAG_MARKER


def build_field_normalizers(source_fields: Sequence[str] | None) -> list[normalizers.Normalizer]:
    """Steps that turn "ház<tab>N;PL" into "ház␞N␞PL". A field of text starts with FIELD_SEPARATOR instead."""
    if not source_fields:
        return []
    steps: list[normalizers.Normalizer] = [normalizers.Replace(Regex(" ?\t ?"), FIELD_SEPARATOR)]
    field_text = f"[^{BOUNDARIES}]*+"
    # \G continues from the previous match, and \K leaves out of the match what precedes it.
    next_separator = rf"[^{BOUNDARIES}{TAG_SEPARATORS}]*+\K[{TAG_SEPARATORS}]+"
    for index in reversed(range(len(source_fields))):  # from the last, as each step replaces a field separator
        if source_fields[index] != TAG_FIELD:
            continue
        if index:
            first_match = rf"\A{field_text}(?:{FIELD_SEPARATOR}{field_text}){{{index - 1}}}\K{FIELD_SEPARATOR}"
        else:
            first_match = rf"\A(?={field_text}[{BOUNDARIES}]){next_separator}"
        steps.append(normalizers.Replace(Regex(rf"{first_match}|\G(?!\A){next_separator}"), TAG_MARKER))
    return steps


def build_tag_pattern(source_fields: Sequence[str]) -> str:
    """Matches a tag or a field separator in normalized text. A tag at the very start has no marker."""
    leading_tag = rf"\A[^{BOUNDARIES}]++(?=[{BOUNDARIES}])|" if source_fields[0] == TAG_FIELD else ""
    return rf"{leading_tag}{TAG_MARKER}[^{BOUNDARIES}]*|{FIELD_SEPARATOR}"
