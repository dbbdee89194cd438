import unicodedata

import pyarrow
import pytest
from helpers import EOS, UNK
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from postnorm import train_tokenizer
from postnorm.data.encoding import encode_texts
from postnorm.text.fields import parse_source_line
from postnorm.text.lines import normalize_text
from postnorm.tokenization import KINDS, extend_tokenizer

every_kind = pytest.mark.parametrize("kind", KINDS)
ASCII = ["a cat sat on a mat", "the cat and the dog", "type it here"] * 2
SUBWORDS = train_tokenizer(ASCII)


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer(text_target=text)["input_ids"], skip_special_tokens=True)


@every_kind
def test_special_tokens_come_first_and_a_text_ends_in_eos(kind, tmp_path):
    tokenizer = reloaded(train_tokenizer(ASCII, kind=kind), tmp_path)
    assert tokenizer.convert_ids_to_tokens([0, 1, 2, 3]) == ["<pad>", "<bos>", "<eos>", "<unk>"]
    batch = tokenizer(["a cat", "a"], text_target=["the dog", "it"], padding=True)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert batch["input_ids"][0][-1] == batch["labels"][0][-1] == EOS
    assert batch["input_ids"][1][-1] == batch["attention_mask"][1][-1] == 0


def test_whole_tokens_are_numbered_by_falling_frequency():
    tokenizer = train_tokenizer(["c b a b", "b a"], kind="words")
    assert tokenizer("b a c z")["input_ids"] == [4, 5, 6, UNK, EOS]


@every_kind
def test_scripts_and_signs_round_trip(kind, tmp_path):
    texts = [
        "我用 GPU 训练",
        "好，吗？",
        "tʰ ɑ̃",
        "👩\u200d🎨 ی\u200dک",
        "한국어 tiếng",
        "a ▁b ##c <0x41>",
        "it 's . ²ﬁ",
    ]
    tokenizer = reloaded(train_tokenizer(texts * 3, kind=kind), tmp_path)
    assert [round_trip(tokenizer, text) for text in texts] == texts


@given(st.text(st.characters(codec="utf-8")))
def test_subwords_spell_any_text(text):
    text = unicodedata.normalize("NFC", text)
    assert round_trip(SUBWORDS, text) == text


@pytest.mark.parametrize(("kind", "unknown"), [("subwords", 0), ("words", 1), ("characters", 3)])
def test_unseen_text_is_spelt_or_unknown(kind, unknown):
    tokenizer = train_tokenizer(ASCII, kind=kind)
    assert tokenizer("café😀")["input_ids"].count(UNK) == unknown
    assert (round_trip(tokenizer, "café😀") == "café😀") == (unknown == 0)


@every_kind
def test_composed_and_decomposed_accents_are_one_text(kind):
    tokenizer = train_tokenizer(["café crème"] * 2, kind=kind)
    assert tokenizer("cafe\u0301")["input_ids"] == tokenizer("café")["input_ids"]


@every_kind
@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize("joint", [False, True])
def test_a_typed_control_token_is_text(kind, seen, joint, tmp_path):
    text = "type <eos> here <pad>"
    corpus = ASCII + [text] * 5 * seen
    fresh = train_tokenizer(corpus, corpus, kind=kind, joint=joint)
    for tokenizer in (fresh, reloaded(fresh, tmp_path)):
        for ids in tokenizer(text, text_target=text)["input_ids"], tokenizer(text_target=text)["input_ids"]:
            assert [token for token in ids if token < UNK] == [EOS] == ids[-1:]
        if seen:
            assert round_trip(tokenizer, text) == text


@every_kind
def test_the_size_is_a_ceiling(kind):
    assert len(train_tokenizer(ASCII, kind=kind, vocab_size=50000)) < 400
    many = [f"{chr(0x4E00 + number)} x" for number in range(500)]
    assert len(train_tokenizer(many, kind=kind, vocab_size=300)) == 300


def test_training_twice_gives_the_same_subwords():
    texts = [f"{chr(0x4E00 + number)}{chr(0x4E00 + number % 7)} ab{number % 13}" for number in range(400)]
    for size in (350, 800):
        first, second = (train_tokenizer(texts, vocab_size=size).backend_tokenizer.to_str() for _ in range(2))
        assert first == second


