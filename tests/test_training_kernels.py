"""The training kernels against autograd on modeling/."""

import copy

import pytest
import torch
from helpers import compute_gradients, make_batch, make_examples, make_model, move_padding_left
from torch.testing import assert_close

from postnorm import PostNormError, PostNormTrainer, PostNormTrainingArguments
from postnorm.inference.cpu.target import Target, get_target
from postnorm.training.cpu.engine import TrainingEngine
from postnorm.training.cpu.library import load_training_library
from postnorm.training.cpu.optimizers import KernelAdamW, KernelSoap
from postnorm.training.trainer.soap import Soap

LENGTHS = [(7, 3), (2, 6), (1, 1), (17, 16), (4, 33)] * 5


def build_engine(model, worker_count=2, target=None):
    engine = TrainingEngine(model, load_training_library(target or get_target(int8=False)))
    engine.max_worker_count = worker_count
    return engine


def run_engine(engine, batch, smoothing=0.1, r_drop=0.0, seed=0):
    torch.manual_seed(seed)
    engine.model.zero_grad()
    label_count = int((batch["labels"] != -100).sum())
    loss = engine.accumulate_gradients(batch["input_ids"], batch["labels"], label_count, smoothing, r_drop)
    return loss, {name: weight.grad.clone() for name, weight in engine.model.named_parameters()}


def assert_matches_autograd(engine, batch):
    reference = copy.deepcopy(engine.model).double().train()
    expected_loss = reference(**batch, smoothing=0.1).loss
    expected = compute_gradients(reference, expected_loss)
    assert_close(run_engine(engine, batch), (expected_loss, expected), atol=3e-6, rtol=1e-4, check_dtype=False)
    assert engine.gradient_norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), rel=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"output_bias": True, "vocab_size": 37, "tie_word_embeddings": False, "scale_embedding": False},
        {"source_vocab_size": 31, "vocab_size": 300, "decoder_layers": 3, "encoder_layers": 1},
        {"d_model": 144, "d_ff": 272, "num_heads": 2, "d_k": 24, "d_v": 40},
        {"num_heads": 1, "layer_norm_eps": 0.1},
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_those_of_autograd(config):
    # Under seed 0 a ReLU input is within rounding error of 0, where the gradient is discontinuous.
    assert_matches_autograd(build_engine(make_model(seed=1, **config)), make_batch(LENGTHS))


@pytest.mark.parametrize("worker_count", [1, 3, 64])
def test_any_worker_count_serves_batches_that_grow_and_shrink(worker_count):
    engine = build_engine(make_model(), worker_count)
    for lengths in ([(2, 2)], LENGTHS, [(300, 210), (3, 3), (97, 290)], [(1, 1)]):
        assert_matches_autograd(engine, make_batch(lengths))


def test_the_kernels_need_no_x86_extension():
    target = get_target(int8=False)
    assert_matches_autograd(build_engine(make_model(), target=Target("generic", "", target.int8)), make_batch(LENGTHS))


def test_padding_on_the_left_and_ignored_labels_are_handled_as_by_the_model():
    batch = make_batch(LENGTHS)
    batch["labels"][3, 4:7] = batch["labels"][1] = -100
    batch["labels"] = move_padding_left(batch["labels"], batch["labels"] != -100)
    batch["input_ids"] = move_padding_left(batch["input_ids"], batch.pop("attention_mask"))
    assert_matches_autograd(build_engine(make_model()), batch)


@pytest.mark.parametrize("r_drop", [0.0, 4.0])
@pytest.mark.parametrize("site", ["dropout", "attention_dropout", "activation_dropout"])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(site, r_drop):
    model, batch = make_model(**{site: 0.3}), make_batch([*LENGTHS[:5], (110, 100)])
    engine = build_engine(model)
    loss, gradients = run_engine(engine, batch, r_drop=r_drop)
    assert loss == run_engine(engine, batch, r_drop=r_drop)[0] != run_engine(engine, batch, r_drop=r_drop, seed=1)[0]
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            direction, losses = 0.01 * gradients[name] / gradients[name].norm(), []
            for sign in (1, -1):
                weight.data += sign * direction
                losses.append(run_engine(engine, batch, r_drop=r_drop)[0])
                weight.data -= sign * direction
            assert_close((losses[0] - losses[1]) / 0.02, gradients[name].norm(), atol=3e-4, rtol=0.02, msg=name)


