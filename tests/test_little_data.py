"""Pre-training, several languages in one model, and distillation."""

import json
import shutil
from collections import Counter

import datasets
import pytest
import torch
from helpers import (
    EOS,
    PAD,
    QUICK,
    UNK,
    assert_same_weights,
    format_flags,
    make_batch,
    make_capital_pairs,
    make_words,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st

from postnorm import PostNormError, Translator, export, inspect, train, train_tokenizer
from postnorm.data.columns import ReadOptions
from postnorm.data.corpus import Corpus
from postnorm.data.encoding import encode_corpus
from postnorm.data.mixture import CorpusSpecs, Mixture
from postnorm.data.noise import add_noise
from postnorm.tokenization.language_tags import add_language_tags
from postnorm.training.distillation import distill_corpus
from postnorm.training.pretrained import PretrainedModel

CONVERGING = QUICK | {"max_steps": 400, "eval_steps": 200, "dropout": 0}
DIGITS = str.maketrans("abcdefgh", "12345678")


def make_digit_pairs(count, seed=0):
    return [(word, word.translate(DIGITS)) for word in make_words(count, seed)]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(0, 0.9), st.integers(0, 99))
def test_noise_only_masks_and_shuffles_tokens(lengths, mask_rate, seed):
    ids = make_batch([(length, 1) for length in lengths], seed)["input_ids"]
    noised = add_noise(ids, mask_rate, UNK, PAD, torch.Generator().manual_seed(seed))
    for before, after, mask in zip(ids.tolist(), *(one.tolist() for one in noised.values()), strict=True):
        real = after[: sum(mask)]
        assert real[-1] == EOS and PAD not in real
        assert Counter(token for token in real if token != UNK) <= Counter(before)


def test_noise_masks_the_requested_fraction():
    ids = torch.arange(4, 204).repeat(100, 1)
    noised = add_noise(ids, 0.35, UNK, PAD, torch.Generator().manual_seed(0))["input_ids"]
    assert (noised > UNK).sum() / ids.numel() == pytest.approx(0.65, abs=0.02)
    assert 0.05 < (noised == UNK).sum() / ids.numel() < 0.175


def test_pre_training_learns_to_repair_text_and_can_be_fine_tuned(command, tmp_path):
    # Each text is a run of the alphabet, so what is hidden can be worked out.
    runs = ["abcdefghijklmnopqrst"[start:end] for start in range(15) for end in range(start + 6, min(start + 12, 21))]
    files = write_lines(tmp_path / "a.txt", runs * 5), write_lines(tmp_path / "b.txt", ["", *map(str.upper, runs * 5)])
    code, _, err = command(
        "train", "--denoising", "--train", *files, "--output_dir", tmp_path / "pre", *format_flags(CONVERGING)
    )
    assert code == 0, err
    repaired = Translator.from_pretrained(tmp_path / "pre").translate(["bcd?ghi", "EFHGIJK"])
    assert "cdefgh" in repaired[0] and "FGHIJ" in repaired[1]
    assert "fine-tune this model" in (tmp_path / "pre/README.md").read_text()

    again = train(files, tmp_path / "again", recipe=tmp_path / "pre/recipe.yaml", use_cpu=True)
    assert_same_weights(tmp_path / "pre", again.output_dir)
    tuned = train(make_capital_pairs(60), tmp_path / "tuned", init_from=tmp_path / "pre", max_steps=2, use_cpu=True)
    assert not {"noise", "denoising"} & tuned.settings.keys()


def test_denoising_reads_a_data_sets_text_and_refuses_pairs(tmp_path):
    data = datasets.Dataset.from_dict({"id": [1, 2], "Text": ["one\n\ntwo", "three"]})
    assert list(Corpus.load(data, "train", ReadOptions(denoising=True)).iter_texts("target")) == ["one", "two", "three"]
    for pairs in (make_capital_pairs(9), write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(9))):
        with pytest.raises(PostNormError, match="plain text"):
            train(pairs, tmp_path / "m", denoising=True)


