"""The settings schema, precedence, recipes, and the rules that choose the defaults."""

import random
import sys
from dataclasses import fields, replace

import pytest
import yaml
from helpers import ROOT, make_words, run_program

from postnorm import PostNormConfig, PostNormError
from postnorm.data.text_profile import TextProfile
from postnorm.training.building import TRAINER_TYPES
from postnorm.training.config import overrides as overrides_module
from postnorm.training.config.defaults import Hardware, TokenStatistics, Workload
from postnorm.training.config.recipes import format_recipe
from postnorm.training.config.resolution import CorpusFacts, SchedulePlanner, resolve_data_config, resolve_train_config
from postnorm.training.config.schema import MODEL, SCHEMA, iter_group

RNG = random.Random(0)
WORDS = make_words(3000, letters="abcdefghijklmnopqrstuvwxyz", lengths=(3, 9))
HANZI = [chr(0x4E00 + number) for number in range(900)]
SAMPLES = {
    "words": WORDS[:300],
    "names": [" ".join(RNG.choices(WORDS, k=RNG.randint(1, 3))) for _ in range(300)],
    "phones": [" ".join(RNG.choices(["tʰ", "ɑ̃", "a", "k", "t͡ʃ", "iː", "AH0", "˧˥"], k=6)) for _ in range(300)],
    "sentences": [" ".join(RNG.choices(WORDS, k=9)) for _ in range(300)],
    "repeated sentences": [" ".join(RNG.choices(WORDS[:400], k=9)) for _ in range(100)] * 3,
    "chinese names": ["".join(RNG.choices(HANZI, k=3)) for _ in range(300)],
    "chinese": ["".join(RNG.choices(HANZI, k=9)) + "。" for _ in range(300)],
    "long strings": make_words(300, letters="acgt", lengths=(40, 80)),
}
CPU, GPU = Hardware("cpu", 1, "no"), Hardware("cuda", 1, "bf16")


def load_overrides(recipe=None, **options):
    return overrides_module.load_overrides(recipe, options, TRAINER_TYPES)


def resolve_data(source, target, **overrides):
    profiles = (TextProfile.from_texts(SAMPLES[name]) for name in (source, target))
    return resolve_data_config(overrides, CorpusFacts(*profiles, 300, 1, ("deu", None), True), None)


def resolve_training(token_count, is_sentences=False, hardware=CPU, initial_d_model=None, **overrides):
    pair_tokens = 30 if is_sentences else 16
    statistics = TokenStatistics(token_count // pair_tokens, token_count, 40, 2.0, 500 * pair_tokens, 40)

    def count_epoch_steps(settings):
        return token_count // (settings.get("batch_tokens") or settings["per_device_train_batch_size"] * pair_tokens)

    workload = Workload(statistics, hardware, is_sentences, initial_d_model)
    return resolve_train_config(SchedulePlanner.create(overrides, workload, count_epoch_steps), pytest.fail)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("words", "phones", ("characters", "words", False, "words")),
        ("phones", "words", ("words", "characters", False, "words")),
        ("words", "words", ("characters", "characters", True, "words")),
        ("names", "chinese names", ("characters", "characters", False, "words")),
        ("long strings", "long strings", ("characters", "characters", True, "words")),
        ("sentences", "sentences", ("subwords", "subwords", True, "sentences")),
        ("repeated sentences", "repeated sentences", ("subwords", "subwords", True, "sentences")),
        ("sentences", "chinese", ("subwords", "subwords", False, "sentences")),
        ("chinese", "chinese", ("subwords", "subwords", True, "sentences")),
    ],
)
def test_tokens_are_chosen_from_the_text_of_each_side(source, target, expected):
    config = resolve_data(source, target)
    assert (config.source_tokens, config.target_tokens, config.joint_vocabulary, config.segment_type) == expected


def test_sentences_or_words_is_independent_of_the_kind_of_token():
    assert resolve_data("sentences", "sentences", source_tokens="characters", target_tokens="characters").is_sentences
    assert not resolve_data("words", "words", source_tokens="subwords", target_tokens="subwords").is_sentences


def test_a_language_is_stored_in_its_normal_form():
    assert resolve_data("words", "words").source_lang == "de"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "soap"),
        ({"token_count": 20_000}, "adamw_torch_fused"),
        ({"is_sentences": True}, "adamw_torch_fused"),
        ({"initial_d_model": 128}, "adamw_torch_fused"),
        ({"d_model": 256}, "adamw_torch_fused"),
        ({"hardware": replace(CPU, process_count=2)}, "adamw_torch_fused"),
        ({"optim_args": "amsgrad=False"}, "adamw_torch_fused"),
        ({"optim": "adamw_torch"}, "adamw_torch"),
        ({"optim": "soap", "d_model": 512, "hardware": GPU}, "soap"),
    ],
)
def test_soap_is_chosen_for_a_narrow_new_model_of_a_lexicon_on_a_cpu(changes, expected):
    config = resolve_training(**{"token_count": 130_000} | changes)
    assert (config.optim, config.adam_beta1) == (expected, 0.85 if expected == "soap" else 0.9)


