import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    QUICK,
    assert_same_weights,
    compute_gradients,
    format_flags,
    make_batch,
    make_capital_pairs,
    make_examples,
    make_model,
    run_program,
    write_pairs,
)
from torch.testing import assert_close
from transformers import TrainerCallback

from postnorm import PostNormTrainer, PostNormTrainingArguments, Translator, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU_SETTINGS = {name: value for name, value in QUICK.items() if name not in ("use_cpu", "bf16")}


def move_to_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_tuned_path_on_a_gpu_gives_the_cpus_gradients(attention):
    model, batch = make_model(attn_implementation=attention, output_bias=True).train(), make_batch()
    expected = compute_gradients(model, model(**batch, smoothing=0.1).loss)
    loss = model.cuda()(**move_to_gpu(batch), smoothing=0.1, loss_only=True).loss
    assert_close(compute_gradients(model, loss), expected, atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_finite_with_a_row_of_padding(dtype):
    model, batch = make_model(dropout=0.1).cuda().train(), move_to_gpu(make_batch())
    batch["attention_mask"][1], batch["labels"][1] = 0, -100
    with torch.autocast("cuda", dtype):
        loss = model(**batch, loss_only=True).loss
    assert all(grad.isfinite().all() for grad in compute_gradients(model, loss).values())


def test_half_precision_is_the_default(tmp_path):
    assert PostNormTrainingArguments(str(tmp_path)).mixed_precision in ("bf16", "fp16")


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"optim": "soap"}], ids=str)
def test_training_and_translating_use_the_gpu(options, tmp_path):
    result = train(
        make_capital_pairs(600), tmp_path / "m", **(GPU_SETTINGS | {"max_steps": 400, "dropout": 0} | options)
    )
    translator = Translator.from_pretrained(result.output_dir)
    assert translator.model.device.type == "cuda"
    assert result.scores["exact_match"] > 80


def build_trainer(directory, update_mode, **options):
    model = make_model(dropout=options.pop("dropout", 0)).train()
    options = {"max_steps": 12, "batch_tokens": 256, "learning_rate": 0.003, "save_strategy": "no"} | options
    args = PostNormTrainingArguments(directory, update_mode=update_mode, label_smoothing_factor=0.1, **options)
    examples = make_examples([(3 + index % 7, 2 + index % 5) for index in range(200)] + [(100, 90)])
    return PostNormTrainer(model, args, train_dataset=examples)


@pytest.mark.parametrize("update_mode", ["captured", "compiled"])
def test_graphs_give_the_weights_of_eager_updates(update_mode, tmp_path):
    weights = []
    for mode in ("eager", update_mode):
        trainer = build_trainer(tmp_path, mode, bf16=False, gradient_accumulation_steps=2, adam_epsilon=1e-4)
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("update_mode", ["captured", "compiled"])
def test_no_update_waits_for_the_device(update_mode, tmp_path):
    class ForbidSynchronization(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if 20 <= state.global_step < 40 else "default")

    trainer = build_trainer(tmp_path, update_mode, dropout=0.1, r_drop=1.0, average_window=0.1, max_steps=41)
    trainer.add_callback(ForbidSynchronization())
    try:
        assert trainer.train().global_step == 41
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("update_mode", ["captured", "compiled"])
def test_running_out_of_memory_shrinks_the_batch(update_mode, tmp_path):
    model = make_model(d_model=512, d_ff=8192).train()
    args = PostNormTrainingArguments(
        tmp_path, batch_tokens=65536, max_steps=12, auto_find_batch_size=True, update_mode=update_mode
    )
    trainer = PostNormTrainer(model, args, train_dataset=make_examples([(20, 20)] * 4000))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2 * 2**30
    torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.mem_get_info()[1], 1.0))
    try:
        assert trainer.train().global_step == 12
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.get_batch_tokens() < 65536


def test_data_parallel_gives_the_loss_of_one_device():
    """The stock Trainer wraps the model in DataParallel when several GPUs are visible."""
    model, batch = make_model().cuda().train(), move_to_gpu(make_batch([(7, 3), (2, 6), (4, 4), (5, 5)]))
    label_count = (batch["labels"] >= 0).sum().expand(2, 1)
    losses = torch.nn.DataParallel(model, device_ids=[0, 0])(**batch, num_items_in_batch=label_count).loss
    assert_close(losses.sum(), model(**batch).loss)


def get_train_command(directory, update_mode, *launcher):
    pairs = write_pairs(directory.with_suffix(".tsv"), make_capital_pairs(600))
    settings = GPU_SETTINGS | {"max_steps": 600, "dropout": 0.2, "save_steps": 50, "update_mode": update_mode}
    options = "--train", pairs, "--output_dir", directory, *format_flags(settings)
    return [str(word) for word in (sys.executable, *launcher, "-m", "postnorm", "train", *options)]


@pytest.mark.parametrize("update_mode", ["captured", "compiled"])
def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(update_mode, tmp_path):
    command = get_train_command(tmp_path / "killed", update_mode)
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any((tmp_path / "killed").glob("checkpoint-1??")):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "killed/config.json").exists()
    with subprocess.Popen(command) as resumed:
        run_program(*get_train_command(tmp_path / "whole", update_mode))
    assert resumed.returncode == 0
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")


def test_two_processes_train_one_model(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1", "--nproc_per_node", 2
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"  # NCCL needs a GPU for each process
    run_program(*get_train_command(tmp_path / "m", "compiled", *launcher), "--ddp_backend", backend)
    words, expected = zip(*make_capital_pairs(50), strict=True)
    outputs = Translator.from_pretrained(tmp_path / "m").translate(words)
    assert sum(output == word for output, word in zip(outputs, expected, strict=True)) > 40
