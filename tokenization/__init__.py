"""Building vocabularies, and the tokenizer that applies them."""

from transformers import AutoTokenizer

from postnorm.modeling.configuration_postnorm import PostNormConfig

from .language_tags import get_tag_languages
from .tokenization_postnorm import PostNormTokenizer
from .vocabulary import KINDS, extend_tokenizer, train_tokenizer

__all__ = ["KINDS", "PostNormTokenizer", "extend_tokenizer", "get_tag_languages", "train_tokenizer"]

AutoTokenizer.register(PostNormConfig, PostNormTokenizer, exist_ok=True)