def test_dropout_masks_do_not_depend_on_the_worker_count():
    model, batch = make_model(dropout=0.3, attention_dropout=0.2, activation_dropout=0.2), make_batch(LENGTHS)
    assert_close(*(run_engine(build_engine(model, worker_count), batch) for worker_count in (1, 5)))


def test_dropout_and_r_drop_give_the_models_expected_loss():
    model = make_model(dropout=0.3, attention_dropout=0.2, activation_dropout=0.2).train()
    engine, batch = build_engine(model), make_batch(LENGTHS * 4)
    doubled = {name: torch.cat([tensor, tensor]) for name, tensor in batch.items()}
    losses = [run_engine(engine, batch, r_drop=4.0, seed=seed)[0] for seed in range(20)]
    with torch.no_grad():
        expected = [model(**doubled, smoothing=0.1, r_drop=4.0, loss_only=True).loss for _ in range(20)]
    assert_close(torch.stack(losses).mean(), torch.stack(expected).mean(), atol=0, rtol=0.01)


@pytest.mark.parametrize("name", ["input_ids", "labels"])
def test_an_id_outside_the_vocabulary_is_refused(name):
    batch = make_batch()
    batch[name][0, 0] = 40
    with pytest.raises(PostNormError, match="outside the model's vocabulary"):
        run_engine(build_engine(make_model()), batch)


@pytest.mark.parametrize(("kernel_class", "torch_class"), [(KernelAdamW, torch.optim.AdamW), (KernelSoap, Soap)])
def test_the_optimizers_take_torchs_steps_and_exchange_their_state_with_it(kernel_class, torch_class):
    torch.manual_seed(0)
    shapes = [(32, 32), (48, 32), (37, 32), (2100, 32), (16, 1040), (48,)]
    weights, expected_weights = ([torch.ones(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    options = {"lr": 0.01, "betas": (0.85, 0.98), "eps": 1e-3, "weight_decay": 0.3}
    optimizer = kernel_class(weights, load_training_library(get_target(int8=False)), **options)
    reference = torch_class(expected_weights, **options)
    for step in range(1, 45):
        for weight, expected in zip(weights, expected_weights, strict=True):
            weight.grad = expected.grad = torch.randn_like(weight)
        optimizer.step()
        reference.step()
        if step == 21:  # the first bases come from covariances of low rank, which amplify rounding errors
            optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
            for weight, expected in zip(weights, expected_weights, strict=True):
                weight.data = expected.detach().clone()
        if step == 30:
            reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(weights, expected_weights, atol=1e-4, rtol=0)


def train_model(directory, model, **options):
    options = {"max_steps": 6, "batch_tokens": 256, "adam_epsilon": 1e-3, "learning_rate": 0.01} | options
    args = PostNormTrainingArguments(directory, use_cpu=True, bf16=False, save_strategy="no", **options)
    trainer = PostNormTrainer(model, args, train_dataset=make_examples(LENGTHS * 3))
    trainer.train()
    return trainer


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1}], ids=str)
def test_the_trainer_gives_the_same_weights_with_and_without_the_kernels(options, tmp_path):
    models = [make_model(), make_model()]
    for model in models:
        model.model.encoder.layers[0].requires_grad_(False)
    assert train_model(tmp_path, models[0], **options).can_use_kernels()
    assert not train_model(tmp_path, models[1], cpu_kernels=False, **options).can_use_kernels()
    assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-4, rtol=0)


def test_a_hook_on_the_model_is_called_at_every_step(tmp_path):
    model, calls = make_model(), []
    model.model.decoder.layers[0].register_forward_hook(lambda *_: calls.append(1))
    train_model(tmp_path, model)
    assert len(calls) == 6


@pytest.mark.parametrize("config", [{"activation_function": "gelu"}, {"d_model": 40}, {"num_heads": 8}], ids=str)
def test_a_model_that_the_kernels_do_not_implement_trains_through_torch(config, tmp_path):
    trainer = train_model(tmp_path, make_model(**config))
    assert not trainer.can_use_kernels()
    assert trainer.state.global_step == 6


def test_a_layer_that_does_not_match_the_config_trains_through_torch(tmp_path):
    model = make_model()
    feed_forward = model.model.encoder.layers[0].feed_forward
    feed_forward.fc1, feed_forward.fc2 = torch.nn.Linear(32, 512), torch.nn.Linear(512, 32)
    assert not train_model(tmp_path, model).can_use_kernels()
