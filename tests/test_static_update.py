"""The GPU's way of training and searching, as far as a CPU can verify it. tests/test_gpu.py runs the rest."""

import numpy as np
import pytest
import torch
from helpers import compute_gradients, make_examples, make_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from postnorm import PostNormError, PostNormTrainer, PostNormTrainingArguments
from postnorm.data.batching import PaddingCollator, get_pair_lengths
from postnorm.data.packing import PackedDataset, plan_packing
from postnorm.training.trainer.captured_adamw import CapturedAdamW
from postnorm.training.trainer.replica import Replica

pair_lengths = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=3, max_size=60)
LENGTHS = [(3 + index % 7, 2 + index % 5) for index in range(24)]


def pack_examples(examples, max_tokens, batch_size=0):
    lengths = get_pair_lengths(examples)
    plan = plan_packing(lengths, max_tokens, batch_size)
    dataset = PackedDataset(examples, lengths, plan, pad_token_id=0)
    return [dataset.__getitems__(rows) for rows in plan.build_sampler(seed=0)]


def unpack_examples(batch):
    for segment in range(1, int(batch["segment_ids"].max()) + 1):
        source_mask, target_mask = batch["segment_ids"] == segment, batch["decoder_segment_ids"] == segment
        assert torch.equal(source_mask.any(1), target_mask.any(1))
        assert source_mask.any(1).sum() == 1
        yield batch["input_ids"][source_mask].tolist(), batch["labels"][target_mask].tolist()


@given(lengths=pair_lengths, outlier=st.tuples(st.integers(1, 500), st.integers(1, 500)), budget=st.integers(1, 2000))
def test_an_epoch_holds_every_pair_once_within_the_token_budget(lengths, outlier, budget):
    examples = make_examples([*lengths, outlier])
    batches = pack_examples(examples, budget)
    unpacked = [pair for batch in batches for pair in unpack_examples(batch)]
    assert sorted(unpacked) == sorted((example["input_ids"], example["labels"]) for example in examples)
    for batch in batches:
        assert batch["input_ids"].numel() + batch["labels"].numel() <= budget or len(batch["labels"]) == 1


def test_a_corpus_has_one_main_shape_and_little_padding():
    rng = np.random.default_rng(0)
    source = rng.lognormal(2.8, 0.5, 20000)
    lengths = np.stack([source, source * rng.lognormal(0.1, 0.15, len(source))], 1).astype(int) + 1
    lengths[:3] = 900, 1000
    plan = plan_packing(lengths, 8192, 0)
    assert np.mean(plan.shape_indices == 0) > 0.99
    assert lengths.sum() > 0.93 * sum(sum(plan.shapes[index][1:]) for index in plan.shape_indices)


def test_a_batch_size_in_pairs_is_kept_exactly():
    batches = pack_examples(make_examples(LENGTHS), None, batch_size=10)
    assert {batch["input_ids"].shape for batch in batches} == {(10, 16)}
    assert sorted(len(list(unpack_examples(batch))) for batch in batches) == [4, 10, 10]
    assert plan_packing(np.array([[5, 5], [500, 5]]), None, 10) is None


def test_a_replica_with_fused_projections_gives_the_padded_loss_and_gradients():
    model, examples = make_model(d_k=4, d_v=6), make_examples(LENGTHS)
    replica = Replica(model, torch.float32)
    replica.fuse_projections()
    (batch,) = pack_examples(examples, 512)
    expected = model(**PaddingCollator(0)(examples), smoothing=0.1).loss
    loss = replica.model.eval()(**batch, smoothing=0.1, loss_only=True).loss
    assert_close(loss, expected)
    weights = [replica.parameters[id(weight)] for weight in model.parameters()]
    assert_close(list(torch.autograd.grad(loss, weights)), list(compute_gradients(model, expected).values()))


