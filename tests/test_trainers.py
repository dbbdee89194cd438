"""The model under the stock Trainer, a plain accelerate loop, and PostNormTrainer."""

import string

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from helpers import EOS, make_batch, make_examples, make_model
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from postnorm import PostNormError, PostNormTrainer, PostNormTrainingArguments, train_tokenizer
from postnorm.training.trainer import arguments
from postnorm.training.trainer.soap import Soap

UNEVEN = [(3, 9), (8, 2), (5, 5), (2, 12), (9, 3), (4, 2), (6, 2), (7, 3)]
TOKENIZER = train_tokenizer([" ".join(f"w{number}" for number in range(36))], kind="words")
ONE_SGD_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "logging_steps": 1}
both_trainers = pytest.mark.parametrize("trainer_class", [Seq2SeqTrainer, PostNormTrainer])


def make_trainer(trainer_class, output_directory, model, examples, compute_metrics=None, **options):
    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True} | options
    is_stock = trainer_class is Seq2SeqTrainer
    args = (Seq2SeqTrainingArguments if is_stock else PostNormTrainingArguments)(str(output_directory), **options)
    data = datasets.Dataset.from_list(examples)
    collator = DataCollatorForSeq2Seq(TOKENIZER, model) if is_stock else None
    return trainer_class(model, args, collator, data, data, processing_class=TOKENIZER, compute_metrics=compute_metrics)


@both_trainers
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_step_follows_the_whole_batchs_loss_smoothed_once(trainer_class, smoothing, accumulated, tmp_path):
    expected, batch = make_model(), make_batch(UNEVEN)
    logits = expected(**batch).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=smoothing)
    loss.backward()
    torch.optim.SGD(expected.parameters(), lr=1.0).step()

    model = make_model()
    sizes = {"per_device_train_batch_size": 8 // accumulated, "gradient_accumulation_steps": accumulated}
    trainer = make_trainer(
        trainer_class, tmp_path, model, make_examples(UNEVEN), label_smoothing_factor=smoothing, **sizes, **ONE_SGD_STEP
    )
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@both_trainers
def test_it_learns_from_scratch_and_evaluates_long_uneven_targets(trainer_class, tmp_path):
    examples = [{"input_ids": [5, EOS], "labels": [*range(4, 39), EOS]}, {"input_ids": [6, 7, EOS], "labels": [9, EOS]}]

    def compute_exact_match(prediction):
        outputs, labels = (TOKENIZER.decode(ids, skip_special_tokens=True) for ids in prediction)
        return {"exact": np.mean([output == label for output, label in zip(outputs, labels, strict=True)])}

    options = {"max_steps": 120, "learning_rate": 0.01, "predict_with_generate": True, "per_device_eval_batch_size": 1}
    trainer = make_trainer(trainer_class, tmp_path, make_model(), examples, compute_exact_match, **options)
    trainer.train()
    assert trainer.evaluate()["eval_exact"] == 1


@both_trainers
def test_evaluation_without_generating_gives_the_loss(trainer_class, tmp_path):
    model = make_model()
    loss = make_trainer(trainer_class, tmp_path, model, make_examples(UNEVEN)).evaluate()["eval_loss"]
    assert loss == pytest.approx(model(**make_batch(UNEVEN)).loss.item())


def test_it_learns_in_a_plain_accelerate_loop():
    accelerator, model = Accelerator(cpu=True), make_model(dropout=0.1).train()
    loader = torch.utils.data.DataLoader(make_examples(UNEVEN), 4, collate_fn=DataCollatorForSeq2Seq(TOKENIZER))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
    losses = []
    for _ in range(40):
        for batch in loader:
            losses.append(model(**batch).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[1] / 4


def test_stock_arguments_are_obeyed_and_our_own_default_to_token_batches(tmp_path, monkeypatch):
    def get_batch_sizes(args):
        trainer = PostNormTrainer(make_model(), args, train_dataset=make_examples([(4, 4)] * 600))
        return sorted(len(batch["labels"]) for batch in trainer.get_train_dataloader()), trainer.args.bf16

    monkeypatch.setattr(arguments, "get_fastest_dtype", lambda _: torch.bfloat16)
    assert get_batch_sizes(Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, bf16=False)) == ([8] * 75, False)
    assert get_batch_sizes(PostNormTrainingArguments(str(tmp_path), use_cpu=True)) == ([88, 512], True)


def test_compute_loss_func_is_used(tmp_path):
    def compute_doubled_loss(outputs, labels, num_items_in_batch=None):
        return 2 * torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())

    model = make_model()
    expected = 2 * model(**make_batch(UNEVEN)).loss.item()
    args = PostNormTrainingArguments(str(tmp_path), use_cpu=True, bf16=False, save_strategy="no", **ONE_SGD_STEP)
    examples = make_examples(UNEVEN)
    trainer = PostNormTrainer(model, args, None, examples, examples, compute_loss_func=compute_doubled_loss)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)
    assert trainer.train().training_loss == pytest.approx(expected)


