"""One contender of a training benchmark, in its own process. Imports are local: eole's environment has no postnorm."""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from meter import HAS_GPU, PROCESS_COUNT, Meter

Task = dict[str, Any]
MAX_STEPS = 100_000  # the meter ends the process long before
EPOCHS_PER_PASS = 40  # so that data loader workers do not restart every few updates


def read_ids(task: Task) -> dict[str, list[list[int]]]:
    return json.loads(Path(task["directory"], "ids.json").read_text())


def run_postnorm(task: Task, meter: Meter) -> None:
    from postnorm import PostNormTrainer
    from postnorm.scripts import main

    files = [f"{task['directory']}/train.{side}" for side in ("source", "target")]
    settings = task["shape"] | {"batch_tokens": task["update_tokens"], "max_steps": MAX_STEPS, "eval_steps": MAX_STEPS}
    settings |= {"source_tokens": task["kind"], "target_tokens": task["kind"], "joint_vocabulary": True}
    settings |= {"vocab_size": task["vocab_size"], "label_smoothing_factor": task["smoothing"]}
    settings |= {"dropout": task["dropout"], "attention_dropout": 0, "activation_dropout": 0}
    settings["optim"] = "adamw_torch_fused"  # as the peers: under another optimiser a token is worth something else
    settings |= {name: task[name] for name in task.keys() & {"update_mode"}}
    meter.instrument_trainer(PostNormTrainer)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    sys.exit(
        main(
            [
                "train",
                "--train",
                *files,
                "--valid",
                *files,
                "--output_dir",
                tempfile.mkdtemp(dir=task["directory"]),
                *flags,
            ]
        )
    )


def run_marian(task: Task, meter: Meter) -> None:
    from transformers import MarianConfig, MarianMTModel

    shape = task["shape"]
    sizes = {name: shape[name] for name in ("d_model", "encoder_layers", "decoder_layers")}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_ffn_dim": shape["d_ff"], f"{stack}_attention_heads": shape["num_heads"]}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
    rest = {"activation_function": "relu", "scale_embedding": True, "attn_implementation": task["attention"]}
    config = MarianConfig(vocab_size=task["vocab_size"], dropout=task["dropout"], **sizes, **ids, **rest)
    train_under_stock_trainer(MarianMTModel(config), task, meter)


def run_stock(task: Task, meter: Meter) -> None:
    from postnorm import PostNormConfig, PostNormForConditionalGeneration

    config = PostNormConfig(vocab_size=task["vocab_size"], dropout=task["dropout"], **task["shape"])
    train_under_stock_trainer(PostNormForConditionalGeneration(config), task, meter)


def train_under_stock_trainer(model: Any, task: Task, meter: Meter) -> None:
    import datasets
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    from postnorm import train_tokenizer

    ids = read_ids(task)
    pair_tokens = sum(len(row) for rows in ids.values() for row in rows) / len(ids["labels"])
    size = max(round(task["update_tokens"] / pair_tokens / task["pieces"] / PROCESS_COUNT), 1)
    # Grouping by target length leaves the least padding in the costlier stack and the output layer.
    data = datasets.Dataset.from_dict(ids | {"length": [len(row) for row in ids["labels"]]})

    class ShuffledTrainer(Seq2SeqTrainer):
        """Grouped batches come longest first. Shuffling them makes the timed ones a fair sample of the epoch."""

        def _get_train_sampler(self, *_: Any) -> list[int]:
            order = torch.tensor(list(super()._get_train_sampler(data)))
            batches = order[: len(order) // size * size].view(-1, size)
            epochs = [batches[torch.randperm(len(batches))] for _ in range(EPOCHS_PER_PASS if HAS_GPU else 1)]
            return torch.cat(epochs).flatten().tolist()

    args = Seq2SeqTrainingArguments(
        tempfile.mkdtemp(dir=task["directory"]),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=task["pieces"],
        train_sampling_strategy="group_by_length",
        label_smoothing_factor=task["smoothing"],
        optim="adamw_torch_fused",
        bf16=task["precision"] == "bfloat16",
        fp16=task["precision"] == "float16",
        use_cpu=not HAS_GPU,
        dataloader_num_workers=task.get("workers", 0),
        torch_compile_mode=task.get("compile"),
        ddp_find_unused_parameters=False,
        logging_nan_inf_filter=False,  # it would synchronise the device at every step
        max_steps=MAX_STEPS,
        save_strategy="no",
        disable_tqdm=True,
    )
    meter.instrument_trainer(Seq2SeqTrainer)
    tokenizer = train_tokenizer(["only its <pad> is used"], kind="words")
    collator = DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=task.get("pad_to_multiple_of"))
    ShuffledTrainer(model, args, collator, data).train()


