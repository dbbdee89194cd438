"""Each export, run by its own runtime, against generate()."""

import json
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import ctranslate2
import pytest
import torch
from full_disk import limit_file_size
from helpers import BOS, PAD, ROOT, make_batch, make_model, make_words, run_without_postnorm
from tokenizers import Tokenizer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MarianMTModel

import postnorm
from postnorm import PostNormError, train_tokenizer
from postnorm.loading import load_model
from postnorm.modeling.layers import compute_sinusoids

TEXTS = [*make_words(12, seed=5), "a", "abcdefgh", "a <eos>", "é"]
VARIANTS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False, "output_bias": True, "scale_embedding": False},
    "separate": {"source_vocab_size": 45, "activation_function": "swish", "decoder_layers": 3},
    "odd": {"d_model": 15, "num_heads": 3, "activation_function": "gelu"},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
NO_ONNXRUNTIME = "onnxruntime is not installed; it has no build for Python 3.15"
requires_onnxruntime = pytest.mark.skipif(find_spec("onnxruntime") is None, reason=NO_ONNXRUNTIME)
pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


def write_model(directory, **overrides):
    """A random model, with more embeddings than tokens. If it has a bias, that favours <pad> and <bos>."""
    model = make_model(**overrides)
    model.generation_config.max_length = 12
    if model.config.output_bias:
        model.lm_head.bias.data[[PAD, BOS]] = 20
    model.save_pretrained(directory)
    joint = model.config.source_vocab_size is None
    train_tokenizer(TEXTS[:-1], ["X Y Z"], kind="characters", joint=joint).save_pretrained(directory)
    return directory


def generate_greedily(directory):
    model, tokenizer = load_model(directory, "cpu")
    options = {"num_beams": 1, "max_length": model.generation_config.max_length}  # an export has only this fixed limit
    return model.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), **options).tolist()


def generate_with_marian(directory):
    batch = AutoTokenizer.from_pretrained(directory)(TEXTS, padding=True, return_tensors="pt")
    return MarianMTModel.from_pretrained(directory).generate(**batch, num_beams=1).tolist()


def assert_same_in_ctranslate2(model, directory):
    postnorm.export(model, directory, to="ctranslate2")
    source = Tokenizer.from_file(str(directory / "tokenizer.json"))
    source.encode_special_tokens = True
    expected = [[token for token in row[1:] if token != PAD] for row in generate_greedily(model)]
    options = {"beam_size": 1, "min_decoding_length": 0, "max_decoding_length": max(map(len, expected))}
    translator = ctranslate2.Translator(str(directory), compute_type="float32", intra_threads=1)
    results = translator.translate_batch(
        [source.encode(text).tokens for text in TEXTS], return_end_token=True, **options
    )
    (vocabulary_path,) = [*directory.glob("shared_vocabulary.json"), *directory.glob("target_vocabulary.json")]
    vocabulary = json.loads(vocabulary_path.read_text())
    assert [list(map(vocabulary.index, result.hypotheses[0])) for result in results] == expected


def run_documented_onnx_loop(directory):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/converting.md").read_text(encoding="utf-8"), re.DOTALL)
    (loop,) = [block for block in blocks if "InferenceSession" in block]
    block_imports = "sys.modules['torch'] = sys.modules['transformers'] = None"
    code = f"{block_imports}\n{loop.replace('my-onnx', directory.as_posix())}\nprint(generate_greedily({TEXTS!a}))"
    return json.loads(run_without_postnorm(code).splitlines()[-1])


@every_variant
def test_marian_gives_the_same_logits_and_tokens_and_converts_back(variant, tmp_path):
    model = write_model(tmp_path / "model", **variant)
    directory = postnorm.export(model, tmp_path / "marian", to="marian").output_dir
    assert generate_with_marian(directory) == generate_greedily(model)
    original, tokenizer = load_model(model, "cpu")
    expected = original(**make_batch()).logits
    actual = AutoModelForSeq2SeqLM.from_pretrained(directory)(**make_batch()).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)

    restored, restored_tokenizer = load_model(postnorm.convert(directory, tmp_path / "restored").output_dir, "cpu")
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert restored_tokenizer(TEXTS, text_target=TEXTS) == tokenizer(TEXTS, text_target=TEXTS)


@pytest.mark.slow
def test_a_trained_model_runs_as_marian_without_postnorm(trained, tmp_path):
    postnorm.export(trained, tmp_path, to="marian")
    assert not list(tmp_path.rglob("*.py"))
    code = f"""
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
model = AutoModelForSeq2SeqLM.from_pretrained({str(tmp_path)!r}, trust_remote_code=False)
tokenizer = AutoTokenizer.from_pretrained({str(tmp_path)!r}, trust_remote_code=False)
print(model.generate(**tokenizer({TEXTS!a}, padding=True, return_tensors="pt"), num_beams=1).tolist())
"""
    rows = zip(TEXTS, json.loads(run_without_postnorm(code)), generate_greedily(trained), strict=True)
    for text, actual, expected in rows:
        if text != "a <eos>":  # MarianTokenizer reads a run of unknown characters as one <unk>
            assert [token for token in actual if token != PAD] == [token for token in expected if token != PAD]