@pytest.fixture(scope="module")
def bilingual(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bilingual") / "model"
    return train(
        {"UP": make_capital_pairs(600), "num": make_digit_pairs(150, seed=1)}, directory, **CONVERGING
    ).output_dir


def test_one_model_writes_the_requested_language(bilingual):
    translator, texts = Translator.from_pretrained(bilingual), make_words(40, seed=7)
    assert translator.languages == ["num", "up"]
    assert all(map(str.isupper, translator.translate(texts, target_lang="UP")))
    assert all(map(str.isdigit, translator.translate(texts, target_lang="num")))
    assert translator.translate([">>num<< face", "face"], target_lang="up") == ["6135", "FACE"]
    assert inspect(translator, ">>up<< face").translation == "FACE"
    assert '">>num<< ' in (bilingual / "README.md").read_text()


@pytest.mark.parametrize("option", [[], ["--target_lang", "de"]])
def test_a_missing_or_wrong_language_names_the_known_ones(command, bilingual, tmp_path, option):
    code, out, err = command("translate", bilingual, "--input", write_lines(tmp_path / "in.txt", ["face"]), *option)
    assert (code, out) == (1, "")
    assert "it writes num, up" in err


def test_an_export_reads_the_tags_too(bilingual, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    export(bilingual, tmp_path / "marian", to="marian")
    ids = AutoTokenizer.from_pretrained(tmp_path / "marian")([">>up<< face"], return_tensors="pt")
    ours = Translator.from_pretrained(bilingual)
    assert ids["input_ids"].tolist() == ours.tokenizer([">>up<< face"])["input_ids"]
    outputs = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "marian").generate(**ids)
    assert ours.tokenizer.decode(outputs, skip_special_tokens=True) == ["FACE"]


def test_the_command_takes_languages_from_names_headers_and_labels(command, tmp_path):
    sources, targets = zip(*make_capital_pairs(40), strict=True)
    aligned = write_lines(tmp_path / "a.en", sources), write_lines(tmp_path / "a.de", targets)
    table, bare = (
        write_pairs(tmp_path / "b.tsv", [("EN", "FR"), *make_digit_pairs(40)]),
        write_pairs(tmp_path / "c", make_digit_pairs(40)),
    )
    first = ["train", "--output_dir", tmp_path / "m", *format_flags(QUICK), "--train", *aligned, "--train", table]
    assert "do not tell all their languages" in command(*first, "--train", bare)[2]
    assert "some pairs are in 'es'" in command(*first, "--valid", f"es={bare}")[2]
    assert command(*first, "--train", f"it={bare}")[0] == 0
    assert Translator.from_pretrained(tmp_path / "m").languages == ["de", "fr", "it"]
    assert json.loads(command("evaluate", tmp_path / "m", "--test", *aligned, "--json")[1])["pairs"] == 40


def test_fine_tuning_keeps_the_tags_and_can_add_one(bilingual, tmp_path):
    settings = {"init_from": bilingual, "max_steps": 2, "learning_rate": 1e-5, "use_cpu": True}
    with pytest.raises(PostNormError, match="no target language, and the model writes num, up"):
        train(make_capital_pairs(40), tmp_path / "m", **settings)
    tuned = Translator.from_pretrained(
        train({"low": [(x, x) for x in make_words(40)]}, tmp_path / "m", **settings).output_dir
    )
    assert (tuned.languages, tuned.translate("face", target_lang="num")) == (["low", "num", "up"], "6135")


@pytest.mark.parametrize(("temperature", "small"), [(1, 40), (2, 126), (1000, 399)])
def test_a_small_language_is_seen_more_often(temperature, small):
    corpora = CorpusSpecs(
        [("a", make_capital_pairs(300)), ("b", make_digit_pairs(40)), ("a", make_capital_pairs(100, seed=1))]
    )
    pairs = Mixture.load(corpora, {"a": make_capital_pairs(3)}, ReadOptions(), [], None).build_training_corpus(
        temperature
    )
    assert Counter(source.split()[0] for source in pairs.iter_texts("source")) == {">>a<<": 400, ">>b<<": small}
    assert {(f">>b<< {source}", target) for source, target in make_digit_pairs(40)} <= set(pairs.iter_pairs())


def test_corpora_of_one_target_language_need_no_tags():
    mixture = Mixture.load(
        CorpusSpecs([("a", make_capital_pairs(30)), ("A", make_digit_pairs(9))]),
        make_capital_pairs(3),
        ReadOptions(),
        [],
        None,
    )
    assert list(mixture.build_training_corpus(2).iter_pairs()) == make_capital_pairs(30) + make_digit_pairs(9)


@pytest.mark.parametrize("kind", ["subwords", "characters", "words"])
def test_a_tag_is_one_token_before_the_usual_ones(kind):
    tokenizer = train_tokenizer(["a small dog", "a small cat"], kind=kind)
    add_language_tags(tokenizer, ["de"])
    expected = [len(tokenizer) - 1, *tokenizer("a small dog")["input_ids"]]
    assert tokenizer(">>de<< a small dog")["input_ids"] == expected
    corpus = Corpus.load([(">>de<< a small dog", "a cat")], "train", ReadOptions())
    assert encode_corpus(corpus, tokenizer).dataset[0]["input_ids"] == expected


def test_a_student_learns_from_the_teacher_and_is_validated_on_the_real_targets(command, trained, tmp_path):
    wrong = write_pairs(tmp_path / "wrong.tsv", [(word, "AA") for word in make_words(600)])
    valid = write_pairs(tmp_path / "valid.tsv", make_digit_pairs(20))
    options = "--train", wrong, "--valid", valid, "--teacher", trained, "--metric_for_best_model", "exact_match"
    code, _, err = command(
        "train", *options, "--output_dir", tmp_path / "m", *format_flags(CONVERGING | {"eval_steps": 400})
    )
    assert code == 0, err
    assert Translator.from_pretrained(tmp_path / "m").translate(["face", "bad"]) == ["FACE", "BAD"]
    card = (tmp_path / "m/README.md").read_text()
    assert "| Exact match, % | 0.00 |" in card
    assert str(trained) not in card + (tmp_path / "m/recipe.yaml").read_text()


def test_a_teachers_truncated_outputs_never_become_targets(trained):
    corpus = Corpus.load([("face", "x"), ("ab", "y")], "train", ReadOptions())
    teacher = PretrainedModel.load(trained, None, None)
    teacher.model.generation_config.max_new_tokens = 3
    for _ in range(2):  # the second time from the cache
        assert list(distill_corpus(corpus, teacher, "cpu").iter_texts("target")) == ["x", "AB"]


def test_an_interrupted_teacher_resumes(trained, monkeypatch):
    def record_chunk(self, sources, **options):
        chunks.append(sources)
        if len(chunks) == 2:
            raise KeyboardInterrupt
        return stream_results(self, sources, **options)

    chunks, stream_results = [], Translator.stream_results
    monkeypatch.setattr(Translator, "stream_results", record_chunk)
    monkeypatch.setattr("postnorm.training.distillation.CHUNK_SIZE", 2)
    corpus = Corpus.load([(word, "x") for word in ("cab", "fed", "bad")], "train", ReadOptions())
    teacher = PretrainedModel.load(trained, None, None)
    with pytest.raises(KeyboardInterrupt):
        distill_corpus(corpus, teacher, "cpu")
    assert list(distill_corpus(corpus, teacher, "cpu").iter_texts("target")) == ["CAB", "FED", "BAD"]
    assert chunks == [["cab", "fed"], ["bad"], ["bad"]]


def test_a_teacher_skips_long_pairs_and_refuses_reversed_ones(trained, bilingual, tmp_path):
    teacher = PretrainedModel.load(trained, None, None)
    corpus = Corpus.load([("face", "x"), ("a" * 2000, "y"), ("bad", "z")], "train", ReadOptions())
    assert list(distill_corpus(corpus, teacher, "cpu").iter_texts("target")) == ["FACE", "y", "BAD"]

    numeric = Mixture.load({"num": [("face", "x")]}, make_capital_pairs(1), ReadOptions(), [], None).train[0]
    distilled = distill_corpus(numeric, PretrainedModel.load(bilingual, None, None), "cpu")
    assert list(distilled.iter_pairs()) == [("face", "6135")]

    shutil.copytree(trained, tmp_path / "teacher")
    teacher.model.config.update({"source_lang": "en", "target_lang": "de"})
    teacher.model.config.save_pretrained(tmp_path / "teacher")
    files = [write_lines(tmp_path / name, make_words(20)) for name in ("a.de", "a.en")]
    with pytest.raises(PostNormError, match="the teacher translates en → de, and the pairs are de → en"):
        train(files, tmp_path / "m", teacher=tmp_path / "teacher", **QUICK)
