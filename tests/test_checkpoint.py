"""A model directory is validated as a whole before anything runs."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from postnorm import PostNormError, PostNormForConditionalGeneration, PostNormTokenizer, Translator
from postnorm.loading import load_model

WEIGHT_NAME = "model.encoder.layers.0.feed_forward.fc1.weight"
FILE_NAMES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@pytest.fixture
def directory(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


def assert_refused(directory, message):
    for load in (Translator.from_pretrained, load_model):
        with pytest.raises(PostNormError, match=message):
            load(directory)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_a_truncated_or_missing_file_is_named(directory, file_name):
    path = directory / file_name
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused(directory, f"/{file_name} is damaged")
    path.unlink()
    assert_refused(directory, f"/{file_name} is missing|no {file_name}")


@pytest.mark.parametrize(
    ("change_weights", "message"),
    [
        (lambda weights: weights.pop(WEIGHT_NAME), "fc1.weight is missing"),
        (lambda weights: weights.update({WEIGHT_NAME: weights[WEIGHT_NAME][1:]}), "fc1.weight has shape"),
        (lambda weights: weights.update({WEIGHT_NAME: weights[WEIGHT_NAME] * np.nan}), "fc1.weight contains NaN"),
        (lambda weights: weights.update({WEIGHT_NAME: weights[WEIGHT_NAME].astype(np.int8)}), "dtype I8"),
        (lambda weights: weights.update({WEIGHT_NAME.replace("0", "1"): weights[WEIGHT_NAME]}), "no weight named"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(directory, change_weights, message):
    weights = load_file(directory / "model.safetensors")
    change_weights(weights)
    save_file(weights, directory / "model.safetensors")
    assert_refused(directory, f"model.safetensors .*{message}")


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"d_model": "32"}, "config.json .*d_model must be a positive integer"),
        ("config.json", {"decoder_layers": 10**9}, "config.json .*decoder_layers must be at most"),
        ("config.json", {"num_heads": 2}, "but config.json implies"),
        ("config.json", {"layer_norm_eps": None}, "config.json .*layer_norm_eps"),
        ("config.json", {"eos_token_id": 5}, "eos_token_id is 5 in config.json"),
        ("generation_config.json", {"decoder_start_token_id": 5000}, "generation_config.json .*below vocab_size"),
        ("generation_config.json", {"eos_token_id": 5}, "5 in generation_config.json"),
        ("tokenizer_config.json", {"model_max_length": -1}, "tokenizer_config.json .*model_max_length"),
    ],
    ids=str,
)
def test_an_invalid_field_is_named(directory, file_name, changes, message):
    path = directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(directory, message)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_tokenizer_larger_than_the_embeddings_is_refused(directory, side):
    model, tokenizer = load_model(directory, "cpu")
    (tokenizer if side == "source" else tokenizer.target).add_tokens(["xyz"])
    with pytest.raises(PostNormError, match="the tokenizer has .* tokens, but the model has"):
        Translator(model, tokenizer).translate("face")
    tokenizer.save_pretrained(directory)
    assert_refused(directory, "tokenizer.json .*the tokenizer has .* tokens, but the model has")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_sharded_checkpoint_in_any_precision_loads_as_transformers_loads_it(directory, dtype):
    expected = PostNormForConditionalGeneration.from_pretrained(directory, dtype=dtype)
    (directory / "model.safetensors").unlink()
    expected.save_pretrained(directory, max_shard_size="10KB")
    torch.testing.assert_close(load_model(directory, "cpu")[0].state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert Translator.from_pretrained(directory, device="cpu").translate("face") == "FACE"


def test_the_torch_model_is_built_from_what_was_read(directory):
    translator, expected = (
        Translator.from_pretrained(directory, device="cpu"),
        PostNormTokenizer.from_pretrained(directory),
    )
    shutil.rmtree(directory)
    batch = translator.tokenizer(["fa<eos>ce"], text_target=["FACE"])
    assert batch == expected(["fa<eos>ce"], text_target=["FACE"])
    assert translator.model.lm_head.weight is translator.model.model.decoder.embed_tokens.weight
    assert translator.translate("face") == "FACE"
