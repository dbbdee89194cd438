"""Target-language tags as tokens of the source vocabulary."""

from tokenizers import AddedToken

from postnorm.text.tags import TAG, prepend_language_tag

from .tokenization_postnorm import PostNormTokenizer


def get_tag_languages(tokenizer: PostNormTokenizer) -> list[str]:
    return sorted(match[1] for token in tokenizer.get_added_vocab() if (match := TAG.fullmatch(token)))


def add_language_tags(tokenizer: PostNormTokenizer, languages: list[str]) -> None:
    """Add each language's tag as one source token, which includes the space after it."""
    tags = [prepend_language_tag(language) for language in languages if language not in get_tag_languages(tokenizer)]
    tokenizer.add_tokens([AddedToken(tag, rstrip=True, normalized=False) for tag in tags])
