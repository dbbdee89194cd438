"""`postnorm train`: what it chooses, what it saves, and what it refuses."""

import json
import os
import random
import re
from itertools import product
from pathlib import Path

import pytest
import torch
from helpers import QUICK, assert_same_weights, format_flags, make_capital_pairs, make_words, write_pairs
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from postnorm import PostNormError, Translator, train

RNG = random.Random(0)
WORDS = make_words(3000, letters="abcdefghijklmnopqrstuvwxyz", lengths=(3, 9))
SAMPLES = {"words": WORDS[:300], "sentences": [" ".join(RNG.choices(WORDS, k=9)) for _ in range(300)]}


def test_a_lexicon_trains_under_soap_with_no_option(tmp_path):
    sources = ["".join(letters) for letters in product("abcdef", repeat=5)]
    result = train([(source, source.upper()) for source in sources], tmp_path / "m", **QUICK)
    assert result.settings["optim"] == "soap"


def test_it_shows_what_it_read_and_skipped_and_keeps_stdout_clean(command, tmp_path):
    pairs = [*make_capital_pairs(100), ("lonely", ""), *((f"{'a' * 40}{letter}", "A") for letter in "abc")]
    valid = write_pairs(tmp_path / "valid.tsv", [("abz", "AB")])
    data = ["--train", write_pairs(tmp_path / "pairs.tsv", pairs), "--valid", valid]
    code, out, err = command("train", *data, "--output_dir", tmp_path / "m", "--max_length=20", *format_flags(QUICK))
    assert (code, out) == (0, ""), err
    for expected in (
        "100 pairs",
        "1 skipped with an empty side",
        "3 skipped as over 20 tokens",
        "1 token(s) unknown",
        f"{pairs[0][0]!r} → {pairs[0][1]!r}",
        "source_tokens=characters",
    ):
        assert expected in err
    assert not [path.name for path in (tmp_path / "m").iterdir() if path.is_dir() or path.name.startswith(".")]


@pytest.mark.parametrize("sample", ["words", "sentences"])
def test_the_saved_recipe_repeats_the_run(sample, tmp_path):
    pairs = [(text, text[::-1]) for text in SAMPLES[sample]]
    first = train(pairs, tmp_path / "first", **QUICK)
    second = train(pairs, tmp_path / "second", recipe=tmp_path / "first/recipe.yaml", use_cpu=True)
    assert_same_weights(first.output_dir, second.output_dir)
    assert first.settings == second.settings
    assert first.settings["segment_type"] == sample


@pytest.mark.parametrize("recipe", ["paper", "tutorial"])
def test_the_named_recipes_run(recipe, tmp_path):
    result = train(make_capital_pairs(100), tmp_path / "m", recipe=recipe, **(QUICK | {"max_steps": 2}))
    config = Translator.from_pretrained(result.output_dir).model.config
    assert config.tie_word_embeddings == (config.source_vocab_size is None) == (recipe == "paper")


@pytest.mark.parametrize("recipe", ["multi30k", "cmudict"])
def test_the_record_recipes_run(recipe, tmp_path):
    assert train(make_capital_pairs(100), tmp_path / "m", recipe=recipe, **(QUICK | {"max_steps": 2})).steps == 2


def test_a_run_in_bfloat16_learns_as_float32_does(tmp_path):
    settings = QUICK | {"max_steps": 40, "dropout": 0}
    full, half = (
        train(make_capital_pairs(300), tmp_path / str(bf16), **(settings | {"bf16": bf16})) for bf16 in (False, True)
    )
    assert 0 < abs(half.scores["loss"] - full.scores["loss"]) < 0.1
    assert Translator.from_pretrained(half.output_dir).model.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--learning_rat", "1"], "Did you mean 'learning_rate'"),
        (["--learning_rate", "fast"], "learning_rate cannot be 'fast'"),
        (["--num_train_epochs", "0"], "num_train_epochs"),
        (["--d_model", "30"], "d_model must be a multiple"),
        (["--dropout", "1.5"], "dropout"),
        (["--optim", "adamant"], "adamant is not a valid"),
        (["--metric_for_best_model", "blue"], "metric_for_best_model"),
        (["--recipe", "papr"], "paper"),
        (["--max_length", "1"], "--max_length"),
        (["--valid", "missing.tsv"], "missing.tsv: no such file"),
        (["--report_to", "tensorbored"], "tensorbored"),
        (["--no_predict_with_generate"], "predict_with_generate must stay True"),
        (["--push_to_hub", "--hub_model_id", "a/b/c/d"], "a/b/c/d"),
        (["--device", "abacus"], "abacus"),
        (["--save_steps"], "save_steps needs a value"),
        (["--license", "[mine]"], "license"),
        (["--resume_from_checkpoint"], "no checkpoint"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(command, options, message, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(50))
    code, out, err = command("train", "--train", pairs, "--output_dir", tmp_path / "m", *options)
    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "m").exists()


