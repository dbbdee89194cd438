"""Added tokens match anywhere in a text, and typed control tokens do not."""

import pytest
from helpers import EOS
from transformers import AutoTokenizer

from postnorm import train_tokenizer

TEXTS = ["(xyz)", "a xyz b", "xyz", "xyz a", "axyzb", "a <sep>b (<sep>)", "<sep> a", "a[*]b"]


@pytest.fixture(params=["subwords", "characters", "words"])
def tokenizers(request, tmp_path):
    """A tokenizer with added tokens, and the same after a reload."""
    tokenizer = train_tokenizer(["a b ( ) <eos> x"] * 2, kind=request.param)
    tokenizer.add_tokens(["xyz"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<sep>"]})
    tokenizer.add_tokens(["[*]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    return tokenizer, AutoTokenizer.from_pretrained(tmp_path)


def test_each_occurrence_is_one_token_and_the_text_is_restored(tokenizers):
    for tokenizer in tokenizers:
        for text in TEXTS:
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            for token in ("xyz", "<sep>", "[*]"):
                assert ids.count(tokenizer.convert_tokens_to_ids(token)) == text.count(token)
            decoded = tokenizer.decode(ids)
            assert decoded == text if tokenizer.is_subwords else decoded.replace(" ", "") == text.replace(" ", "")


def test_added_special_tokens_are_skipped_on_request(tokenizers):
    for tokenizer in tokenizers:
        decoded = tokenizer.decode(tokenizer("a<sep>xyz[*]")["input_ids"], skip_special_tokens=True)
        assert decoded.replace(" ", "") == "axyz"


def test_a_typed_end_token_is_still_text(tokenizers):
    for tokenizer in tokenizers:
        assert tokenizer("a <eos> <sep> b")["input_ids"].count(EOS) == 1
