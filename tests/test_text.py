"""The torch-free text modules: spans, sentences, letter case, glossaries, flags, the text policy and augmentation."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from postnorm.data.augmentation import Augmenter
from postnorm.inference.segments import Segmenter
from postnorm.text.casing import convert_case, detect_corpus_case, detect_text_case
from postnorm.text.flags import check_length, has_repetition
from postnorm.text.glossary import Glossary
from postnorm.text.markup import attach_markers, detach_markers
from postnorm.text.memory import TranslationMemory
from postnorm.text.policy import BloomFilter, TextPolicy, build_text_policy
from postnorm.text.sentences import find_segments
from postnorm.text.spans import SPAN_KINDS, find_spans, preserves_spans

SPANS = {
    "placeholder": "%s %-10.3lf %1$s %(name)s %% %PATH% {} {0} {a.b:>4} {{x}} ${HOME} $USER #{x} %{x} `a.b()` &nbsp;",
    "url": "https://example.org/a?b=1 www.example.de example.com/x_(y) ftp://10.0.0.1:21/",
    "email": "a.b+c@mail.example.co.uk @handle",
    "path": "/usr/local/bin ~/a.txt ../x C:\\Users\\a config.yaml src/main.py",
    "emoji": "🙂 👨‍👩‍👧 🇩🇪 👍🏽 ❤️ 1️⃣",
    "tag": "<b> </b> <br/> <0> [url=x]",
    "number": "4872 12.50 1,000,000 -5 2024-01-05 10:30 A320 v1.2.3 ٤٢",
}


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind in SPANS for text in SPANS[kind].split()])
def test_a_span_is_found_without_the_punctuation_around_it(kind, text):
    for sentence in (f"See {text}.", f"{text}, then", f"It ends ( {text}) here"):
        assert [(span.kind, span.text) for span in find_spans(sentence)] == [(kind, text)]


@pytest.mark.parametrize("text", ["and/or so", "x < y > z", "e.g. the U.S. army", "Note:this", "man &apos;s", "A & B"])
def test_ordinary_text_has_no_spans(text):
    assert find_spans(text) == []


def test_an_icu_message_and_a_tag_with_attributes_are_single_spans():
    icu, tag = "{n, plural, one {# file} other {# files}}", '<a href="/x?a>b" class=y>'
    assert [span.text for span in find_spans(f"Found {icu} {tag}at 50% off")] == [icu, tag, "50"]


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("12.50 for 365", "365 für 12,50", True),
        ("12.50", "1250", False),
        ("4872", "4872 488", False),
        ("%s and %d", "%d und %s", False),
        ("%1$s and {a}", "{a} und %1$s", True),
        ("%s", "%s %s", False),
        ("%lu runs", "%luu rennt", False),
        ("%@ runs", "%@i rennt", False),
        ("wait %ds", "%ds warten", True),
        ("open %s", "%s를 열기", True),
        ("no file", "keine Datei %s", False),
        ("<b>a <i>b</i></b>", "<b><i>B</i> A</b>", True),
        ("<b>a <i>b</i></b>", "<b>A</b> <i>B</i>", False),
        ("<b>a</b>", "<b></b> A", False),
    ],
)
def test_preserves_spans(source, output, expected):
    assert preserves_spans(source, find_spans(source), output, SPAN_KINDS) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('"He left. She stayed." (It rained. We ran.)', ["He left.", "She stayed.", "It rained.", "We ran."]),
        ("  Dr. Smith left.\u00a0Bye\tnow", ["Dr. Smith left.", "Bye", "now"]),
        ("I love it 😀 She left. 😀 Bye", ["I love it", "She left.", "Bye"]),
        ('"Stop!" he said.', ['"Stop!" he said.']),
        ("- See https://a.org/b.c?d=1. It costs 12.50.", ["See https://a.org/b.c?d=1.", "It costs 12.50."]),
        ("<p>Hi.</p><p>Press <b>Save</b>.</p>", ["Hi.", "Press <b>Save</b>."]),
        ("你好。“我走了。她来了。”", ["你好。", "我走了。", "她来了。"]),
        ("00:01:02,500 --> 00:01:04,000", []),
        ("Use ALTER ... DROP instead.", ["Use ALTER ... DROP instead."]),
        ("12", []),
    ],
)
def test_find_segments(line, expected):
    assert [line[start:end] for start, end in find_segments(line, "en", find_spans(line))] == expected


@given(st.lists(st.sampled_from([*"\"'()[]«»“”.!?。 \t-😀", "Word", "word", "<b>", "</b>", "<br>", "%s", "12"])))
def test_segments_are_ordered_and_cover_every_word(parts):
    line = "".join(parts)
    spans = find_spans(line)
    ranges = find_segments(line, "en", spans)
    bounds = [index for bounds in ranges for index in bounds]
    assert bounds == sorted(bounds)
    covered = {index for start, end in [*ranges, *(span[:2] for span in spans)] for index in range(start, end)}
    assert all(index in covered for index, character in enumerate(line) if character.isalpha())


@pytest.mark.parametrize("unit", ["a ", "{a", "<b>", "a.", "a@", "("])
def test_a_long_line_is_split_without_quadratic_work(unit):
    """With quadratic matching this would not finish."""
    line = "x " + unit * (100_000 // len(unit))
    assert [start for start, _ in find_segments(line, "en", find_spans(line))] == [0]


@pytest.mark.parametrize(
    ("line", "outputs", "expected"),
    [
        ("  Hi. Bye.", ["안녕", "잘가"], "  안녕 잘가"),
        ("Hi. Bye.", ["你好。", "再见。"], "你好。再见。"),
        ("“你好。”再见。", ["Hi.", "Bye."], "“Hi.” Bye."),
    ],
)
def test_the_space_between_sentences_follows_the_target_script(line, outputs, expected):
    config = type("Config", (), {"source_lang": None, "target_lang": None})
    assert Segmenter(config, [], None, True, SPAN_KINDS).split_line(line).join_outputs(outputs) == expected


def test_letter_case_is_detected_and_converted_around_spans():
    texts = ["A DOG RUNS %s.", "A Dog Runs in the Park.", "A dog runs.", "Der Hund läuft zum Haus.", "Use ALTER TABLE"]
    assert [detect_text_case(text, find_spans(text)) for text in texts] == ["upper", "title", None, None, None]
    assert convert_case("go to {name} now", "upper", None, find_spans("go to {name} now")) == "GO TO {name} NOW"
    assert convert_case("ILIK İP", "lower", "tur") == "ılık ip"
    corpora = [["casa"], ["CASA"], ["A dog."], ["A dog.", "STOP IT"]]
    assert list(map(detect_corpus_case, corpora)) == ["lower", "upper", "mixed", "significant"]


def test_glossary_terms_are_whole_words_and_the_longest_wins():
    glossary = Glossary([("file", "Datei"), ("log file", "Protokoll"), ("US", "USA"), ("文件", "file")])
    text = "Log file, file, profile, {file}, us, US, 打开文件"
    terms = glossary.find_terms(text, find_spans(text))
    assert [term.targets for term in terms] == [["Protokoll"], ["Datei"], ["USA"], ["file"]]


def test_a_translation_memory_ranks_by_frequency():
    memory = TranslationMemory([("read", "R IY D"), ("read", "R EH D"), ("read", "R EH D")], ignore_case=True)
    assert (memory.find_targets("Read"), memory.find_targets("read", "R I")) == (["R EH D", "R IY D"], ["R IY D"])


def test_markers_stay_nested_whatever_the_evidence():
    source = "<a>one <b>two</b></a> <i>three</i> 🙂 four"
    text, markers = detach_markers(source, find_spans(source))
    assert text.split() == ["one", "two", "three", "four"]
    generator = random.Random(0)
    for output in ["w", "w x", "w x, y z."] * 20:
        evidence = [[generator.random() for _ in output.split()] for _ in markers]
        assert preserves_spans(source, find_spans(source), attach_markers(text, markers, output, evidence), SPAN_KINDS)


def test_repetition_and_length_flags():
    assert has_repetition("a man", "ein ein ein Mann") and has_repetition("hello", "hallolololololo")
    assert not has_repetition("no no no", "nein nein nein") and not has_repetition("who", "die die Tür öffnet")
    assert [check_length(20, length, 1.0) for length in (4, 20, 70)] == ["too_short", None, "too_long"]


def generate_pairs(count):
    """Word-for-word translations, one in ten with a name that occurs once."""
    generator, nouns = random.Random(0), [f"{first}{second}ook" for first in "bcdfg" for second in "lrhwnm"]
    for index in range(count):
        words = generator.sample(nouns, 3)
        name = " N" + "".join(generator.choices("aeioukt", k=8)) if index % 10 == 0 else ""
        yield f"The {' '.join(words)}{name}.", f"Das {' '.join(word[::-1] for word in words)}{name}."


def test_the_data_decides_what_is_protected():
    pairs = list(generate_pairs(300))
    policy = build_text_policy(pairs, is_sentences=True)
    assert TextPolicy.from_dict(json.loads(json.dumps(policy.to_dict()))).protected_kinds == SPAN_KINDS
    known_words = BloomFilter.from_base64(policy.known_words)
    assert ("blook" in known_words, "nkechi" in known_words) == (True, False)

    spelled = build_text_policy(pairs + [("It is 42.", "It is forty-two.")] * 30, is_sentences=True)
    assert set(SPAN_KINDS) - set(spelled.protected_kinds) == {"number"}
    assert build_text_policy([(source, "Пример.") for source, _ in pairs], is_sentences=True).known_words is None
    assert build_text_policy(pairs, is_sentences=False).protected_kinds == ()


def test_augmentation_is_seeded_and_edits_both_sides_alike():
    pairs = list(generate_pairs(2000))
    policy = build_text_policy(pairs, is_sentences=True)
    augmented = list(Augmenter(pairs, policy, 1).augment_pairs(pairs))
    assert augmented == list(Augmenter(pairs, policy, 1).augment_pairs(pairs))
    assert 0.02 < sum(old != new for old, new in zip(pairs, augmented, strict=True)) / len(pairs) < 0.06
    assert all(preserves_spans(source, find_spans(source), target, SPAN_KINDS) for source, target in augmented)
    assert {span.kind for source, _ in augmented for span in find_spans(source)} >= {"number", "placeholder", "tag"}

    without_numbers = TextPolicy(True, translated_kinds=["number"])
    sources = [source for source, _ in Augmenter(pairs, without_numbers, 1).augment_pairs(pairs)]
    assert not any(find_spans(source, ["number"]) for source in sources)
