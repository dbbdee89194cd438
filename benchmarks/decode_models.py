"""The models of decode_speed.py and command_speed.py, with the same weights in each contender's format.

    python benchmarks/decode_models.py DATA_DIRECTORY OUTPUT_DIRECTORY [--tiny_model MODEL] [--models NAME ...]

DATA_DIRECTORY holds multi30k/{raw,tok} and cmudict. `tiny` is MODEL, a postnorm or Marian model of multi30k/tok, or
else is trained here for 5 epochs. The others have random weights, and outputs of a fixed length.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch

import postnorm

OUTPUT_LENGTHS = {"base": 16, "words": 8, "long": 200, "separate": 16}
LINE_COUNTS = {"tiny": 1000, "base": 96, "words": 2000, "long": 16, "separate": 500}


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def build_trained_model(data: Path, model: Path | None, directory: Path) -> list[str]:
    corpus = data / "multi30k/tok"
    if model is None:
        train, valid = ([corpus / f"{split}.en", corpus / f"{split}.de"] for split in ("train", "val"))
        postnorm.train(train, directory / "postnorm", valid, preset="tiny", vocab_size=10000, num_train_epochs=5)
    elif json.loads((model / "config.json").read_text())["model_type"] == "marian":
        postnorm.convert(model, directory / "postnorm")
    else:
        shutil.copytree(model, directory / "postnorm")
    shutil.copyfile(corpus / "test2016.de", directory / "references.txt")
    write_lines(directory / "distinct_lines.txt", list(dict.fromkeys(read_lines(corpus / "train.en")))[:10000])
    return read_lines(corpus / "test2016.en")


def build_random_model(name: str, data: Path, directory: Path) -> list[str]:
    sides = [read_lines(data / f"multi30k/raw/train.{language}") for language in ("en", "de", "fr")]
    texts = read_lines(data / "multi30k/raw/test2016.en")
    if name == "words":
        texts = list(dict.fromkeys(line.split("\t")[0] for line in read_lines(data / "cmudict/test.tsv")))
        tokenizer = postnorm.train_tokenizer(texts, kind="characters")
    elif name == "separate":
        tokenizer = postnorm.train_tokenizer(*sides[:2], joint=False, vocab_size=6000, target_vocab_size=8000)
    else:
        vocab_size = 32000 if name == "base" else 10000
        tokenizer = postnorm.train_tokenizer([line for side in sides for line in side], vocab_size=vocab_size)
        tokenizer.add_tokens([f"<unused{index}>" for index in range(vocab_size - len(tokenizer))])
    if name == "long":
        texts = [" ".join(texts[start : start + 14]) for start in range(0, len(texts), 14)]

    torch.manual_seed(0)
    config = postnorm.PostNormConfig.from_preset(
        "base" if name == "base" else "tiny",
        vocab_size=len(tokenizer.target),
        source_vocab_size=None if tokenizer.is_joint else len(tokenizer),
        tie_word_embeddings=False,
        output_bias=True,
        # Random weights never copy a number, so protecting spans would add a second search that no peer runs.
        text_policy={"is_sentences": False},
    )
    model = postnorm.PostNormForConditionalGeneration(config)
    model.lm_head.bias.data[:4] = -30  # no special token is generated, so no output ends before max_length
    model.generation_config.max_length = 1 + OUTPUT_LENGTHS[name]
    model.save_pretrained(directory / "postnorm")
    tokenizer.save_pretrained(directory / "postnorm")
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tiny_model", type=Path)
    parser.add_argument("--models", nargs="+", choices=LINE_COUNTS, default=list(LINE_COUNTS))
    args = parser.parse_args()
    for name in args.models:
        directory = args.output / name
        directory.mkdir(parents=True)
        if name == "tiny":
            texts = build_trained_model(args.data, args.tiny_model, directory)
        else:
            texts = build_random_model(name, args.data, directory)
        write_lines(directory / "input.txt", texts[: LINE_COUNTS[name]])
        for format_name in ["ctranslate2"] + ["marian"] * (name != "separate"):
            postnorm.export(directory / "postnorm", directory / format_name, to=format_name)


if __name__ == "__main__":
    main()
