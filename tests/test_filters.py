"""Filtering, direction checks, text profiles and the cache's size limit."""

import json
import os
import random

import pytest

from postnorm import PostNormError
from postnorm.data import cache, filters
from postnorm.data.columns import ReadOptions
from postnorm.data.direction import check_direction_with_model
from postnorm.data.mixture import Mixture
from postnorm.data.readers import load_pairs
from postnorm.data.text_profile import TextProfile

CIPHER = str.maketrans("abcdefgh", "nopqrstu")


def make_sentence(rng, word_count):
    return " ".join("".join(rng.choices("abcdefgh", k=rng.randint(3, 6))) for _ in range(word_count)) + "."


def make_pairs(count, seed=0):
    rng = random.Random(seed)
    sources = [make_sentence(rng, rng.randint(4, 12)) for _ in range(count)]
    return [(source, source.translate(CIPHER)) for source in sources]


def load_mixture(train, valid=None, **options):
    return Mixture.load(train, valid or make_pairs(10, seed=9), ReadOptions(**options), [], None)


def test_each_reason_is_counted_and_written_out(tmp_path):
    clean, valid, rng = make_pairs(100), make_pairs(10, seed=1), random.Random(2)
    bad = [("abc abc abc.", "..."), ("abc def gha.",) * 2, (make_sentence(rng, 3), make_sentence(rng, 50)), valid[0]]
    mixture = load_mixture(clean + bad, valid)
    assert list(mixture.train[0].iter_pairs()) == clean
    assert mixture.train[0].skipped == dict.fromkeys(filters.REASONS, 1)
    assert mixture.write_dropped_pairs(tmp_path / "dropped.jsonl") == 4
    records = map(json.loads, (tmp_path / "dropped.jsonl").read_text().splitlines())
    assert [(record["line"], (record["source"], record["target"])) for record in records] == list(enumerate(bad, 101))
    assert "line 102 (an untranslated copy)" in "\n".join(mixture.describe_corpora())
    assert len(load_mixture(clean + bad, valid, filter_pairs=False).train[0]) == 104


def test_a_clean_corpus_keeps_its_fingerprint():
    pairs = make_pairs(100)
    assert load_mixture(pairs).train[0].fingerprint == load_mixture(pairs, filter_pairs=False).train[0].fingerprint


@pytest.mark.parametrize(
    "pairs",
    [
        [(source, "語" * (len(source) // 4)) for source, _ in make_pairs(100)],
        [(source, source if index % 10 == 0 else source.title()) for index, (source, _) in enumerate(make_pairs(100))],
        [("taxi", "taxi"), ("a", "extraordinarily"), *((source[:3], target[:3]) for source, target in make_pairs(98))],
    ],
    ids=["a compact script", "error correction", "a word list"],
)
def test_a_corpus_is_judged_by_its_own_conventions(pairs):
    assert len(load_mixture(pairs).train[0]) == 100


def test_dropping_every_pair_is_an_error():
    with pytest.raises(PostNormError, match="--filter_pairs false"):
        load_mixture(make_pairs(20), make_pairs(20))


def test_swapped_validation_pairs_are_refused_unless_the_columns_are_given():
    swapped = [pair[::-1] for pair in make_pairs(10, seed=1)]
    with pytest.raises(PostNormError, match="swapped"):
        load_mixture(make_pairs(100), swapped)
    assert len(load_mixture(make_pairs(100), swapped, source_column="1").valid[0]) == 10


def test_swapped_test_pairs_are_refused_by_their_scores():
    def compute_scores(sources, targets):
        return [
            -0.1 if source.translate(CIPHER) == target else -5 for source, target in zip(sources, targets, strict=True)
        ]

    check_direction_with_model(load_pairs(make_pairs(10)), compute_scores)
    check_direction_with_model(load_pairs(make_pairs(10)), None, [target for _, target in make_pairs(10)])
    with pytest.raises(PostNormError, match="swapped"):
        check_direction_with_model(load_pairs([pair[::-1] for pair in make_pairs(10)]), compute_scores)


def test_repeats_do_not_close_an_inventory():
    sentences = [source for source, _ in make_pairs(30)]
    assert TextProfile.from_texts(sentences * 3) == TextProfile.from_texts(sentences)
    assert TextProfile.from_texts(sentences * 3).is_sentences


@pytest.mark.parametrize("template", ["{0} N;{1};{2}", "{0} N {1} {2}", "N {1} {2} {0}"])
def test_a_paradigm_table_is_not_a_closed_inventory(template):
    lemmas = make_sentence(random.Random(0), 60)[:-1].split()
    texts = [template.format(lemma, case, number) for lemma in lemmas for case in "ABCD" for number in ("SG", "PL")]
    profile = TextProfile.from_texts(texts)
    assert not profile.is_closed_inventory and not profile.is_sentences


def test_phones_are_a_closed_inventory():
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["AH", "B", "K", "tʃ", "iː"], k=rng.randint(2, 6))) for _ in range(200)]
    assert TextProfile.from_texts(texts).is_closed_inventory


def test_the_cache_evicts_its_oldest_unused_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)

    def add_entry(key):
        return cache.get_or_build_entry(key, lambda directory: (directory / "data").write_bytes(bytes(100_000)))

    entries = in_use, oldest, newer = [add_entry(key) for key in range(3)]
    for timestamp, entry in enumerate(entries):
        os.utime(entry, (timestamp, timestamp))
    for entry in (oldest, newer):
        (entry / cache.USERS_DIRECTORY / str(os.getpid())).unlink()
    monkeypatch.setenv(cache.SIZE_LIMIT_VARIABLE, "0.00035")
    assert [entry.exists() for entry in (add_entry(3), in_use, oldest, newer)] == [True, True, False, True]