def test_it_never_writes_over_a_model_or_other_files(trained, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, message in ((trained, "finished model"), (tmp_path, "other files"), (tmp_path / "notes.txt", "other")):
        with pytest.raises(PostNormError, match=message):
            train(make_capital_pairs(50), path, **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_dry_run_prints_the_plan_and_writes_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr("postnorm.training.artifacts.summary.DRY_RUN_TIMING_SECONDS", 0)
    pairs = write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(100))
    options = "--train", pairs, "--output_dir", tmp_path / "m", "--push_to_hub", "--hub_model_id", "a/b/c/d"
    code, out, err = command("train", *options, "--dry_run", *format_flags(QUICK))
    assert code == 0, err
    assert "max_steps=12" in out
    assert "Expected time: about" in out
    assert list(tmp_path.iterdir()) == [pairs]


def test_the_library_changes_neither_the_environment_nor_the_allocator(tmp_path, monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setattr("postnorm.scripts.allocator.tune_cpu_memory", pytest.fail)
    train(make_capital_pairs(50), tmp_path / "m", **QUICK)
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY" not in os.environ


@pytest.mark.filterwarnings("error::FutureWarning")
def test_gradient_checkpointing_changes_no_weight_and_gives_no_warning(tmp_path, caplog):
    pairs, options = make_capital_pairs(50), QUICK | {"cpu_kernels": False}
    results = [train(pairs, tmp_path / str(on), gradient_checkpointing=on, **options) for on in (False, True)]
    assert_same_weights(*(result.output_dir for result in results), atol=1e-4, rtol=0)
    assert results[1].settings["activation_checkpointing"]
    assert "deprecated" not in caplog.text


def test_sentences_are_augmented_by_default_and_not_under_an_older_recipe(tmp_path):
    sentences = [" ".join(RNG.choices(WORDS[:900], k=6)).capitalize() + "." for _ in range(1200)]
    pairs = [(sentence, sentence.translate(str.maketrans("aeiou", "eioua"))) for sentence in sentences]
    (tmp_path / "old.yaml").write_text("format_version: 1\ndropout: 0.1\n")
    for name, recipe in (("new", None), ("old", tmp_path / "old.yaml")):
        result = train(pairs, tmp_path / name, recipe=recipe, **(QUICK | {"max_steps": 2, "num_beams": 1}))
        policy = json.loads((tmp_path / name / "config.json").read_bytes())["text_policy"]
        assert result.settings["augment_data"] == policy["is_augmented"] == (name == "new")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "new", tmp_path / "old")


def test_a_model_of_several_source_columns_remembers_them_through_its_recipe_and_fine_tuning(tmp_path):
    table = tmp_path / "table.tsv"
    suffixes = {"N;SG": "a", "N;PL": "en"}
    table.write_text(
        "".join(f"{word}\t{word}{suffixes[tags]}\t{tags}\n" for word in make_words(60) for tags in suffixes)
    )
    first = train(table, tmp_path / "first", source_column=[1, 3], target_column=2, **QUICK)
    assert (first.settings["source_column"], first.settings["source_tokens"]) == ("1,3", "characters")
    train(table, tmp_path / "second", recipe=tmp_path / "first/recipe.yaml", use_cpu=True)
    assert_same_weights(tmp_path / "first", tmp_path / "second")
    train(table, tmp_path / "tuned", init_from=tmp_path / "first", max_steps=2, use_cpu=True)
    configs = [json.loads((tmp_path / name / "config.json").read_bytes()) for name in ("first", "tuned")]
    assert len(configs[0]["source_fields"]) == 2
    assert configs[0]["source_fields"] == configs[1]["source_fields"]


def test_dropped_pairs_are_listed_outside_the_model_unless_filtering_is_off(tmp_path, capsys):
    pairs = [*((text, text[::-1]) for text in SAMPLES["sentences"]), ("a short source", " ".join(WORDS[:60]))]
    for is_filtered in (True, False):
        result = train(pairs, tmp_path / str(is_filtered), filter_pairs=is_filtered, **(QUICK | {"max_steps": 1}))
        listed_paths = re.findall(r"are listed in (.*\.jsonl)", capsys.readouterr().err)
        assert ["a short source" in Path(path).read_text() for path in listed_paths] == [True] * is_filtered
        assert not any(b"a short source" in path.read_bytes() for path in result.output_dir.iterdir())


def test_a_diverging_run_stops_and_says_what_to_try(tmp_path):
    with pytest.raises(PostNormError, match="diverged.*--learning_rate"):
        train(make_capital_pairs(100), tmp_path / "m", **(QUICK | {"learning_rate": 1e4, "save_steps": 4}))
    assert sorted(path.name for path in (tmp_path / "m").glob("[!.]*")) == ["curves.png", "recipe.yaml"]
    assert train(make_capital_pairs(100), tmp_path / "m", **QUICK).steps == 12


def test_a_run_logs_to_tensorboard_and_leaves_its_curves(command, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(100))
    assert (
        command(
            "train",
            "--train",
            pairs,
            "--output_dir",
            tmp_path / "m",
            *format_flags(QUICK),
            "--report_to",
            "tensorboard",
        )[0]
        == 0
    )
    tags = {
        tag
        for file in (tmp_path / "m").rglob("events.*")
        for tag in EventAccumulator(str(file)).Reload().Tags()["scalars"]
    }
    assert {"train/loss", "train/learning_rate", "eval/token_error_rate"} <= tags
    assert imread(tmp_path / "m/curves.png").std() > 0


def test_a_collapsed_model_says_so(tmp_path, capsys, trained):
    rng = random.Random(0)
    pairs = [(word, "A" if rng.random() < 0.3 else rng.choice("BCDEFGHIJKLMNOP")) for word in make_words(3000)]
    train(pairs, tmp_path / "m", **(QUICK | {"max_steps": 60}))
    assert "collapsed" in capsys.readouterr().err
    assert "collapsed" in (tmp_path / "m/README.md").read_text(encoding="utf-8")
    assert "collapsed" not in (trained / "README.md").read_text(encoding="utf-8")


def test_fine_tuning_keeps_what_was_learnt_and_learns_new_symbols(trained, tmp_path):
    options = {"init_from": trained, "use_cpu": True, "bf16": False}
    train(make_capital_pairs(100, seed=5), tmp_path / "brief", max_steps=2, **options)
    assert Translator.from_pretrained(tmp_path / "brief").translate(["face", "bad"]) == ["FACE", "BAD"]

    pairs = [(word, word.upper()) for word in make_words(400, letters="abcdeжщ")]
    train(pairs, tmp_path / "more", max_steps=200, learning_rate=0.01, dropout=0, **options)
    assert Translator.from_pretrained(tmp_path / "more").translate("жaщ") == "ЖAЩ"
    assert str(trained) not in "".join(path.read_text("utf-8") for path in (tmp_path / "more").glob("*.[jym][sad]*"))
    with pytest.raises(PostNormError, match="d_model cannot be set with --init_from"):
        train(pairs, tmp_path / "wider", d_model=64, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_default_settings_learn_to_reverse_strings(seed, tmp_path):
    strings = make_words(2300, seed, "abcdefghijklmnopqrstuvwxyz", (3, 10))
    train([(text, text[::-1]) for text in strings[:2000]], tmp_path / "m", seed=seed)
    outputs = Translator.from_pretrained(tmp_path / "m").translate(strings[2000:])
    assert sum(output == text[::-1] for output, text in zip(outputs, strings[2000:], strict=True)) >= 0.95 * 300
