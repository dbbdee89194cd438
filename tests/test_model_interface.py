"""The model as transformers' users meet it."""

import json
import sys

import pytest
import torch
from helpers import BOS, EOS, PAD, compute_gradients, make_batch, make_model, run_program, run_without_postnorm
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from postnorm import PostNormConfig, PostNormForConditionalGeneration, PostNormModel

tying_modes = pytest.mark.parametrize(
    "mode",
    [
        {"tie_word_embeddings": tied, "source_vocab_size": source, "output_bias": bias}
        for tied in (True, False)
        for source, bias in ((None, False), (35, True))
    ],
    ids=["joint tied", "separate tied", "joint untied", "separate untied"],
)


def get_sharing(model):
    source, target = model.model.encoder.embed_tokens.weight, model.model.decoder.embed_tokens.weight
    return source is target, target is model.lm_head.weight


def get_expected_sharing(mode):
    return mode["tie_word_embeddings"] and mode["source_vocab_size"] is None, mode["tie_word_embeddings"]


def train_a_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model(**make_batch()).loss
    before.backward()
    optimizer.step()
    assert model(**make_batch()).loss < before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("d_model", 30),
        ("d_model", 0),
        ("num_heads", "8"),
        ("d_ff", 2.5),
        ("d_k", -1),
        ("decoder_layers", True),
        ("dropout", 1),
        ("attention_dropout", -0.1),
        ("activation_function", "rellu"),
        ("eos_token_id", 32000),
        ("eos_token_id", 0),
        ("scale_embedding", "no"),
        ("format_version", 99),
    ],
)
def test_a_bad_config_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        PostNormConfig(**{field: value})


