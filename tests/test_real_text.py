"""Spans, glossaries, memories, prefixes and letter case through Translator.

The guarantees are tested on untrained models, which obey nothing by themselves.
"""

import json

import pytest
import torch
from helpers import write_pairs
from hypothesis import given
from hypothesis import strategies as st

from postnorm import PostNormConfig, PostNormError, PostNormForConditionalGeneration, Translator, train_tokenizer
from postnorm.inference.constraints import ConstrainedHypothesis, Placement, Spelling
from postnorm.inference.forcing import ConstraintBuilder
from postnorm.modeling.pipeline_postnorm import PostNormPipeline
from postnorm.text.policy import BloomFilter, TextPolicy
from postnorm.text.spans import SPAN_KINDS, find_spans, preserves_spans

CORPUS = ["A dog runs in the park.", "The man sees a dog.", "Ein Hund rennt im Park.", "Der Mann sieht den Hund."] * 3
SENTENCES = [
    "Room 4872 costs 12.50 for 365 days.",
    "Hello {name}, %d files and %s are at https://example.org/a?b=1 🙂",
    'A <b>dog <a href="x">runs</a></b> in 🌳 the <i>park</i>.',
    "Send /etc/hosts to a@b.org, not %s.%s or <x/>.",
]


def build_translator(kind="subwords", policy=None, **options):
    tokenizer = train_tokenizer(CORPUS, kind=kind, vocab_size=400)
    shape = {"d_model": 16, "d_ff": 16, "num_heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    text_policy = (policy or TextPolicy(True)).to_dict()
    config = PostNormConfig(
        vocab_size=len(tokenizer), output_length_ratio=1.5, split_sentences=True, text_policy=text_policy, **shape
    )
    torch.manual_seed(0)
    model = PostNormForConditionalGeneration(config).to(options.pop("dtype", torch.float32))
    return Translator(model, tokenizer, **options)


@pytest.fixture(scope="module")
def untrained():
    return build_translator()


@pytest.fixture
def translator(trained):
    return Translator.from_pretrained(trained)


def assert_preserved(source, output):
    assert preserves_spans(source, find_spans(source), output, SPAN_KINDS), output


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "words"}, {"kind": "characters"}, {"int8": True}, {"dtype": torch.bfloat16}],
    ids=str,
)
def test_every_span_survives_in_any_vocabulary_and_precision(options):
    translator = build_translator(**options)
    for num_beams in (1, 3):
        for source, result in zip(SENTENCES, translator.stream_results(SENTENCES, num_beams), strict=True):
            assert_preserved(source, result.text)
            assert "lost_span" not in result.flags


@given(st.lists(st.sampled_from(["a", "dog", "%s", "%d", "{x}", "17", "3.5", "🙂", "<b>the</b>", "x.org"]), max_size=6))
def test_spans_survive_in_any_arrangement(untrained, parts):
    source = " ".join([*parts, "runs"])
    assert_preserved(source, untrained.translate(source))


def test_spans_survive_generate_only_settings_and_a_tight_limit(untrained):
    for options in ({"no_repeat_ngram_size": 2}, {"max_new_tokens": 2}):
        assert_preserved(SENTENCES[0], untrained.translate(SENTENCES[0], **options))


def test_tags_survive_in_a_model_that_was_trained_on_them():
    translator = build_translator(policy=TextPolicy(True, copied_kinds=["tag"]))
    assert_preserved(SENTENCES[2], translator.translate(SENTENCES[2]))


def test_protection_follows_the_option_and_the_data(untrained):
    result = next(untrained.stream_results(SENTENCES[0], protect_spans=False))
    assert "4872" not in result.text and "lost_span" in result.flags
    normalizer = build_translator(policy=TextPolicy(True, translated_kinds=["number"]))
    assert "4872" not in normalizer.translate(SENTENCES[0])
    assert (untrained.translate("12"), normalizer.translate("12") == "12") == ("12", False)


def test_an_unseen_name_is_copied():
    known_words = BloomFilter.from_words(["mary", "sees"]).to_base64()
    output = build_translator(policy=TextPolicy(True, known_words=known_words)).translate("Nkechi Okafor sees Mary.")
    assert "Nkechi Okafor" in output and "Mary" not in output


def test_a_line_keeps_its_layout_and_gets_its_lowest_score(untrained):
    sources = ["A dog runs.", "The man sees.", "A man."]
    first, second, third = untrained.translate(sources, n_best=1)
    result = next(untrained.stream_results('\t"{} {}"\u00a0({}) '.format(*sources)))
    assert result.text == f'\t"{first[0].text} {second[0].text}"\u00a0({third[0].text}) '
    assert [sentence.source for sentence in result.sentences] == sources
    assert result.score == min(sentence.score for sentence in result.sentences) < 0
    assert json.loads(json.dumps(result.n_best[0]))["sentences"][1]["source"] == sources[1]


