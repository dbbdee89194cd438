"""A language is one language however it is spelled."""

import pytest

from postnorm.text.languages import find_matching_language, get_base_language, is_same_language, normalize_language

SPELLINGS = {
    "de": ["de", "DE", "deu", "ger", "deu_Latn", "German", "Deutsch", " german "],
    "zh": ["zh", "zho", "chi", "cmn", "Chinese", "Mandarin", "中文"],
    "zh-Hant": ["zho_Hant", "zh-hant", "Chinese (Traditional)"],
    "pt-BR": ["pt_br", "pt-BR", "Brazilian Portuguese", "Portuguese (Brazil)"],
    "id": ["id", "ind", "Indonesian"],
    "ha": ["hau", "Hausa"],
    "ja": ["jpn_Jpan", "日本語"],
    None: ["", None, "src", "tgt", "txt", "in", "und", "word", "English is hard.", "Germany", "source", "up"],
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_spellings_normalize_to_one_tag(expected):
    assert {name: normalize_language(name) for name in SPELLINGS[expected]} == dict.fromkeys(
        SPELLINGS[expected], expected
    )


def test_base_language_drops_script_and_region():
    assert [get_base_language(name) for name in ("zho_Hant", "en-US", "iw", "de", "tgt")] == [
        "zh",
        "en",
        "he",
        "de",
        None,
    ]
    assert is_same_language("zho", "zh-TW") and is_same_language("nob", "no") and is_same_language("UP", "up")
    assert not is_same_language("zh", "yue") and not is_same_language("src", "tgt") and not is_same_language(None, None)


@pytest.mark.parametrize(
    ("name", "candidates", "expected"),
    [
        ("German", ["fr", "deu"], "deu"),
        ("NUM", ["num", "up"], "num"),
        ("pt", ["pt-br", "es"], "pt-br"),
        ("pt-BR", ["pt", "pt_br"], "pt_br"),
        ("pt", ["pt-br", "pt-pt"], None),
        ("pt-PT", ["pt-br"], None),
        ("zh-TW", ["cmn_Hans", "cmn_Hant"], "cmn_Hant"),
        ("zh-TW", ["zh-Hans"], None),
        ("it", ["de", "fr"], None),
    ],
)
def test_matching_prefers_the_closest_spelling(name, candidates, expected):
    assert find_matching_language(name, candidates) == expected
