"""The tokenizer class. It is saved with each model as remote code, so it imports nothing from postnorm."""

import unicodedata
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from transformers import TokenizersBackend

TARGET_FILE = "target_tokenizer.json"
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}


class PostNormTokenizer(TokenizersBackend):
    """One joint vocabulary, or one for each side.

    With two, `text=`, `len()`, `get_vocab()`, `convert_*()` and `add_tokens()` mean the source's, while
    `text_target=` and `decode()` mean the target's. `source` and `target` are plain tokenizers of one side each.
    """

    _auto_class = "AutoTokenizer"
    vocab_files_names = {"tokenizer_file": "tokenizer.json", "target_tokenizer_file": TARGET_FILE}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(
        self, target_tokenizer_object: Tokenizer | None = None, target_tokenizer_file: str | None = None, **kwargs: Any
    ) -> None:
        # split_special_tokens: "<eos>" typed in a text is text.
        super().__init__(**(SPECIAL_TOKENS | {"split_special_tokens": True, "model_max_length": 1024} | kwargs))
        # A repository can still hold the file of an earlier tokenizer that had two vocabularies.
        if target_tokenizer_file is not None and kwargs.get("separate_vocabularies") is not False:
            target_tokenizer_object = Tokenizer.from_file(target_tokenizer_file)
        self._target = None if target_tokenizer_object is None else self.replace_backends(target_tokenizer_object)
        if kwargs.get("separate_vocabularies") and self._target is None:
            raise ValueError(f"this tokenizer has two vocabularies, but {TARGET_FILE} is missing")
        self.init_kwargs["separate_vocabularies"] = self._target is not None

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Load tokenizer.json whole. For a subclass, transformers would rebuild it from the vocabulary alone."""
        return kwargs

    def replace_backends(self, source: Tokenizer, target: Tokenizer | None = None) -> "PostNormTokenizer":
        """A tokenizer with this one's special tokens and limit, around other vocabularies."""
        settings = {name: getattr(self, name) for name in (*SPECIAL_TOKENS, "model_max_length")}
        extra_tokens = [str(token) for token in self.extra_special_tokens if source.token_to_id(str(token)) is not None]
        return type(self)(
            tokenizer_object=source, target_tokenizer_object=target, extra_special_tokens=extra_tokens, **settings
        )

    @property
    def is_joint(self) -> bool:
        return self._target is None

    @property
    def is_subwords(self) -> bool:
        return not isinstance(self.backend_tokenizer.model, models.WordLevel)

    def get_display_tokens(self, ids: list[int]) -> list[str]:
        """Tokens with a space where a word begins, also in a SentencePiece vocabulary, which writes that as "▁"."""
        splitter = self.backend_tokenizer.pre_tokenizer
        uses_marker = splitter is not None and splitter.pre_tokenize_str("a b")[-1][0].endswith("▁b")
        tokens = [token or self.unk_token for token in self.convert_ids_to_tokens(ids)]
        return [token.replace("▁", " ") for token in tokens] if uses_marker else tokens

    @property
    def source(self) -> "PostNormTokenizer":
        return self if self._target is None else self.replace_backends(self.backend_tokenizer)

    @property
    def target(self) -> "PostNormTokenizer":
        return self if self._target is None else self._target

    def __call__(
        self, text: Any = None, text_pair: Any = None, text_target: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self._target is None or text_target is None:
            return super().__call__(text, text_pair, text_target, *args, **kwargs)
        self._target.model_max_length, self._target.padding_side = self.model_max_length, self.padding_side
        targets = self._target(None, None, text_target, *args, **kwargs)
        if text is None:
            return targets
        encodings = super().__call__(text, text_pair, None, *args, **kwargs)
        encodings["labels"] = targets["input_ids"]
        return encodings

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        """Make the tokens match anywhere in a text.

        `split_special_tokens` stops the backend from matching any of its special tokens, so only the four control
        tokens are special there. The others are special in this class, where `_decode` skips them.
        """
        control_tokens = {str(getattr(self, name)) for name in SPECIAL_TOKENS}
        backend_tokens = []
        for token in new_tokens:
            token = AddedToken(token) if isinstance(token, str) else token
            if str(token) in control_tokens:
                token = AddedToken(str(token), normalized=False, special=True)
            elif special_tokens or token.special:
                if str(token) not in self.all_special_tokens:
                    self._extra_special_tokens.append(str(token))
                options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
                token = AddedToken(str(token), normalized=True, **options)
            backend_tokens.append(token)
        omit_prefix_space(self.backend_tokenizer, [str(token) for token in backend_tokens if token.normalized])
        return super()._add_tokens(backend_tokens)

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, *args: Any, **kwargs: Any) -> str:
        if self._target is not None:
            return self._target._decode(token_ids, skip_special_tokens, *args, **kwargs)
        if isinstance(token_ids, list):
            skipped_ids = set(self.all_special_ids) if skip_special_tokens else set()
            # Labels and Trainer's predictions are padded with -100.
            token_ids = [token for token in token_ids if token >= 0 and token not in skipped_ids]
        return unicodedata.normalize("NFC", super()._decode(token_ids, skip_special_tokens, *args, **kwargs))

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """transformers' `push_to_hub`. With `private=True` it refuses a repository that is public."""
        require_private_repository(repo_id, options)
        return super().push_to_hub(repo_id, **options)

    def save_pretrained(self, save_directory: str | Path, *args: Any, **options: Any) -> Any:
        if options.get("push_to_hub"):
            require_private_repository(options.get("repo_id") or Path(save_directory).name, options)
        return super().save_pretrained(save_directory, *args, **options)

    def _save_pretrained(
        self,
        save_directory: str,
        file_names: tuple[str, ...],
        legacy_format: bool | None = None,
        filename_prefix: str | None = None,
    ) -> tuple[str, ...]:
        saved = super()._save_pretrained(save_directory, file_names, legacy_format, filename_prefix)
        path = Path(save_directory, f"{filename_prefix}-{TARGET_FILE}" if filename_prefix else TARGET_FILE)
        if self._target is None:
            path.unlink(missing_ok=True)  # one left by an earlier save would be loaded as this tokenizer's
            return saved
        self._target.backend_tokenizer.save(str(path))
        return (*saved, str(path))


def omit_prefix_space(backend: Tokenizer, tokens: list[str]) -> None:
    """Do not prepend a space to a text that starts with one of `tokens`.

    The backend also applies its normalizer to each added token. With the space that a subword vocabulary prepends,
    a token would match only at the start of a word.
    """
    if not tokens or not isinstance(backend.normalizer, normalizers.Sequence):
        return
    steps = [backend.normalizer[index] for index in range(len(backend.normalizer))]
    if any(isinstance(step, normalizers.Prepend) for step in steps):
        texts = [unicodedata.normalize("NFC", token) for token in tokens]
        alternatives = "|".join("".join(f"\\x{{{ord(character):x}}}" for character in text) for text in texts)
        step = normalizers.Replace(Regex(rf"\A (?={alternatives})"), "")
        if step.__getstate__() not in [other.__getstate__() for other in steps]:
            backend.normalizer = normalizers.Sequence([*steps, step])


def require_private_repository(repo_id: str, options: dict[str, Any]) -> None:
    """transformers ignores `private=True` when the repository exists. A copy of this is in modeling/pushing.py."""
    if options.get("private"):
        api = HfApi(token=options.get("token"))
        if not api.repo_info(api.create_repo(repo_id, private=True, exist_ok=True).repo_id).private:
            raise ValueError(f"private=True, but {repo_id} exists and is public. Nothing was uploaded.")
