import pytest
import torch
from helpers import BOS, EOS, PAD, make_batch, make_model, move_padding_left
from transformers import AutoModelForSeq2SeqLM


def make_varied_model(**overrides):
    """With tied embeddings, an untrained model only repeats its input token."""
    return make_model(**({"tie_word_embeddings": False, "output_bias": True} | overrides))


def make_sources(lengths=(1, 7, 40)):
    batch = make_batch([(length, 1) for length in lengths])
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def trim_after_eos(row):
    row = row.tolist()
    return row[: row.index(EOS) + 1] if EOS in row else row


@pytest.mark.parametrize("beams", [1, 4])
def test_a_source_gets_the_same_tokens_alone_and_in_a_batch(beams):
    model, batch = make_varied_model(), make_sources()
    together = model.generate(**batch, num_beams=beams, max_length=15)
    for row, length in enumerate((1, 7, 40)):
        alone = model.generate(batch["input_ids"][None, row, :length], num_beams=beams, max_length=15)
        assert trim_after_eos(alone[0]) == trim_after_eos(together[row])
    assert len({tuple(trim_after_eos(row)) for row in together}) > 1


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"do_sample": True}], ids=["greedy", "beam", "sampling"])
@pytest.mark.parametrize("depths", [(1, 3), (3, 1)])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_every_cache_gives_the_tokens_of_no_cache(search, depths, attention):
    model = make_varied_model(encoder_layers=depths[0], decoder_layers=depths[1], attn_implementation=attention)
    results = []
    for cache in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        torch.manual_seed(0)
        results.append(model.generate(**make_sources(), **search, **cache, max_length=10).tolist())
    assert results[0] == results[1] == results[2]


def test_a_bare_generate_is_not_cut_at_20_tokens_after_a_reload(tmp_path):
    make_varied_model().save_pretrained(tmp_path)
    model, steps = AutoModelForSeq2SeqLM.from_pretrained(tmp_path), []

    def end_at_the_60th_token(module, inputs, logits):
        steps.append(1)
        logits[..., EOS] = 1e4 if len(steps) == 60 else -1e4

    model.lm_head.register_forward_hook(end_at_the_60th_token)
    assert model.generate(**make_sources([3])).shape == (1, 61)


@pytest.mark.parametrize("search", [{}, {"num_beams": 4}, {"do_sample": True}])
def test_pad_and_bos_are_never_generated(search, tmp_path):
    model = make_varied_model()
    model.lm_head.bias.data[[PAD, BOS]] = 20
    model.save_pretrained(tmp_path)
    outputs = AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(**make_sources(), **search, max_length=8)
    assert all(not {PAD, BOS} & set(trim_after_eos(row)[1:]) for row in outputs)


def test_transition_scores_are_right_with_separate_vocabularies():
    model, batch = make_varied_model(source_vocab_size=33), make_sources([5])
    outputs = model.generate(**batch, max_length=6, return_dict_in_generate=True, output_logits=True)
    scores = model.compute_transition_scores(outputs.sequences, outputs.logits, normalize_logits=True)
    torch.testing.assert_close(-scores.mean(), model(**batch, labels=outputs.sequences[:, 1:]).loss)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_activation_checkpointing_does_not_change_generated_tokens(num_beams):
    model = make_varied_model()
    expected = model.generate(**make_sources(), num_beams=num_beams, max_length=12)
    model.train().activation_checkpointing_enable()
    assert torch.equal(model.generate(**make_sources(), num_beams=num_beams, max_length=12), expected)


def test_a_cache_is_refused_where_activation_checkpointing_would_corrupt_it():
    model, inputs = make_varied_model(), make_sources([3]) | {"decoder_input_ids": torch.tensor([[BOS]])}
    cache = model(**inputs).cache
    model.train().activation_checkpointing_enable()
    with pytest.raises(ValueError, match="no_grad"):
        model(**inputs, cache=cache)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_left_padding_gives_the_tokens_of_right_padding(attention, options):
    model, right = make_varied_model(attn_implementation=attention), make_sources()
    left = {name: move_padding_left(rows, right["attention_mask"]) for name, rows in right.items()}
    assert torch.equal(
        model.generate(**left, **options, max_length=12), model.generate(**right, **options, max_length=12)
    )


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_a_left_padded_target_prefix_continues_as_it_does_alone(options):
    model, batch = make_varied_model(), make_sources([4, 4])
    prefixes = torch.tensor([[BOS, 7, 8, 9], [PAD, PAD, BOS, 11]])
    prefix = {"decoder_input_ids": prefixes, "decoder_attention_mask": (prefixes != PAD).long()}
    together = model.generate(**batch, **prefix, **options, max_new_tokens=6)
    alone = model.generate(batch["input_ids"][1:], decoder_input_ids=prefixes[1:, 2:], max_new_tokens=6)
    assert trim_after_eos(together[1, 4:]) == trim_after_eos(alone[0, 2:])


def test_the_default_output_limit_follows_the_source_and_any_given_limit_replaces_it():
    model = make_varied_model(encoder_layers=1, decoder_layers=1)
    model.lm_head.bias.data[EOS] = -1e4
    assert [model.generate(**make_sources([length])).shape[1] for length in (2, 10)] == [74, 114]
    assert model.generate(**make_sources([2]), max_new_tokens=90).shape[1] == 91
    assert model.generate(**make_sources([2]), min_new_tokens=90).shape[1] > 90
    model.generation_config.max_length = 100
    assert model.generate(**make_sources([2])).shape[1] == 100
