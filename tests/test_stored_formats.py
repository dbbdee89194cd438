"""What users stored opens in every later release. tests/stored/N* was written at format version N: never rewrite it."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from postnorm import PostNormConfig, PostNormError, Translator, train
from postnorm.migrations import (
    CONFIG_FORMAT_VERSION,
    DISABLED_FEATURES,
    migrate_model_config,
    migrate_recipe,
    migrate_run_record,
)

every_version = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def measure_distance(first_directory, second_directory):
    """The median difference of a weight. Adam amplifies rounding errors where a gradient is near zero."""
    first, second = (load_file(directory / "model.safetensors") for directory in (first_directory, second_directory))
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).abs().median()


@every_version
def test_a_model_and_its_tokenizer_give_the_stored_outputs(stored):
    loaded, expected = (
        Translator.from_pretrained(stored / "model", device="cpu"),
        json.loads((stored / "outputs.json").read_text()),
    )
    batch = loaded.tokenizer("abé ж", text_target="A B É")
    assert dict(batch) == expected["batch"]
    logits = loaded.model(**batch.convert_to_tensors("pt", prepend_batch_axis=True)).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-5, rtol=0)


@every_version
def test_a_checkpoint_resumes_under_its_recipe(stored, tmp_path):
    options = {"recipe": stored / "model/recipe.yaml", "resume_from_checkpoint": stored / "checkpoint-4"}
    assert train(stored / "pairs.tsv", tmp_path / "m", use_cpu=True, save_total_limit=1, **options).steps == 6
    assert measure_distance(tmp_path / "m", stored / "model") < 1e-5
    # A run can end by restoring the best weights of an earlier step, so the last two steps are checked separately.
    assert 1e-4 < measure_distance(tmp_path / "m/checkpoint-6", stored / "checkpoint-4") < 0.02
    state = torch.load(tmp_path / "m/checkpoint-6/optimizer.pt")["state"][0]
    assert state.get("step", state.get("steps")) == 6


@every_version
def test_a_recipe_runs_with_its_settings_and_without_later_features(stored, tmp_path):
    expected = yaml.safe_load((stored / "model/recipe.yaml").read_text())
    version = expected.pop("format_version")
    expected |= {
        name: value for later, off in DISABLED_FEATURES.items() if later > version for name, value in off.items()
    }
    result = train(stored / "pairs.tsv", tmp_path / "m", recipe=stored / "model/recipe.yaml", use_cpu=True)
    assert {name: result.settings[name] for name in expected} == expected
    if stored.name != "1":  # version 0.1.0 drew other dropout masks
        assert measure_distance(tmp_path / "m", stored / "model") < 1e-5


@pytest.mark.parametrize("migrate", [migrate_recipe, migrate_run_record, migrate_model_config])
def test_a_later_format_is_refused(migrate):
    with pytest.raises(PostNormError, match="later postnorm"):
        migrate({"format_version": 99}, "file")


def test_a_config_without_split_sentences_splits_only_if_it_was_trained_on_subwords():
    assert migrate_model_config({"output_length_ratio": 2.0}, source_is_subwords=True)["split_sentences"]
    assert not migrate_model_config({"output_length_ratio": 2.0}, source_is_subwords=False)["split_sentences"]
    assert not migrate_model_config({}, source_is_subwords=True)["split_sentences"]
    assert PostNormConfig().format_version == CONFIG_FORMAT_VERSION