@pytest.mark.parametrize("variant", [*VARIANTS.values(), {"layer_norm_eps": 0.1}], ids=[*VARIANTS, "eps"])
def test_ctranslate2_gives_the_same_greedy_tokens(variant, tmp_path):
    assert_same_in_ctranslate2(write_model(tmp_path / "model", **variant), tmp_path / "out")


@pytest.mark.slow
def test_a_trained_model_gives_the_same_greedy_tokens_in_ctranslate2(trained, tmp_path):
    assert_same_in_ctranslate2(trained, tmp_path / "ctranslate2")


@pytest.mark.slow
@requires_onnxruntime
def test_a_trained_model_gives_the_same_greedy_tokens_in_onnx(trained, tmp_path):
    assert run_documented_onnx_loop(
        postnorm.export(trained, tmp_path / "onnx", to="onnx").output_dir
    ) == generate_greedily(trained)


@pytest.fixture(scope="module")
def onnx(tmp_path_factory):
    """A model that neither of the other formats can represent, and its export."""
    pytest.importorskip("onnxruntime", reason=NO_ONNXRUNTIME)
    unusual = {"d_k": 3, "d_v": 5, "activation_function": "tanh", "encoder_layers": 1, "source_vocab_size": 45}
    model = write_model(tmp_path_factory.mktemp("model"), **unusual, **VARIANTS["untied"])
    return model, postnorm.export(model, tmp_path_factory.mktemp("onnx"), to="onnx").output_dir


def test_the_documented_onnx_loop_gives_the_same_greedy_tokens(onnx):
    model, directory = onnx
    assert run_documented_onnx_loop(directory) == generate_greedily(model)


@pytest.mark.parametrize("lengths", [[(1, 1)], [(40, 3), (7, 30), (1, 2), (9, 9), (2, 5)], [(1100, 2)]])
def test_onnx_gives_the_same_logits_at_any_size(lengths, onnx):
    import onnxruntime

    model, batch = load_model(onnx[0], "cpu")[0], make_batch(lengths)
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(batch.pop("labels"))
    expected = model(**batch, decoder_input_ids=decoder_input_ids).logits
    encoder, decoder = (onnxruntime.InferenceSession(onnx[1] / f"{name}.onnx") for name in ("encoder", "decoder"))
    names = [output.name for output in encoder.get_outputs()]
    state = dict(zip(names, encoder.run(None, {name: value.numpy() for name, value in batch.items()}), strict=True))
    for step, tokens in enumerate(decoder_input_ids.T):
        inputs = {"tokens": tokens.numpy(), "attention_mask": batch["attention_mask"].numpy()}
        logits, *cache = decoder.run(None, state | inputs)
        state |= zip(names, cache, strict=False)
        torch.testing.assert_close(torch.from_numpy(logits), expected[:, step], rtol=0, atol=1e-4)


def test_onnx_files_hold_no_local_path(onnx):
    for path in onnx[1].iterdir():
        assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("to", "setting", "value"),
    [
        ("marian", "d_k", 3),
        ("marian", "layer_norm_eps", 0.1),
        ("ctranslate2", "d_v", 3),
        ("ctranslate2", "activation_function", "mish"),
    ],
)
def test_a_model_that_a_format_cannot_represent_is_refused_with_the_reason(to, setting, value, command, tmp_path):
    model = write_model(tmp_path / "model", **{setting: value})
    code, out, err = command("export", model, "--to", to, "--output_dir", tmp_path / "out")
    assert (code, out) == (1, "")
    assert setting.removesuffix("_function") in err
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    "to", ["marian", "ctranslate2", pytest.param("onnx", marks=[pytest.mark.slow, requires_onnxruntime])]
)
def test_an_export_that_differs_from_the_model_is_not_kept(to, monkeypatch, tmp_path):
    exporter = import_module(f"postnorm.conversion.to_{to}")
    write, other = exporter.write_model, make_model()
    other.model.decoder.layers[0].feed_forward.fc2.bias.data[0] += 0.1
    monkeypatch.setattr(exporter, "write_model", lambda _, tokenizer, directory: write(other, tokenizer, directory))
    model = write_model(tmp_path / "model")
    with pytest.raises(PostNormError, match="scores differ"):
        postnorm.export(model, tmp_path / "out", to=to)
    assert list(tmp_path.iterdir()) == [model]


