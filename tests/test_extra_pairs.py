"""Synthetic pairs, ensembles and replay."""

import random
from collections import Counter

import datasets
import pytest
from helpers import BOS, EOS, QUICK, assert_same_weights, make_capital_pairs, make_words, write_pairs

from postnorm import PostNormError, Translator, train, train_tokenizer
from postnorm.data.blending import blend_examples
from postnorm.data.synthesis.alignment import align_pairs
from postnorm.data.synthesis.generation import build_pair_generator
from postnorm.training import ensemble
from postnorm.training.replay import is_same_task

WORDS = [tuple(map(ord, word)) for word in make_words(400, lengths=(3, 8))]


def transcribe(word):
    """a is silent, b is two sounds, and any other letter is one."""
    return tuple(sound for letter in word for sound in {97: (), 98: (10, 11)}.get(letter, (letter - 80,)))


def make_id_examples(pairs):
    return [{"input_ids": [*source, EOS], "labels": [*target, EOS]} for source, target in pairs]


def test_the_alignment_finds_each_letters_sounds():
    units = [unit for units in align_pairs([(word, transcribe(word)) for word in WORDS]) for unit in units]
    assert len(units) > 0.95 * sum(map(len, WORDS))
    assert all(emitted == transcribe([letter]) for letter, emitted in units)


def test_spliced_pairs_are_new_and_follow_the_corpus_rule():
    generate_pair = build_pair_generator(make_id_examples((word, transcribe(word)) for word in WORDS), None, BOS)
    pairs = [generate_pair(random.Random(seed)) for seed in range(300)]
    assert all(target == transcribe(source[:-1]) and source[-1] == BOS for source, target in pairs)
    assert len({source[:-1] for source, _ in pairs} - set(WORDS)) > 150


@pytest.mark.parametrize("targets", [[word[::-1] for word in WORDS], WORDS[::-1]], ids=["reversed", "unrelated"])
def test_sides_that_do_not_correspond_in_order_get_no_synthetic_pairs(targets):
    assert build_pair_generator(make_id_examples(zip(WORDS, targets, strict=True)), None, BOS) is None


def test_replaced_stems_keep_their_tags_and_affixes():
    def inflect(word, tag):
        return (20, *word) if tag == 5 else (*word, 21, word[-1])

    pairs = [((*word, 5 + index % 2), inflect(word, 5 + index % 2)) for index, word in enumerate(WORDS)]
    generate_pair = build_pair_generator(make_id_examples(pairs), {5, 6}, BOS)
    synthetic = [generate_pair(random.Random(seed)) for seed in range(300)]
    assert all(target == inflect(source[:-1], source[-1]) for source, target in synthetic)
    assert len(set(synthetic) - set(pairs)) > 150


@pytest.mark.parametrize("convert", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("extra_count", [3, 500])
def test_a_blend_has_the_requested_share_and_every_real_pair_equally_often(convert, extra_count):
    real = datasets.Dataset.from_list(make_id_examples(((index,), (4,)) for index in range(20)))
    blend = blend_examples(real, convert(make_id_examples([((99, 99, 99), (5, 5, 5))] * extra_count)), 0.6)
    counts = Counter(example["input_ids"][0] for example in blend.examples)
    assert 8 * counts.pop(99) / blend.lengths.sum() == pytest.approx(0.6, abs=0.02)
    assert counts == dict.fromkeys(range(20), blend.repeat_count)


def test_an_interrupted_ensemble_continues_to_the_same_model(tmp_path, monkeypatch, capsys):
    pairs, unlabelled = make_capital_pairs(200), tmp_path / "words.txt"
    unlabelled.write_text("\n".join([*make_words(20, seed=5), ""]))
    options = QUICK | {"ensemble_size": 2, "unlabelled_data": unlabelled, "max_steps": 300}
    train(pairs, tmp_path / "whole", **options)
    assert "labelled by the 2 members" in capsys.readouterr().err

    def interrupt_second_member(factory, *others):
        if factory.output_directory.name.startswith("member-2"):
            raise KeyboardInterrupt
        train_member(factory, *others)

    train_member = ensemble.train_member
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ensemble, "train_member", interrupt_second_member)
        train(pairs, tmp_path / "resumed", **options)
    capsys.readouterr()
    train(pairs, tmp_path / "resumed", **options)
    assert "Training member 1" not in capsys.readouterr().err
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert not list((tmp_path / "resumed").glob("member*"))


def test_replay_data_keeps_what_plain_fine_tuning_forgets(tmp_path, capsys):
    old_pairs = make_capital_pairs(600)
    new_pairs = [(word, word[::-1]) for word in make_words(300, letters="stuvwxyz")]
    options = {"max_steps": 400, "dropout": 0, "learning_rate": 0.01, "use_cpu": True, "batch_tokens": 256}
    train(old_pairs, tmp_path / "old", **(QUICK | options))
    replay_file, accuracies = write_pairs(tmp_path / "old.tsv", old_pairs), {}
    for name, replay_data in (("plain", None), ("replayed", replay_file)):
        train(new_pairs, tmp_path / name, init_from=tmp_path / "old", replay_data=replay_data, **options)
        outputs = Translator.from_pretrained(tmp_path / name).translate([word for word, _ in old_pairs[:100]])
        accuracies[name] = sum(output == target for output, (_, target) in zip(outputs, old_pairs, strict=False))
    assert accuracies["plain"] < 30 and accuracies["replayed"] > 80
    assert "held-out pairs of --replay_data, chrF went from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_data": [("a", "b")]}, "needs --init_from"),
        ({"ensemble_size": 2, "max_minutes": 1}, "cannot be used with"),
        ({"unlabelled_data": __file__}, "needs --ensemble_size"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(options, message, tmp_path):
    with pytest.raises(PostNormError, match=message):
        train(make_capital_pairs(40), tmp_path / "m", **(QUICK | options))


@pytest.mark.parametrize(
    ("output", "new_target", "expected"),
    [("ein Hund", "ein Fehler", True), ("ein Hund", "une erreur", False), ("a dog", "a dog", False)],
    ids=["same language", "another language", "copying"],
)
def test_a_models_own_outputs_are_replayed_only_for_its_own_task(output, new_target, expected):
    tokenizer = train_tokenizer(["a dog", output, new_target], kind="words")
    probes = [dict(tokenizer("a dog", text_target=output))]
    assert is_same_task(probes, [tokenizer(text_target=new_target)["input_ids"]], tokenizer) == expected