def run_eole(task: Task, meter: Meter) -> None:
    from eole.bin.run.train import train
    from eole.config.run import TrainConfig
    from eole.trainer import Trainer

    directory, shape, ids = Path(tempfile.mkdtemp(dir=task["directory"])), task["shape"], read_ids(task)
    for name, rows in (("src", ids["input_ids"]), ("tgt", [row[:-1] for row in ids["labels"]])):  # eole ends targets
        (directory / name).write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    (directory / "vocab").write_text("".join(f"{token}\t1\n" for token in [2, *range(5, task["vocab_size"])]))

    def train_step(trainer: Any, batches: list[Any], *others: Any, **options: Any) -> None:
        for batch in batches:
            meter.count_tokens(batch["srclen"], batch["tgt"][:, 1:] != trainer.train_loss.padding_idx)
        original(trainer, batches, *others, **options)
        meter.count_update()

    original, Trainer._train_step = Trainer._train_step, train_step
    model = {"architecture": "transformer", "layers": shape["encoder_layers"], "hidden_size": shape["d_model"]}
    model |= {"heads": shape["num_heads"], "transformer_ff": shape["d_ff"]}
    model |= {"share_embeddings": True, "share_decoder_embeddings": True}
    model["embeddings"] = {"word_vec_size": shape["d_model"], "position_encoding_type": "SinusoidalInterleaved"}
    # Its budget counts the longer side only.
    batches = {"batch_type": "tokens", "batch_size": task["update_tokens"] // 2 // task["pieces"]}
    batches |= {"batch_size_multiple": 1, "accum_count": [task["pieces"]], "bucket_size": len(ids["labels"])}
    training = batches | {"normalization": "tokens", "optim": "adamw", "learning_rate": 1e-4}
    training |= {
        "num_workers": task.get("workers", 0),
        "prefetch_factor": 8,
        "torch_compile": bool(task.get("compile")),
    }
    training |= {"dropout": [task["dropout"]], "attention_dropout": [0.0], "label_smoothing": task["smoothing"]}
    training |= {"compute_dtype": {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}[task["precision"]]}
    training |= {"use_amp": task["precision"] != "bfloat16", "self_attn_backend": "pytorch", "max_grad_norm": 1.0}
    training |= {"train_steps": MAX_STEPS, "save_checkpoint_steps": 0, "model_path": str(directory / "eole")}
    training |= {"param_init_method": "xavier_uniform", "gpu_ranks": [0] if HAS_GPU else []}
    data = {"corpus": {"path_src": str(directory / "src"), "path_tgt": str(directory / "tgt")}}
    vocab = {"src_vocab": str(directory / "vocab"), "share_vocab": True, "vocab_size_multiple": 1}
    train(TrainConfig(data=data, model=model, training=training, seed=1, report_every=MAX_STEPS, **vocab))


if __name__ == "__main__":
    task = json.loads(sys.argv[2])
    if "cudnn_attention" in task:
        torch.backends.cuda.enable_cudnn_sdp(task["cudnn_attention"])
    contenders = {"postnorm": run_postnorm, "marian": run_marian, "stock": run_stock, "eole": run_eole}
    runpy.run_path(str(Path(__file__).parents[1] / "scripts/allocator.py"))["tune_cpu_memory"]()  # for the peers too
    min_warmup_updates = 10 if task.get("compile") else 1  # new shapes cause further compilations
    contenders[sys.argv[1]](task, Meter(task["seconds"], task.get("is_gated", False), min_warmup_updates))
