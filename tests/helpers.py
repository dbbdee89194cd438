import random
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from postnorm import PostNormConfig, PostNormForConditionalGeneration

ROOT = Path(__file__).parent.parent
POSTNORM = str(Path(sys.executable).with_name("postnorm"))
PAD, BOS, EOS, UNK = range(4)

SHAPE = {"d_model": 32, "d_ff": 48, "num_heads": 4, "encoder_layers": 2, "decoder_layers": 2}
# Settings for train() that finish in a second or two. They hold on a CPU in float32 whatever the machine.
QUICK = SHAPE | {"encoder_layers": 1, "decoder_layers": 1, "max_steps": 12, "batch_tokens": 256, "learning_rate": 0.01}
QUICK |= {"use_cpu": True, "bf16": False, "synthetic_fraction": 0}


def make_model(seed=0, **overrides):
    """Random everywhere, so that a bias or a norm in the wrong place shows."""
    torch.manual_seed(seed)
    model = PostNormForConditionalGeneration(PostNormConfig(**(SHAPE | {"vocab_size": 40, "dropout": 0} | overrides)))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def make_examples(lengths, seed=0, vocab=30):
    rng = random.Random(seed)

    def make_tokens(length):
        return [rng.randrange(4, vocab) for _ in range(length - 1)] + [EOS]

    return [{"input_ids": make_tokens(source), "labels": make_tokens(target)} for source, target in lengths]


def make_batch(lengths=((7, 3), (2, 6), (4, 4)), seed=0):
    examples = make_examples(lengths, seed)

    def pad_column(name, padding_value):
        rows = [torch.tensor(example[name]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding_value)

    ids = pad_column("input_ids", PAD)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": pad_column("labels", -100)}


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def make_words(count, seed=0, letters="abcdefgh", lengths=(2, 5)):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found["".join(rng.choices(letters, k=rng.randint(*lengths)))] = None
    return list(found)


def make_capital_pairs(count, seed=0):
    return [(word, word.upper()) for word in make_words(count, seed)]


def write_pairs(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


def format_flags(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


def assert_same_weights(first, second, **tolerance):
    weights = [load_file(Path(directory, "model.safetensors")) for directory in (first, second)]
    torch.testing.assert_close(*weights, **(tolerance or {"rtol": 0, "atol": 0}))


def run_program(*words, **options):
    """Run a program that must succeed, and return its stdout."""
    options.setdefault("input", "")
    process = subprocess.run(
        [str(word) for word in words], capture_output=True, encoding="utf-8", timeout=900, **options
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def run_without_postnorm(code, **options):
    return run_program(sys.executable, "-c", f"import sys; sys.modules['postnorm'] = None\n{code}", **options)


def move_padding_left(rows, is_token):
    return torch.stack([row.roll(int((flags == 0).sum())) for row, flags in zip(rows, is_token, strict=True)])
