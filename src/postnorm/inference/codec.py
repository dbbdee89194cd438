"""Text to token ids and back, directly on the tokenizers library: transformers' wrapper is slow and not thread-safe."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models

from ..text.lines import normalize_text
from ..text.tags import TAG

MAX_TOKEN_CHARACTERS = 64  # bounds the prefix of an overlong text that is tokenized to show that it exceeds the limit


class Codec:
    """The vocabulary of one side, from the contents of a tokenizer.json."""

    def __init__(self, tokenizer_json: str, unk_token: str) -> None:
        self.backend = Tokenizer.from_str(tokenizer_json)
        self.backend.encode_special_tokens = True  # "<eos>" in a text is text
        self.backend.no_padding()
        self.backend.no_truncation()
        self.unk_token = unk_token
        self.unk_token_id: Any = self.backend.token_to_id(unk_token)  # None if the vocabulary has no such token
        self.is_subwords = not isinstance(self.backend.model, models.WordLevel)
        added_tokens = self.backend.get_added_tokens_decoder().values()
        self.languages = sorted(match[1] for token in added_tokens if (match := TAG.fullmatch(token.content)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild through __init__, since a pickled Tokenizer loses encode_special_tokens."""
        return Codec, (self.backend.to_str(), self.unk_token)

    def encode(
        self, texts: list[str], max_length: int, build_error: Callable[[str, str], Exception]
    ) -> list[list[int]]:
        """Raises `build_error(text, problem)` for a text of more than `max_length` tokens."""
        prefix_length = max(MAX_TOKEN_CHARACTERS * max_length, 2**16)
        encoded = [row.ids for row in self.backend.encode_batch_fast([text[:prefix_length] for text in texts])]
        for index, text in enumerate(texts):
            is_prefix = len(text) > prefix_length
            if is_prefix and len(encoded[index]) <= max_length:
                encoded[index] = self.backend.encode(text).ids
            if len(encoded[index]) > max_length:
                raise build_error(
                    text,
                    f"has {'at least ' * is_prefix}{len(encoded[index])} tokens, and the limit "
                    f"is {max_length}. Split it, or raise the limit with --max_length.",
                )
        return encoded

    def encode_fragment(self, text: str) -> list[int]:
        """The tokens of a part of a text, without <eos>."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def count_tokens(self, text: str) -> int:
        return len(self.encode_fragment(text))

    @cached_property
    def unknown_token_ids(self) -> frozenset[int]:
        """<unk>, and the bytes that spell a character outside the vocabulary."""
        byte_ids = (self.backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return frozenset(token for token in (self.unk_token_id, *byte_ids) if token is not None)

    @cached_property
    def letter_case(self) -> str:
        """Returns "lower" or "upper" if the vocabulary has letters of only that case, and otherwise "mixed"."""
        added_tokens = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        tokens = (token for token in self.backend.get_vocab() if token not in added_tokens)
        text = "".join(token for token in tokens if not token.startswith("<0x"))
        return "lower" if text.islower() else "upper" if text.isupper() else "mixed"

    def decode(self, rows: list[list[int]]) -> list[str]:
        return [normalize_text(text) for text in self.backend.decode_batch(rows, skip_special_tokens=True)]
