"""The CPU engine against the model's own layers, and the loading of its kernels."""

import os
import sys
import threading
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import EOS, run_program
from search_helpers import (
    CONFIGS,
    assert_same_hypotheses,
    make_config,
    make_cpu_backend,
    make_sentences,
    make_terminating_model,
    search_hypotheses,
)
from torch.testing import assert_close

from postnorm import PostNormError, Translator
from postnorm.inference.batch import Batch, Sentence
from postnorm.inference.cpu import backend as cpu_backend
from postnorm.inference.cpu import library
from postnorm.inference.cpu.target import get_target
from postnorm.inference.cpu.weights import ACTIVATIONS, quantize_rows
from postnorm.inference.runtime import ModelRuntime
from postnorm.inference.scoring import compute_log_probs
from postnorm.inference.torch_steps import TorchBackend

HOST = get_target(int8=True)
needs_int8 = pytest.mark.skipif(not HOST.supports_int8, reason="int8 needs AVX2")
each_precision = pytest.mark.parametrize("int8", [False, pytest.param(True, marks=needs_int8)])
AVX2_FEATURES = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"


def run_random_paths(backend, config):
    """The outputs of the fifth step along fixed paths, with beams that swap and sources of different lengths."""
    sentences, rng = sorted(make_sentences(7), key=lambda sentence: -len(sentence.source)), np.random.default_rng(0)
    batch = Batch(backend, config, sentences[0], len(sentences))
    batch.fill_slots(deque(sentences))
    batch.requested_tokens, batch.requested_log_probs = rng.integers(4, 39, (7, 3, 2)), np.empty((7, 3, 2), np.float32)
    for position in range(1, 6):
        log_probs, tokens = backend.decode_step(batch, config)
        batch.paths[:] = batch.paths[:, rng.integers(1 if position == 1 else 3, size=3)]
        batch.paths[:, :, position] = np.stack([rng.integers(4, 30, (7, 3)), np.tile(np.arange(3), (7, 1))], -1)
        batch.positions += 1
    return log_probs, tokens, batch.requested_log_probs


def assert_matches_torch(model, int8):
    config = replace(make_config(model, 3, renormalize_logits=model.config.d_k == 5), num_candidates=30)
    expected, expected_tokens, expected_requested = run_random_paths(TorchBackend(model), config)
    actual, tokens, requested = run_random_paths(make_cpu_backend(model, int8), config)
    tolerance = 0.03 * max(np.ptp(expected), 2) if int8 else 1e-5
    assert_close(actual, expected, atol=tolerance, rtol=0)
    assert_close(requested, expected_requested, atol=tolerance, rtol=0)
    assert (tokens[..., :1] == expected_tokens[..., : 3 if int8 else 1]).any(-1).all()
    assert not np.isin(tokens, config.suppress_tokens).any()


@each_precision
@pytest.mark.parametrize("overrides", CONFIGS, ids=str)
def test_a_step_matches_the_torch_layers(overrides, int8):
    assert_matches_torch(make_terminating_model(**overrides), int8)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_matches_torch_on_large_inputs(activation):
    model = make_terminating_model(activation_function=activation)
    for layer in model.model.decoder.layers:
        layer.feed_forward.fc1.bias.data[:8] = torch.tensor([-200, -20, -6, -3, 3, 6, 20, 200])
    assert_matches_torch(model, int8=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu_name", "features", "int8"),
    [
        ("generic", "", False),
        *(pytest.param("haswell", AVX2_FEATURES, int8, marks=needs_int8) for int8 in (False, True)),
    ],
)
def test_kernels_for_processors_with_fewer_features_match_torch(cpu_name, features, int8, monkeypatch):
    """`generic` has no x86 extension, so it compiles the same portable code as ARM."""
    if features and not HOST.has_feature("avx512f"):
        pytest.skip("the other tests cover AVX2 on this processor")
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu_name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    for overrides in CONFIGS:
        assert_matches_torch(make_terminating_model(**overrides), int8)


