"""The code that is saved with a model, under the library versions and loading options of other people."""

import ast
import json
import os
import sys

import pytest
import torch
from helpers import ROOT, make_batch, make_model, run_program
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.dynamic_module_utils import get_relative_imports

from postnorm import PostNormConfig, Translator, train_tokenizer
from postnorm.modeling.compatibility import check_transformers_version

TEXTS = ["face", "bad", "a <eos> xyz", "abcdefgh"]
NEWER_NAMES = {"Self", "override", "batched", "StrEnum", "UTC", "tomllib", "chdir"}  # added in Python 3.11 or later
MODEL_FILES = sorted((ROOT / "modeling").glob("[!_]*.py"))


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "6.0.0.dev0"])
def test_an_unsupported_transformers_is_refused(version, monkeypatch):
    monkeypatch.setattr("postnorm.modeling.compatibility.transformers.__version__", version)
    with pytest.raises(ImportError, match=r"transformers>=5\.4,<6"):
        check_transformers_version()


def test_the_saved_code_is_valid_python_3_10():
    for path in [*MODEL_FILES, ROOT / "tokenization/tokenization_postnorm.py"]:
        tree = ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))
        assert not NEWER_NAMES & {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}


@pytest.mark.parametrize("name", ["configuration_postnorm", "modeling_postnorm", "pipeline_postnorm"])
def test_an_entry_file_imports_all_its_dependencies_directly(name):
    """Older transformers copies only those from a local directory."""
    direct_imports = set(get_relative_imports(ROOT / f"modeling/{name}.py"))
    for module in direct_imports:
        assert set(get_relative_imports(ROOT / f"modeling/{module}.py")) <= direct_imports


@pytest.mark.parametrize("other_device", ["disk", "cpu"])
def test_disk_offload_gives_the_same_results(other_device, tmp_path):
    expected, tokenizer = make_model(), train_tokenizer(TEXTS, kind="characters")
    expected.save_pretrained(tmp_path)
    device_map = {"lm_head": other_device}
    for stack in ("model.encoder", "model.decoder"):
        device_map |= {f"{stack}.embed_tokens": other_device, f"{stack}.layers": "disk"}
    actual = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    assert actual.model.decoder.layers[0].feed_forward.fc1.weight.is_meta
    batch = make_batch()
    for options in ({}, {"loss_only": True}):
        torch.testing.assert_close(actual(**batch, **options).loss, expected(**batch).loss)
    del batch["labels"]
    for num_beams in (1, 4):
        options = {"num_beams": num_beams, "max_new_tokens": 6}
        assert actual.generate(**batch, **options).tolist() == expected.generate(**batch, **options).tolist()
    translations = [Translator(model, tokenizer).translate(TEXTS, max_new_tokens=6) for model in (actual, expected)]
    assert translations[0] == translations[1]


@pytest.fixture(scope="module")
def saved_models(trained, tmp_path_factory):
    """A trained model with two vocabularies, and a random one with subwords, an added token and a deeper decoder."""
    directory, tokenizer = tmp_path_factory.mktemp("random"), train_tokenizer(TEXTS * 2)
    tokenizer.add_tokens(["xyz"])
    model = make_model(vocab_size=len(tokenizer), decoder_layers=3)
    model.generation_config.max_length = 10
    for part in (model, tokenizer):
        part.save_pretrained(directory)
    return trained, directory


def run_client(directories, modules_directory, library_directory=""):
    environment = os.environ | {"PYTHONPATH": str(library_directory), "HF_MODULES_CACHE": str(modules_directory)}
    client = ROOT / "tests/remote_code_client.py"
    return json.loads(
        run_program(sys.executable, client, json.dumps(TEXTS), *directories, env=environment).splitlines()[-1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", ["5.4.0", "5.15.1", None], ids=lambda version: version or "installed")
def test_saved_models_give_the_same_text_on_other_releases(version, saved_models, tmp_path):
    if version:  # torch comes from this environment, so the installation is small
        run_program(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-compile",
            "--target",
            tmp_path / "site",
            f"transformers=={version}",
        )
    report = run_client(saved_models, tmp_path / "modules", tmp_path / "site")
    assert version in (None, report["version"])
    for directory, actual in zip(saved_models, report["results"], strict=True):
        tokenizer, model = AutoTokenizer.from_pretrained(directory), AutoModelForSeq2SeqLM.from_pretrained(directory)
        batch, config = tokenizer(TEXTS, padding=True, return_tensors="pt"), PostNormConfig.from_pretrained(directory)
        for num_beams in (1, 4):
            expected = tokenizer.decode(model.generate(**batch, num_beams=num_beams), skip_special_tokens=True)
            assert actual[f"{num_beams} beams"] == expected
        assert actual["layer counts"] == [config.decoder_layers + 1, config.decoder_layers]
