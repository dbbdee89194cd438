"""The model is the paper's: it agrees with torch.nn's layers, and has the properties that the paper relies on."""

import math

import pytest
import torch
from helpers import BOS, PAD, compute_gradients, make_batch, make_model, move_padding_left
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from postnorm import PostNormConfig, PostNormForConditionalGeneration
from postnorm.modeling.layers import compute_sinusoids

attention_kinds = pytest.mark.parametrize("attention", ["eager", "sdpa"])
lengths = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=4)


def evaluate_formula(length, width):
    def compute_value(position, feature):
        wave = math.cos if feature % 2 else math.sin
        return wave(position / 10000 ** (feature // 2 * 2 / width))

    return torch.tensor([[compute_value(position, feature) for feature in range(width)] for position in range(length)])


def get_torch_nn_weights(layer):
    """Our layer's weights under torch.nn's names, still attached to our parameters so that gradients reach them."""
    attentions = {"self_attn": layer.self_attention}
    norms = [layer.self_attention_norm, layer.feed_forward_norm]
    if hasattr(layer, "cross_attention"):
        attentions["multihead_attn"] = layer.cross_attention
        norms.insert(1, layer.cross_attention_norm)
    modules = {"linear1": layer.feed_forward.fc1, "linear2": layer.feed_forward.fc2}
    modules |= {f"norm{number}": norm for number, norm in enumerate(norms, 1)}
    modules |= {f"{name}.out_proj": attention.out_proj for name, attention in attentions.items()}
    weights = {}
    for kind in ("weight", "bias"):
        weights |= {f"{name}.{kind}": getattr(module, kind) for name, module in modules.items()}
        for name, one in attentions.items():
            weights[f"{name}.in_proj_{kind}"] = torch.cat(
                [getattr(p, kind) for p in (one.q_proj, one.k_proj, one.v_proj)]
            )
    return weights


def compute_torch_nn_logits(model, source, target):
    config = model.config
    shape = {"d_model": config.d_model, "nhead": config.num_heads, "dim_feedforward": config.d_ff}
    shape |= {"dropout": 0.0, "batch_first": True, "norm_first": False}

    def embed(stack, ids):
        return stack.embed_tokens.weight[ids] * math.sqrt(config.d_model) + evaluate_formula(
            ids.shape[1], config.d_model
        )

    def call(kind, layer, *inputs, **masks):
        return torch.func.functional_call(kind(**shape), get_torch_nn_weights(layer), inputs, masks, strict=True)

    memory, x = embed(model.model.encoder, source), embed(model.model.decoder, target)
    for layer in model.model.encoder.layers:
        memory = call(nn.TransformerEncoderLayer, layer, memory, src_key_padding_mask=source == PAD)
    future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
    masks = {"tgt_mask": future, "tgt_key_padding_mask": target == PAD, "memory_key_padding_mask": source == PAD}
    for layer in model.model.decoder.layers:
        x = call(nn.TransformerDecoderLayer, layer, x, memory, **masks)
    return x @ model.lm_head.weight.T


@attention_kinds
@pytest.mark.parametrize("training", [False, True], ids=["padded", "padding skipped"])
def test_logits_and_gradients_agree_with_torch_nn(attention, training):
    model, batch = make_model(attn_implementation=attention).train(training), make_batch()
    labels = batch["labels"]
    target = torch.cat([torch.full((len(labels), 1), BOS), labels[:, :-1].clamp(min=0)], dim=1)
    expected = compute_torch_nn_logits(model, batch["input_ids"], target)
    expected_loss = nn.functional.cross_entropy(expected.flatten(0, 1), labels.flatten())

    outputs = model(**batch)
    assert_close(outputs.logits[labels != -100], expected[labels != -100], atol=1e-5, rtol=0)
    assert_close(outputs.loss, expected_loss, atol=1e-5, rtol=0)
    assert_close(compute_gradients(model, outputs.loss), compute_gradients(model, expected_loss), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [6, 7, 32])
def test_sinusoids_equal_the_formula_far_out(width):
    assert_close(compute_sinusoids(torch.arange(9000), width).float(), evaluate_formula(9000, width), atol=1e-6, rtol=0)


def test_keys_and_values_can_have_their_own_widths():
    model = make_model(d_model=30, d_k=5, d_v=9)
    attention = model.model.encoder.layers[0].self_attention
    batch = make_batch([(6, 3)])
    seen = []
    attention.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0][0], output[0]]))
    model(**batch)
    x, output = seen
    q, k, v = (p(x).chunk(4, dim=-1) for p in (attention.q_proj, attention.k_proj, attention.v_proj))
    heads = [(q[h] @ k[h].T / math.sqrt(5)).softmax(-1) @ v[h] for h in range(4)]
    assert heads[0].shape == (6, 9)
    assert_close(output, attention.out_proj(torch.cat(heads, dim=-1)))


def test_the_base_model_has_the_papers_size():
    with torch.device("meta"):
        model = PostNormForConditionalGeneration(PostNormConfig.from_preset("base", vocab_size=37000))
        reference = nn.Transformer()
    layers = [*reference.encoder.layers.parameters(), *reference.decoder.layers.parameters()]
    assert model.num_parameters() == sum(weight.numel() for weight in layers) + 37000 * 512