@each_precision
@pytest.mark.parametrize("num_beams", [1, 4])
def test_results_are_bitwise_equal_in_any_batch_and_with_any_threads(num_beams, int8, monkeypatch):
    model = make_terminating_model(vocab_size=2100)
    backend, config = make_cpu_backend(model, int8), make_config(model, num_beams)
    expected = [search_hypotheses(backend, config, [sentence])[0] for sentence in make_sentences(30)]
    for backend.max_rows, backend.worker_count in ((7, 1), (192, 3)):
        assert search_hypotheses(backend, config, make_sentences(30)) == expected

    monkeypatch.setattr(cpu_backend, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(cpu_backend, "get_thread_count", lambda: 3)
    threads_before, sentences = set(threading.enumerate()), make_sentences(4)
    cpu_backend.search_on_cpu(backend.engine, config, sentences)
    assert [sentence.finished for sentence in sentences] == expected[:4]
    for helper in set(threading.enumerate()) - threads_before:
        helper.join(30)
        assert not helper.is_alive()


@each_precision
def test_scores_of_given_targets_match_torch_and_ignore_int8(int8):
    model = make_terminating_model(vocab_size=700)
    model.generation_config.update(suppress_tokens=[5, 6], renormalize_logits=True)
    sources, targets = [sentence.source for sentence in make_sentences()], [[5, 699] * n + [EOS] for n in range(12)]
    actual = ModelRuntime(model, int8=int8).compute_log_probs(sources, targets)
    assert actual == pytest.approx(compute_log_probs(model, sources, targets), rel=1e-5)


@needs_int8
@pytest.mark.parametrize("weight_scale", [0.1, 1, 10])
def test_a_screened_output_layer_matches_torch(weight_scale):
    model = make_terminating_model(vocab_size=2100, tie_word_embeddings=False)
    model.lm_head.weight.data *= weight_scale
    assert make_cpu_backend(model).engine.model.lm_head.is_screened
    config = make_config(model, 3)
    expected, actual = (run_random_paths(backend, config) for backend in (TorchBackend(model), make_cpu_backend(model)))
    assert_close(actual, expected, atol=3e-5, rtol=1e-5)


@needs_int8
def test_screening_ranks_logits_that_int16_cannot_distinguish():
    model = make_terminating_model(vocab_size=2100, tie_word_embeddings=False)
    weight = model.lm_head.weight.data
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight[:] = weight[5] + 1e-5 * weight.std() * noise  # less than one quantization step
    model.lm_head.bias.data.zero_()
    config = replace(make_config(model, 3), needs_log_probs=False)  # so the outputs are the best logits
    expected, actual = (run_random_paths(one, config)[0] for one in (TorchBackend(model), make_cpu_backend(model)))
    assert_close(actual, expected, atol=2e-6, rtol=0)


def test_quantized_weights_cannot_saturate_avx2():
    weight = np.random.default_rng(0).uniform(0.5, 1, (500, 64)).astype(np.float32)
    weight[::2] *= np.random.default_rng(1).choice([-1, 1], 64)
    quantized, scales = quantize_rows(weight)
    for same_sign in (quantized.clip(min=0), quantized.clip(max=0)):
        assert 255 * np.abs(same_sign.reshape(-1, 2, 2, 2).sum((1, 3))).max() < 2**15
    assert (np.abs(quantized * scales[:, None] - weight) <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize(
    "change_model",
    [
        lambda model: model.lm_head.bias.data[7:8].add_(2),  # leaves the version counter unchanged
        lambda model: np.negative(model.lm_head.weight.detach().numpy(), out=model.lm_head.weight.detach().numpy()),
        lambda model: model.load_state_dict(make_terminating_model(seed=1).state_dict(), assign=True),
        lambda model: model.resize_token_embeddings(60, mean_resizing=False),
        lambda model: model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda model: setattr(model.model.decoder.layers[0].feed_forward, "activation", torch.nn.Tanh()),
    ],
    ids=["data", "numpy", "assign", "resize", "hook", "module"],
)
def test_a_change_to_a_torch_model_takes_effect_in_the_next_search(change_model):
    model = make_terminating_model()
    runtime, config = ModelRuntime(model), make_config(model, 2)
    before, after = make_sentences(4), make_sentences(4)
    runtime.search(config, before)
    engine = runtime.build_step_backend().engine
    assert runtime.build_step_backend().engine is engine
    change_model(model)
    runtime.search(config, after)
    expected = search_hypotheses(TorchBackend(model), config, make_sentences(4))
    assert_same_hypotheses([sentence.finished for sentence in after], expected)
    assert after != before


def test_torch_runs_what_the_engine_cannot(caplog):
    for model in (make_terminating_model(activation_function="relu2"), make_terminating_model().bfloat16()):
        assert isinstance(ModelRuntime(model).build_step_backend(), TorchBackend)
    assert isinstance(
        ModelRuntime(make_terminating_model(activation_function="tanh"), int8=True).build_step_backend(), TorchBackend
    )
    assert "without int8" in caplog.text


def test_torch_runs_if_the_compiler_fails(monkeypatch, caplog):
    monkeypatch.setenv("NUMBA_CPU_NAME", "not-cached")
    monkeypatch.setattr(sys, "executable", os.devnull)
    assert isinstance(ModelRuntime(make_terminating_model()).build_step_backend(), TorchBackend)
    assert "could not be compiled" in caplog.text


@pytest.mark.parametrize("token", [-1, 40, 2**40])
def test_a_token_id_outside_the_vocabulary_is_refused(token):
    model = make_terminating_model()
    with pytest.raises(PostNormError, match="outside the model's vocabulary"):
        ModelRuntime(model).search(make_config(model, 1), [Sentence([token, EOS], 5)])


@pytest.mark.parametrize("num_beams", [1, 4])
def test_a_diverged_model_is_refused(num_beams):
    model = make_terminating_model()
    model.model.encoder.layers[0].feed_forward.fc2.bias.data[0] = torch.nan
    with pytest.raises(PostNormError, match="NaN"):
        ModelRuntime(model).search(make_config(model, num_beams), make_sentences(3))


def test_the_command_imports_neither_torch_nor_numba(trained):
    Translator.from_pretrained(trained, device="cpu").translate("face")  # fills the kernel cache
    code = f"""
import sys
sys.modules.update(torch=None, numba=None, huggingface_hub=None)
from postnorm.scripts import main
assert main(["translate", {str(trained)!r}, "--device", "cpu"]) == 0 and "transformers" not in sys.modules"""
    assert run_program(sys.executable, "-c", code, input="face\n") == "FACE\n"


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="POSIX only")
def test_kernels_are_cached_without_a_writable_home_and_compiled_again_if_corrupt(tmp_path, monkeypatch):
    target, compiled_targets = get_target(int8=False), []
    object_code = library.load_library(target).object_code
    package = library.KernelPackage("unused", "float32", library.SOURCE_DIRECTORY)
    monkeypatch.setattr(library, "compile_kernels", lambda _, target: compiled_targets.append(target) or object_code)
    (tmp_path / "file").touch()  # even root cannot create a directory inside it
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def count_compilations():
        compiled_targets.clear()
        assert library.read_or_compile_kernels(package, target) == object_code
        return len(compiled_targets)

    assert [count_compilations(), count_compilations()] == [1, 0]
    (path,) = tmp_path.glob("postnorm-kernels-*/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert [count_compilations(), count_compilations()] == [1, 0]
    path.parent.chmod(0o777)  # another user could replace the code
    assert [count_compilations(), count_compilations()] == [1, 1]