def test_existing_files_are_not_modified(command, tmp_path):
    model = write_model(tmp_path / "model")
    before = {path: path.read_bytes() for path in model.iterdir()}
    for existing_path in (model, model / "config.json"):
        code, _, err = command("export", model, "--to", "marian", "--output_dir", existing_path)
        assert code == 1
        assert "already exists" in err
    assert {path: path.read_bytes() for path in model.iterdir()} == before


@pytest.mark.parametrize(
    ("to", "module"), [("ctranslate2", "ctranslate2"), pytest.param("onnx", "onnxscript", marks=requires_onnxruntime)]
)
def test_a_missing_package_is_named(to, module, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(PostNormError, match=rf"pip install .*{module}$"):
        postnorm.export("any", tmp_path, to=to)


def test_an_unknown_format_is_named(tmp_path):
    with pytest.raises(PostNormError, match="'gguf'"):
        postnorm.export("any", tmp_path, to="gguf")


def test_onnx_on_a_python_without_onnxruntime_names_the_version_to_use(monkeypatch, command, tmp_path):
    monkeypatch.setattr("postnorm.conversion.exporting.find_spec", lambda name: None)
    monkeypatch.setattr("postnorm.conversion.exporting.sys", SimpleNamespace(version_info=(3, 15)))
    code, _, err = command("export", "any", "--to", "onnx", "--output_dir", tmp_path)
    assert code == 1
    assert "Run the export on Python 3.14" in err


def test_the_onnx_graphs_have_no_float64_value(onnx):
    from onnx import TensorProto, load, shape_inference

    for path in onnx[1].glob("*.onnx"):
        graph = shape_inference.infer_shapes(load(path)).graph
        types = {value.type.tensor_type.elem_type for value in graph.value_info}
        types |= {tensor.data_type for tensor in graph.initializer}
        assert TensorProto.FLOAT in types
        assert TensorProto.DOUBLE not in types


@requires_onnxruntime
def test_the_float32_sinusoids_stay_accurate_at_large_positions():
    from postnorm.conversion.to_onnx import Float32PositionalEncoding

    positions = torch.tensor([0, 1, 7, 1000, 30_000])
    actual = Float32PositionalEncoding(make_model().config)(torch.zeros(5, 32), positions)
    torch.testing.assert_close(actual, compute_sinusoids(positions, 32).float(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("kinds", "source", "target"),
    [
        (("characters", "words"), "café au lait", "k a f é tʰ"),
        (("words", "characters"), "ei bi: eit∫", "한국 어 é"),
    ],
)
def test_marians_tokenizer_handles_both_of_two_vocabularies(kinds, source, target, tmp_path):
    tokenizer = train_tokenizer([source], [target], kind=kinds[0], target_kind=kinds[1])
    tokenizer.save_pretrained(tmp_path / "model")
    make_model(source_vocab_size=45).save_pretrained(tmp_path / "model")
    exported = AutoTokenizer.from_pretrained(
        postnorm.export(tmp_path / "model", tmp_path / "out", to="marian").output_dir
    )
    batch = exported([source], text_target=[target])
    assert batch == tokenizer([source], text_target=[target])
    assert exported.decode(batch["labels"], skip_special_tokens=True) == [target]


def test_two_bpe_vocabularies_are_refused_for_marian(tmp_path):
    tokenizer = train_tokenizer(["a b"], ["c d"], joint=False)
    model = make_model(vocab_size=len(tokenizer.target), source_vocab_size=len(tokenizer))
    with pytest.raises(PostNormError, match="two separate BPE vocabularies"):
        postnorm.export(model, tmp_path / "out", to="marian", tokenizer=tokenizer)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("to", ["marian", "ctranslate2"])
@pytest.mark.parametrize("byte_count", [100, 20_000])
def test_a_full_disk_gets_one_message_and_leaves_nothing(to, byte_count, command, tmp_path):
    model = write_model(tmp_path / "model")
    import_module(f"postnorm.conversion.to_{to}")
    with limit_file_size(byte_count):
        code, out, err = command("export", model, "--to", to, "--output_dir", tmp_path / "out")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert "could not write" in err
    assert list(tmp_path.iterdir()) == [model]


def test_an_existing_empty_directory_is_kept_and_files_follow_the_umask(tmp_path):
    model, directory = write_model(tmp_path / "model"), tmp_path / "out"
    directory.mkdir()
    inode, previous_umask = directory.stat().st_ino, os.umask(0o027)
    try:
        postnorm.export(model, directory, to="marian")
    finally:
        os.umask(previous_umask)
    assert directory.stat().st_ino == inode
    assert {path.stat().st_mode & 0o777 for path in directory.rglob("*") if path.is_file()} == {0o640}
    assert not list(directory.glob(".*"))


def test_source_fields_with_two_vocabularies_are_refused_for_marian(tmp_path):
    model = write_model(tmp_path / "model", source_vocab_size=45, source_fields=["text", "tags"])
    with pytest.raises(PostNormError, match="tab-separated fields"):
        postnorm.export(model, tmp_path / "out", to="marian")