def train_on_all_examples(directory, **options):
    model = make_model().train()
    options = {"use_cpu": True, "bf16": False, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1} | options
    args = PostNormTrainingArguments(directory, save_strategy="no", label_smoothing_factor=0.1, **options)
    trainer = PostNormTrainer(model, args, train_dataset=make_examples(LENGTHS))
    return trainer.train().training_loss, model.state_dict(), trainer.update_mode


@pytest.mark.parametrize(
    "options",
    [
        {"batch_tokens": 512},
        {"batch_tokens": 128, "gradient_accumulation_steps": 8},
        {"per_device_train_batch_size": 32, "r_drop": 2.0, "max_grad_norm": 0},
    ],
    ids=str,
)
def test_static_updates_give_the_weights_of_trainers_own(options, tmp_path):
    *expected, regular_mode = train_on_all_examples(tmp_path, **options)
    *result, static_mode = train_on_all_examples(tmp_path, sequence_packing=True, **options)
    assert (regular_mode, static_mode) == (None, "eager")
    assert_close(result, expected, atol=1e-5, rtol=1e-5)


def test_bfloat16_weight_copies_follow_the_updates(tmp_path):
    expected, _, _ = train_on_all_examples(tmp_path, learning_rate=1.0, batch_tokens=512)
    loss, _, _ = train_on_all_examples(tmp_path, learning_rate=1.0, batch_tokens=512, sequence_packing=True, bf16=True)
    assert loss == pytest.approx(expected, abs=0.02)


def test_an_update_mode_that_cannot_run_is_refused(tmp_path):
    with pytest.raises(PostNormError, match="activation checkpointing"):
        train_on_all_examples(tmp_path, sequence_packing=True, update_mode="captured", activation_checkpointing=True)
    with pytest.raises(PostNormError, match="needs an NVIDIA GPU"):
        train_on_all_examples(tmp_path, sequence_packing=True, update_mode="compiled")


def test_running_out_of_memory_names_the_option_to_lower(tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PostNormTrainer, "training_step", raise_out_of_memory)
    with pytest.raises(PostNormError, match="--batch_tokens from 512"):
        train_on_all_examples(tmp_path, batch_tokens=512)


def test_a_process_uses_one_gpu_when_several_are_visible(tmp_path):
    args = PostNormTrainingArguments(tmp_path, per_device_train_batch_size=4, use_cpu=True)
    args._n_gpu = 2
    assert (args.n_gpu, args.train_batch_size) == (1, 4)


def test_captured_adamw_takes_adamws_steps_and_loads_its_state():
    weights = [torch.nn.Parameter(torch.ones(5, 3)) for _ in range(2)]
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.3}
    reference, captured = torch.optim.AdamW(weights[:1], fused=True, **options), CapturedAdamW(weights[1:], **options)
    for step in range(1, 5):
        gradient = torch.randn(5, 3)
        for optimizer, weight in zip((reference, captured), weights, strict=True):
            weight.grad, optimizer.param_groups[0]["lr"] = gradient, 0.1 / step
            optimizer.step()
    assert_close(weights[1], weights[0])
    assert_close(captured.state_dict()["state"], reference.state_dict()["state"])
    assert captured.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


def test_the_packed_forward_pass_compiles_with_no_graph_break():
    model, (batch,) = make_model(encoder_layers=1, decoder_layers=1), pack_examples(make_examples(LENGTHS), 512)
    replica = Replica(model, torch.float32)
    replica.fuse_projections()
    compiled = torch.compile(replica.model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**batch, loss_only=True).loss, model(**batch).loss)


def test_the_packed_step_reads_no_value_on_the_host():
    """Meta tensors have no values, so any operation that would synchronise a GPU raises an error on them."""
    (batch,) = pack_examples(make_examples(LENGTHS), 512)
    model = make_model(dropout=0.1, output_bias=True).train().to("meta")
    inputs = {name: torch.cat([x, x]).to("meta") for name, x in batch.items()}
    model(**inputs, smoothing=0.1, loss_only=True, r_drop=1.0).loss.backward()
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())
