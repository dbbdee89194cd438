"""Target-language tags."""

import re

TAG = re.compile(r">>([\w-]+)<<")


def prepend_language_tag(language: str, text: str = "") -> str:
    """A multilingual model reads its target language at the start of the source, as OPUS-MT's models do."""
    return f">>{language}<< {text}".rstrip()