def test_separate_vocabularies_survive_two_saves(tmp_path):
    fresh = train_tokenizer(["cat", "act"], ["K AE T", "AE K T S"], kind="characters", target_kind="words")
    tokenizer = reloaded(reloaded(fresh, tmp_path / "first"), tmp_path / "second")
    batch = tokenizer("cat", text_target="K AE T")
    assert batch == fresh("cat", text_target="K AE T")
    assert (len(tokenizer), len(tokenizer.target)) == (7, 8)
    assert tokenizer.decode([1, *batch["labels"], -100], skip_special_tokens=True) == "K AE T"
    assert tokenizer.source.decode(batch["input_ids"], skip_special_tokens=True) == "cat"
    assert str(tmp_path) not in (tmp_path / "second/tokenizer_config.json").read_text()

    (tmp_path / "second/target_tokenizer.json").unlink()
    with pytest.raises(ValueError, match="target_tokenizer.json"):
        AutoTokenizer.from_pretrained(tmp_path / "second")
    assert reloaded(SUBWORDS, tmp_path / "first").is_joint


@every_kind
@pytest.mark.parametrize("joint", [False, True])
def test_extending_adds_symbols_and_keeps_every_id(kind, joint, tmp_path):
    old = train_tokenizer(ASCII, ASCII, kind=kind, joint=joint)
    new = reloaded(extend_tokenizer(old, ["ж"], ["щ <eos>"]), tmp_path)
    assert new(ASCII, text_target=ASCII) == old(ASCII, text_target=ASCII)
    assert "ж" in new.get_vocab()
    assert round_trip(new, "щ <eos>") == "щ <eos>"


@every_kind
@given(st.lists(st.text("ac t,<eos>é\u0301你7", min_size=1).map(normalize_text).filter(bool), max_size=5))
def test_a_corpus_gets_the_ids_that_the_tokenizer_gives(kind, texts):
    tokenizer = train_tokenizer(ASCII, kind=kind)
    ids = encode_texts(tokenizer.backend_tokenizer, pyarrow.array(texts, pyarrow.string()))
    assert ids.to_pylist() == [tokenizer(text)["input_ids"] for text in texts]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "letters"}, "kind"), ({"vocab_size": 100}, "vocab_size"), ({"joint": False}, "targets")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        train_tokenizer(ASCII, **options)


@pytest.mark.parametrize(
    ("kind", "source_fields", "source", "expected"),
    [
        ("characters", ["text", "tags"], "a N\tN;PL", ["a", " ", "N", "␞N", "␞PL"]),
        ("characters", ["tags", "text"], "V|Case=Nom\ta;b", ["V", "␞Case=Nom", "␉", "a", ";", "b"]),
        ("characters", ["text", "tags", "tags", "text"], "a\tN PL\tX\tb,", ["a", "␞N", "␞PL", "␞X", "␉", "b", ","]),
        ("words", ["text", "tags"], "ab c\tN;PL", ["ab", "c", "␞N", "␞PL"]),
        ("subwords", ["text", "tags"], "a.\tTENSE:PAST", [" a", ".", "␞TENSE:PAST"]),
    ],
)
def test_each_tag_of_a_source_field_is_one_token(tmp_path, kind, source_fields, source, expected):
    joined_source, target = parse_source_line(source, source_fields), "a; b, c"
    train_tokenizer([joined_source], [target], kind=kind, source_fields=source_fields).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.tokenize(source) == tokenizer.tokenize(joined_source) == expected
    assert tokenizer.decode(tokenizer(text_target=target)["input_ids"], skip_special_tokens=True) == target
    encoded = encode_texts(tokenizer.backend_tokenizer, pyarrow.array([joined_source]))
    assert encoded.to_pylist() == [tokenizer(source)["input_ids"]]


@pytest.mark.parametrize(("split_digits", "expected"), [(True, [" 4", "8", "7"]), (False, [" 487"])])
def test_split_digits_keeps_each_digit_apart(split_digits, expected):
    assert train_tokenizer(["487 487"] * 3, split_digits=split_digits).tokenize("487") == expected