def test_a_bad_override_on_loading_is_refused_by_name(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dropout"):
        PostNormForConditionalGeneration.from_pretrained(tmp_path, dropout=2)


@tying_modes
def test_train_save_load_keeps_logits_and_sharing(mode, tmp_path):
    model = make_model(**mode)
    train_a_step(model)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert type(loaded) is PostNormForConditionalGeneration
    assert get_sharing(model) == get_sharing(loaded) == get_expected_sharing(mode)
    assert torch.equal(loaded(**make_batch()).logits, model(**make_batch()).logits)


@tying_modes
def test_resizing_keeps_old_logits_then_trains_and_reloads(mode, tmp_path):
    model = make_model(**mode)
    before = model(**make_batch()).logits.detach()
    model.resize_token_embeddings((mode["source_vocab_size"] or 40) + 3)
    if mode["source_vocab_size"]:
        assert_close(model(**make_batch()).logits, before)
        model.resize_decoder_token_embeddings(43)
    assert_close(model(**make_batch()).logits[..., :40], before)
    train_a_step(model)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    new = {"input_ids": torch.tensor([[(mode["source_vocab_size"] or 40) + 2]]), "labels": torch.tensor([[42, EOS]])}
    assert_close(loaded(**new).logits, model(**new).logits)
    assert get_sharing(loaded) == get_sharing(model) == get_expected_sharing(mode)


def test_the_auto_classes_load_the_headless_model(tmp_path):
    model, inputs = make_model(), {"input_ids": torch.tensor([[5, 6, EOS]]), "decoder_input_ids": torch.tensor([[BOS]])}
    model.save_pretrained(tmp_path)
    headless = AutoModel.from_pretrained(tmp_path)
    assert type(headless) is PostNormModel
    assert type(AutoConfig.from_pretrained(tmp_path)) is PostNormConfig
    assert torch.equal(headless(**inputs).last_hidden_state, model.model(**inputs).last_hidden_state)


def test_a_checkpoint_saved_twice_loads_in_a_new_process_without_the_package(tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path / "first")
    AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    code = """
import torch
from transformers import AutoModelForSeq2SeqLM as Auto
Auto.from_pretrained("second", trust_remote_code=True).save_pretrained("third")
model = Auto.from_pretrained("third", trust_remote_code=True)
print(model(torch.tensor([[5, 6, 2]]), labels=torch.tensor([[7, 2]])).logits.tolist())
"""
    logits = torch.tensor(json.loads(run_without_postnorm(code, cwd=tmp_path)))
    assert_close(logits, model(torch.tensor([[5, 6, 2]]), labels=torch.tensor([[7, 2]])).logits)


def test_importing_the_package_loads_no_torch_and_leaves_the_environment_unchanged():
    code = """
import os, sys
environment = dict(os.environ)
import postnorm
print(sorted({"numpy", "torch", "transformers"} & sys.modules.keys()), dict(os.environ) == environment)
"""
    assert run_program(sys.executable, "-c", code).strip() == "[] True"


@pytest.mark.parametrize(
    "modules", ["postnorm, transformers", "transformers, postnorm", "postnorm.modeling.layers, transformers"]
)
def test_any_import_order_registers_the_auto_classes(modules, trained):
    code = f"""
import {modules}
for auto in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer):
    print(type(auto.from_pretrained({str(trained)!r})).__module__)
"""
    assert run_program(sys.executable, "-c", code).split() == [
        "postnorm.modeling.modeling_postnorm",
        "postnorm.tokenization.tokenization_postnorm",
    ]


def test_embeddings_and_encoder_outputs_can_stand_in_for_ids():
    model, batch = make_model(), make_batch()
    source, mask = batch["input_ids"], batch["attention_mask"]
    target = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    expected = model(**batch).logits
    embed = model.get_input_embeddings()
    encoded = model.get_encoder()(source, mask)
    for inputs in (
        {"inputs_embeds": embed(source), "decoder_inputs_embeds": embed(target)},
        {"encoder_outputs": encoded, "decoder_input_ids": target},
        {"encoder_outputs": (encoded.last_hidden_state,), "decoder_input_ids": target},
    ):
        assert_close(model(attention_mask=mask, **inputs).logits, expected)
    assert_close(model(**batch, return_dict=False)[1], expected)
    by_ids = model.generate(source, attention_mask=mask, max_length=8)
    assert torch.equal(model.generate(inputs_embeds=embed(source), attention_mask=mask, max_length=8), by_ids)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("training", [False, True])
def test_attention_weights_and_hidden_states_on_request(attention, training):
    model, batch = make_model(attn_implementation=attention, decoder_layers=3).train(training), make_batch()
    outputs = model(**batch, output_attentions=True, output_hidden_states=True)
    assert [one.shape for one in outputs.encoder_attentions] == [(3, 4, 7, 7)] * 2
    assert [one.shape for one in outputs.decoder_attentions] == [(3, 4, 6, 6)] * 3
    assert [one.shape for one in outputs.cross_attentions] == [(3, 4, 6, 7)] * 3
    assert [one.shape for one in outputs.encoder_hidden_states] == [(3, 7, 32)] * 3
    assert [one.shape for one in outputs.decoder_hidden_states] == [(3, 6, 32)] * 4
    for weights in (*outputs.encoder_attentions, *outputs.cross_attentions):
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
        assert not weights[1, :, :, 2:].any()
    assert not any(weights.triu(1).any() for weights in outputs.decoder_attentions)
    assert_close(outputs.loss, model(**batch).loss)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss_only", [False, True])
def test_a_row_of_padding_leaves_loss_and_gradients_finite(attention, dtype, loss_only):
    model, batch = make_model(attn_implementation=attention, dropout=0.1).to(dtype).train(), make_batch()
    batch["input_ids"][1], batch["attention_mask"][1], batch["labels"][1] = PAD, 0, -100
    loss = model(**batch, loss_only=loss_only).loss
    assert loss.isfinite()
    assert all(grad.isfinite().all() for grad in compute_gradients(model, loss).values())


def test_labels_padded_with_the_pad_token_carry_no_loss():
    model, batch = make_model(), make_batch()
    assert_close(model(**(batch | {"labels": batch["labels"].clamp(min=PAD)})).loss, model(**batch).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients_with_dropout(reentrant):
    model, results = make_model(dropout=0.2, attention_dropout=0.1, activation_dropout=0.1).train(), []
    calls = []
    model.model.decoder.layers[0].feed_forward.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.manual_seed(1)
        results.append(compute_gradients(model, model(**make_batch(), use_cache=bool(results)).loss))
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert len(calls) == 3
    assert_close(*results)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_to_one_graph(backend):
    model, batch = make_model(encoder_layers=1, decoder_layers=1).train(), make_batch()
    expected = compute_gradients(model, model(**batch).loss)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_close(compute_gradients(model, compiled(**batch).loss), expected, atol=1e-5, rtol=0)


def test_the_old_name_of_the_cache_is_refused():
    with pytest.raises(TypeError, match="cache"):
        make_model()(**make_batch(), past_key_values=object())
