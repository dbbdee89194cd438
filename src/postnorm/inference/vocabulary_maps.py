"""Checking that models can form an ensemble, and converting the first one's token ids to each other one's.

Ids follow token frequencies, so two runs that hold out different pairs can number the same tokens differently.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import PostNormError
from ..text.languages import is_same_language
from .codec import Codec
from .search_config import get_token_ids

if TYPE_CHECKING:
    from .runtime import ModelRuntime


class TokenMaps(NamedTuple):
    source_ids: dict[int, int]  # only the ids that differ
    target_ids: np.ndarray | None  # indexed by the first model's id. None if no id differs.

    def convert_sources(self, sources: list[list[int]]) -> list[list[int]]:
        if not self.source_ids:
            return sources
        return [[self.source_ids.get(token, token) for token in source] for source in sources]


IDENTITY_MAPS = TokenMaps({}, None)


def build_token_maps(first: "ModelRuntime", member: "ModelRuntime", member_number: int) -> TokenMaps:
    """Raises PostNormError if `member` cannot be in an ensemble with `first`."""
    try:
        target_ids = find_changed_ids("target", first.target_codec, member.target_codec)
        source_ids = find_changed_ids("source", first.source_codec, member.source_codec)
        check_settings_match(first, member, target_ids)
    except ValueError as error:
        names = f"{format_member(first, 1)} and {format_member(member, member_number)}"
        raise PostNormError(f"{names} cannot form an ensemble: {error}") from error
    if not target_ids:
        return TokenMaps(source_ids, None)
    return TokenMaps(source_ids, np.array([target_ids.get(token, token) for token in range(first.config.vocab_size)]))


def format_member(member: "ModelRuntime", number: int) -> str:
    return f"model {number}" + (f" ({member.checkpoint.name})" if member.directory else "")


def find_changed_ids(side: str, first_codec: Codec, member_codec: Codec) -> dict[int, int]:
    first_ids, member_ids = first_codec.backend.get_vocab(), member_codec.backend.get_vocab()
    if unshared := sorted(first_ids.keys() ^ member_ids.keys()):
        raise ValueError(
            f"their {side} vocabularies differ. They have {len(first_ids):,} and {len(member_ids):,} tokens, and "
            f"{len(unshared):,} token(s) are in only one, such as {unshared[0]!r}. Train every member with the same "
            "training pairs, validation pairs and vocabulary settings."
        )
    return {index: member_ids[token] for token, index in first_ids.items() if member_ids[token] != index}


def check_settings_match(first: "ModelRuntime", member: "ModelRuntime", target_ids: dict[int, int]) -> None:
    if first.config.vocab_size != member.config.vocab_size:
        raise ValueError(f"their vocab_size is {first.config.vocab_size} and {member.config.vocab_size}")
    for name in ("decoder_start_token_id", "eos_token_id"):
        first_id, member_id = (get_token_ids(one.generation_settings.get(name))[0] for one in (first, member))
        if target_ids.get(first_id, first_id) != member_id:
            raise ValueError(f"their {name} values, {first_id} and {member_id}, are different tokens")
    for name in ("source_lang", "target_lang"):
        first_language, member_language = (getattr(one.config, name) for one in (first, member))
        if first_language and member_language and not is_same_language(first_language, member_language):
            raise ValueError(f"their {name} is {first_language!r} and {member_language!r}")