def test_capitals_and_title_case_are_translated_as_ordinary_text(untrained):
    ordinary, title, capitals = untrained.translate(["A dog runs %s.", "A Dog Runs %s.", "A DOG RUNS %s."])
    assert (title, capitals) == (ordinary, ordinary.upper().replace("%S", "%s"))
    assert untrained.translate("A Dog Runs %s.", normalize_case=False) != ordinary


def test_a_model_of_lower_case_words_takes_any_case(translator):
    assert translator.translate(["Face", "BAD"]) == ["FACE", "BAD"]


def test_glossary_terms_are_present(untrained, tmp_path):
    glossary = write_pairs(tmp_path / "terms.tsv", [("dog", "Wauwau"), ("the park", "Grünfläche 7"), ("cat", "Katze")])
    for translator in (untrained, build_translator("words")):
        output = translator.translate("A dog sees a Dog in the park at 12.", glossary=glossary)
        assert [output.count(term) for term in ("Wauwau", "Grünfläche 7", "Katze", "12")] == [2, 1, 0, 1]


def test_the_memory_answers_lines_and_sentences(untrained, translator):
    memory = {"A dog runs.": "Bello läuft.", "One. Two.": "Eins, zwei."}
    outputs = untrained.translate(["  One.  Two.", "A dog runs. A man."], translation_memory=memory)
    assert outputs == ["  Eins, zwei.", f"Bello läuft. {untrained.translate('A man.')}"]
    assert translator.translate(["Face", "bad"], translation_memory=[("face", "known")]) == ["known", "BAD"]


def test_an_output_continues_from_its_prefix(untrained, translator):
    assert translator.translate(["face", "bad"], target_prefix=["FA", ""]) == ["FACE", "BAD"]
    assert translator.translate("face", target_prefix="H").startswith("H")
    source, prefix = "A man. A dog %s sees %d.", "Ein Mann. Der %s 😀"
    output = untrained.translate(source, target_prefix=prefix)
    assert output.startswith(prefix) and (output.count("%s"), output.count("%d")) == (1, 1)
    for prefixes in ([""], ["", "", ""]):
        with pytest.raises(PostNormError, match=f"target_prefix has {len(prefixes)} prefix"):
            translator.translate(["face", "bad"], target_prefix=prefixes)


def test_n_best_texts_are_distinct(untrained):
    translations = untrained.translate("A dog", n_best=8, max_new_tokens=3, protect_spans=False)
    assert len({translation.text for translation in translations}) == 8
    assert [one.score for one in translations] == sorted((one.score for one in translations), reverse=True)


def test_the_command_has_every_option(command, trained, tmp_path):
    (tmp_path / "input").write_text("face\nbad\ncab😀\nabcde\n")
    (tmp_path / "prefixes").write_text("\nD\n\n\n")
    memory = write_pairs(tmp_path / "memory.tsv", [("face", "known")])
    options = "--translation_memory", memory, "--target_prefix_file", tmp_path / "prefixes", "--max_new_tokens", 5
    code, out, _ = command("translate", trained, "--input", tmp_path / "input", "--jsonl", *options)
    known, prefixed, unknown, truncated = map(json.loads, out.splitlines())
    assert (code, known["translation"], known["score"], prefixed["translation"][0]) == (0, "known", 0, "D")
    assert "unknown_symbols" in unknown["flags"] and truncated["flags"] == ["truncated"]
    assert (
        "missing.tsv does not exist"
        in command("translate", trained, "--input", tmp_path / "input", "--glossary", "missing.tsv")[2]
    )


def test_the_pipeline_matches_translator_and_loses_no_sentence_without_it(untrained, monkeypatch):
    pipeline = PostNormPipeline(model=untrained.model, tokenizer=untrained.tokenizer, device="cpu")
    texts = [SENTENCES[1], "A dog runs. The man sees."]
    assert [result["translation_text"] for result in pipeline(texts)] == untrained.translate(texts)
    monkeypatch.setattr(PostNormPipeline, "load_translator", lambda _: False)
    first, second, both = (one["translation_text"] for one in pipeline(["A dog runs.", "The man sees.", texts[1]]))
    assert both == f"{first} {second}"


def test_a_span_that_the_model_repeats_outside_its_constraint_is_deleted(untrained):
    codec = untrained.runtime.target_codec
    before, forced = codec.encode_fragment("See x.org and"), codec.encode_fragment("23")
    placement = Placement(len(before), Spelling(forced, " x.org"))
    hypothesis = ConstrainedHypothesis(0.0, [*before, *forced, *codec.encode_fragment("now")], (placement,))
    builder = ConstraintBuilder(codec, codec, untrained.text_policy)
    texts = [builder.assemble_text(hypothesis, "", 0, repair) for repair in (False, True)]
    assert texts == ["See x.org and x.org now", "See and x.org now"]