def test_a_generation_config_is_obeyed(tmp_path):
    tokenizer = train_tokenizer([string.ascii_lowercase + string.digits], kind="characters")

    def count_generated_tokens(**settings):
        model = make_model(output_length_ratio=2.0)
        model.generation_config.update(suppress_tokens=[0, 1, 2, 3], **settings)
        trainer = make_trainer(PostNormTrainer, tmp_path, model, make_examples([(4, 2)]), predict_with_generate=True)
        trainer.processing_class = tokenizer
        (tokens,) = trainer.predict(trainer.eval_dataset).predictions
        return (tokens[1:] > EOS).sum(), tokenizer.decode(tokens[1:2])

    unlimited_count, first_character = count_generated_tokens()
    assert 1 + unlimited_count == 5 * 4 + 64  # generate()'s default limit, which counts the start token
    assert count_generated_tokens(max_new_tokens=40)[0] == 40
    assert count_generated_tokens(max_time=1e-9)[0] == 1
    assert count_generated_tokens(stop_strings=[first_character])[0] == 1


def test_auto_find_batch_size_reduces_the_token_budget_until_it_fits(tmp_path):
    def fail_on_large_batch(module, args, inputs):
        if inputs["input_ids"].numel() + inputs["labels"].numel() > 60:
            raise RuntimeError("CUDA out of memory.")

    model = make_model()
    model.register_forward_pre_hook(fail_on_large_batch, with_kwargs=True)
    options = {"max_steps": 3, "batch_tokens": 600, "auto_find_batch_size": True}
    trainer = make_trainer(PostNormTrainer, tmp_path, model, make_examples([(4, 4)] * 150), **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)  # accelerate runs it for every attempt
        assert trainer.train().global_step == 3
    assert 48 < trainer.get_batch_tokens() < 64


def test_soap_and_custom_optimizers_go_through_optimizer_cls_and_kwargs(tmp_path):
    trainer = make_trainer(PostNormTrainer, tmp_path, make_model(), make_examples(UNEVEN), optim="soap")
    assert type(trainer.create_optimizer()) is trainer.optimizer_cls_and_kwargs[0]
    assert isinstance(trainer.optimizer, Soap)
    trainer = PostNormTrainer(make_model(), trainer.args, optimizer_cls_and_kwargs=(torch.optim.RMSprop, {"lr": 0.5}))
    assert type(trainer.create_optimizer()) is torch.optim.RMSprop


def test_rotation_deletes_only_checkpoints(tmp_path):
    for name in ("checkpoint-backup", "checkpoint-1-backup"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").touch()
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    make_trainer(PostNormTrainer, tmp_path, make_model(), make_examples(UNEVEN), **options).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint-1-backup",
        "checkpoint-4",
        "checkpoint-backup",
    ]
    assert not (tmp_path / "checkpoint-4/training_args.bin").exists()


def test_the_average_is_the_stated_one_and_is_kept(tmp_path):
    model, history = make_model(), []
    trainer = make_trainer(
        PostNormTrainer, tmp_path, model, make_examples(UNEVEN), max_steps=8, learning_rate=0.01, average_window=0.5
    )
    trainer.create_optimizer().register_step_post_hook(lambda *_: history.append(model.lm_head.weight.detach().clone()))
    trainer.train()
    # A window of a half gives step t a share of 2 / t, and so a final weight in proportion to t - 1.
    assert_close(model.lm_head.weight, sum(step * weight for step, weight in enumerate(history)) / sum(range(8)))


@pytest.mark.parametrize(("last_score", "averaged"), [(4, True), (6, False)])
def test_it_stops_early_and_keeps_whichever_weights_validate_best(last_score, averaged, tmp_path):
    model, seen, scores = make_model(), [], iter([1, 5, 3, 2, last_score])

    def get_scripted_score(prediction):
        seen.append(model.lm_head.weight.detach().clone())
        return {"score": next(scores)}

    options = {"max_steps": 50, "learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 3, "patience": 2}
    options |= {"average_window": 0.5, "metric_for_best_model": "score"}
    trainer = make_trainer(PostNormTrainer, tmp_path, model, make_examples(UNEVEN), get_scripted_score, **options)
    assert trainer.train().global_step == 12
    assert not torch.equal(seen[3], seen[4])
    assert torch.equal(model.lm_head.weight, seen[1] if averaged else seen[4])


def test_load_best_model_at_end_finds_the_staged_checkpoint(tmp_path):
    scores = iter([1, 9, 2, 3])
    options = {"max_steps": 8, "eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    trainer = make_trainer(
        PostNormTrainer, tmp_path, make_model(), make_examples(UNEVEN), lambda _: {"score": next(scores)}, **options
    )
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-4", "checkpoint-8"]
    assert_close(
        trainer.model.state_dict(), type(trainer.model).from_pretrained(tmp_path / "checkpoint-4").state_dict()
    )


def test_a_launch_that_would_not_synchronise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(PostNormTrainingArguments, "world_size", 2)
    with pytest.raises(PostNormError, match="share their gradients"):
        PostNormTrainingArguments(str(tmp_path))