@pytest.mark.parametrize(
    ("token_count", "is_sentences", "hardware", "expected"),
    [
        (20_000, False, CPU, (2, 2, 128)),
        (130_000, False, CPU, (3, 2, 128)),
        (900_000, True, CPU, (4, 4, 128)),
        (5_000_000, True, CPU, (4, 4, 256)),
        (50_000_000, True, CPU, (4, 4, 256)),
        (50_000_000, True, GPU, (6, 6, 512)),
    ],
)
def test_the_model_grows_with_the_corpus(token_count, is_sentences, hardware, expected):
    config = resolve_training(token_count, is_sentences, hardware)
    assert (config.encoder_layers, config.decoder_layers, config.d_model) == expected


def test_sentences_get_token_batches_and_words_random_ones():
    sentences, lexicon = resolve_training(900_000, is_sentences=True), resolve_training(900_000)
    assert (sentences.batch_tokens, sentences.per_device_train_batch_size) == (2816, None)
    assert (lexicon.batch_tokens, lexicon.per_device_train_batch_size) == (None, 2816 // 16)
    assert (sentences.metric_for_best_model, lexicon.metric_for_best_model) == ("chrf", "token_error_rate")
    assert resolve_training(900_000, batch_tokens=99).per_device_train_batch_size is None


def test_regularisation_and_intervals_follow_the_length_of_the_run():
    short, long = (resolve_training(900_000, is_sentences=True, num_train_epochs=epochs) for epochs in (10, 200))
    assert (short.dropout, long.dropout) == (0.1, 0.3)
    assert long.weight_decay < short.weight_decay == 0.1
    assert (short.warmup_steps, long.warmup_steps) == (short.max_steps // 10, 4000)
    assert 2 <= short.max_steps / short.eval_steps < long.max_steps / long.eval_steps <= 40
    assert resolve_training(900_000, is_sentences=True, num_train_epochs=10, max_steps=7).max_steps == 7


def test_the_learning_rate_falls_with_width_and_when_fine_tuning():
    configs = [resolve_training(900_000, **changes) for changes in ({}, {"d_model": 512}, {"initial_d_model": 128})]
    assert [config.learning_rate for config in configs] == [0.003, 0.0011, 0.00075]
    assert configs[2].d_model is None


def test_the_precision_that_ran_is_in_the_recipe():
    recipe = yaml.safe_load(format_recipe(resolve_training(900_000, hardware=GPU).to_settings()))
    assert (recipe["bf16"], recipe["fp16"]) == (True, False)


def test_options_override_a_recipe_and_its_alternatives():
    options = {"max_steps": "7", "batch_tokens": "99", "preset": "tiny", "d_ff": 64, "learning_rate": "1e-2"}
    settings = load_overrides("tutorial", **options, optim="soap", dtype="bfloat16")
    assert not {"num_train_epochs", "per_device_train_batch_size", "optim_args"} & settings.keys()
    assert [settings[name] for name in ("max_steps", "d_model", "d_ff", "learning_rate")] == [7, 128, 64, 0.01]
    assert settings["bf16"]


def test_the_paper_recipe_peaks_at_the_papers_rate():
    settings = load_overrides("paper")
    assert settings["learning_rate"] == pytest.approx((settings["d_model"] * settings["warmup_steps"]) ** -0.5)


@pytest.mark.parametrize("name", ["warmup_steps", "learning_rate", "logging_steps", "optim", "run_name"])
def test_an_option_without_its_value_is_refused(name):
    with pytest.raises(PostNormError, match=f"{name} needs a value"):
        load_overrides(**{name: True})


def test_the_command_refuses_a_flag_without_its_value(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("train", "--train", "pairs.tsv", "--output_dir", "m", "--warmup_steps")
    assert "--warmup_steps: expected one argument" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["push_to_hub", "hub_model_id", "hub_token", "report_to", "trackio_space_id", "resume_from_checkpoint"]
)
def test_a_recipe_cannot_say_where_data_goes(name, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"dropout: 0.1\n{name}: true\n")
    with pytest.raises(PostNormError, match=f"sets {name}"):
        load_overrides(tmp_path / "recipe.yaml")
    assert name not in format_recipe({name: "value"})


@pytest.mark.parametrize(
    ("header", "expected"), [("format_version: 1\n", False), ("format_version: 2\n", None), ("", None)]
)
def test_a_later_feature_is_off_in_an_older_recipe_unless_requested(header, expected, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"{header}dropout: 0.1\n")
    assert load_overrides(tmp_path / "recipe.yaml").get("augment_data") is expected
    assert load_overrides(tmp_path / "recipe.yaml", augment_data=True)["augment_data"]


def test_the_model_settings_are_config_fields():
    assert {setting.name for setting in iter_group(MODEL)} - {"preset"} <= {one.name for one in fields(PostNormConfig)}


def test_help_and_the_manual_list_every_setting_and_the_config_package_imports_no_torch():
    code = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import postnorm.training.config.resolution
from postnorm.scripts import main
main(["train", "--help"])
"""
    help_text, manual = run_program(sys.executable, "-c", code), (ROOT / "docs/training.md").read_text(encoding="utf-8")
    for name in (name for name, setting in SCHEMA.items() if setting.metadata["group"]):
        assert f"--{name} " in help_text
        assert f"`--{name}`" in manual
    assert "(default: 15)" in " ".join(help_text.split())