@attention_kinds
@given(length=st.integers(2, 12), data=st.data())
def test_no_position_sees_a_later_one(attention, length, data):
    model, source = make_model(attn_implementation=attention), make_batch([(5, 1)])["input_ids"]
    cut = data.draw(st.integers(1, length - 1))
    target = torch.randint(4, 30, (1, length))
    changed = torch.cat([target[:, :cut], target[:, cut:] + 1], dim=1)
    before, after = (model(source, decoder_input_ids=ids).logits for ids in (target, changed))
    assert_close(before[:, :cut], after[:, :cut])
    assert not torch.allclose(before[:, cut], after[:, cut])


@attention_kinds
@given(lengths=lengths, training=st.booleans(), masked=st.booleans())
def test_padding_changes_nothing(attention, lengths, training, masked):
    model, batch = make_model(attn_implementation=attention).train(training), make_batch(lengths)
    together = model(**(batch if masked else batch | {"attention_mask": None})).logits
    for row, (source, target) in enumerate(lengths):
        alone = model(batch["input_ids"][None, row, :source], labels=batch["labels"][None, row, :target]).logits
        assert_close(together[row, :target], alone[0], atol=1e-5, rtol=0)


@attention_kinds
def test_masked_target_positions_are_invisible_wherever_they_lie(attention):
    model, source = make_model(attn_implementation=attention), make_batch([(5, 1)])["input_ids"]
    mask = torch.tensor([[0, 1, 0, 1, 1]])
    first, second = (
        model(source, decoder_input_ids=torch.tensor([[a, 1, b, 7, 8]]), decoder_attention_mask=mask).logits
        for a, b in ((5, 6), (9, 10))
    )
    assert_close(first[mask.bool()], second[mask.bool()])


@attention_kinds
@given(lengths=lengths, steps=st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_cached_equals_uncached(attention, lengths, steps):
    model, batch = make_model(attn_implementation=attention, decoder_layers=3), make_batch(lengths)
    source, target = batch["input_ids"], torch.randint(4, 30, (len(lengths), sum(steps)))
    cache, pieces = None, []
    for piece in target.split(steps, dim=1):
        outputs = model(source, decoder_input_ids=piece, cache=cache, use_cache=True)
        cache = outputs.cache
        pieces.append(outputs.logits)
    whole = model(source, decoder_input_ids=target, use_cache=False).logits
    assert_close(torch.cat(pieces, dim=1), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("scaled", [True, False])
def test_embeddings_enter_with_variance_one(scaled):
    model = make_model(vocab_size=2000, scale_embedding=scaled)
    std = model.get_input_embeddings().weight.std().item() * (32**0.5 if scaled else 1)
    assert std == pytest.approx(1, abs=0.02)


@attention_kinds
@pytest.mark.parametrize("start_token", [BOS, PAD])
@given(lengths=lengths, training=st.booleans(), has_labels=st.booleans())
def test_left_padding_gives_the_logits_of_right_padding(attention, start_token, lengths, training, has_labels):
    model = make_model(attn_implementation=attention, decoder_start_token_id=start_token).train(training)
    right = make_batch([(source, target + 1) for source, target in lengths])
    left = {name: move_padding_left(right[name], right["attention_mask"]) for name in ("input_ids", "attention_mask")}
    labels = move_padding_left(right["labels"], right["labels"] >= 0)
    # Under label smoothing, Trainer passes the collator's decoder inputs and no labels.
    left |= (
        {"labels": labels} if has_labels else {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
    )
    assert_close(model(**left).logits[labels >= 0], model(**right).logits[right["labels"] >= 0], atol=1e-5, rtol=0)


@attention_kinds
@given(lengths=lengths, training=st.booleans())
def test_pairs_packed_in_one_row_give_the_padded_loss_and_gradients(attention, lengths, training):
    model, padded = make_model(attn_implementation=attention).train(training), make_batch(lengths)
    packed = {}
    for name, segment_name, fill_value in (("input_ids", "segment_ids", PAD), ("labels", "decoder_segment_ids", -100)):
        is_token = padded[name] != fill_value
        packed[name] = nn.functional.pad(padded[name][is_token], (0, 3), value=fill_value)[None]
        packed[segment_name] = nn.functional.pad(is_token.nonzero()[:, 0] + 1, (0, 3))[None]
    expected, loss = model(**padded).loss, model(**packed).loss
    assert_close(loss, expected)
    assert_close(compute_gradients(model, loss), compute_gradients(model, expected), atol=1e-5, rtol=1e-4)


def test_position_ids_replace_the_default_positions():
    model, batch = make_model(), make_batch([(5, 4)])
    expected = model(**batch).logits
    order = torch.tensor([[3, 0, 4, 1, 2]])
    shuffled = model(batch["input_ids"][:, order[0]], labels=batch["labels"], position_ids=order)
    assert_close(shuffled.logits, expected, atol=1e-5, rtol=0)
    assert not torch.allclose(model(**batch, decoder_position_ids=torch.arange(1, 5)[None]).logits, expected)
