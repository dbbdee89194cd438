"""Train the reference task, spoken letter names to letters, and show the result."""

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from .train import parse_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", metavar="DIRECTORY", help="default: postnorm-demo, or postnorm-demo-2, ...")
    parser.add_argument("--recipe", default="demo", metavar="NAME|FILE", help="demo (the default), tutorial, or a file")
    parser.add_argument("--device", help="such as cpu or cuda (default: a GPU, if there is one)")


def run(args: Namespace) -> None:
    from .allocator import pause_garbage_collection, tune_cpu_memory

    tune_cpu_memory()
    with pause_garbage_collection():
        from postnorm.data.soundmarks import SoundmarkBuilder
        from postnorm.evaluation.scores import count_matching_characters
        from postnorm.inference.translator import Translator
        from postnorm.inspection.report import inspect
        from postnorm.training.artifacts.curves import CURVES_FILE
        from postnorm.training.run import train

    candidates = (Path("postnorm-demo" if number == 1 else f"postnorm-demo-{number}") for number in count(1))
    directory = args.output_dir or next(path for path in candidates if not (path / "config.json").exists())
    builder = SoundmarkBuilder()
    data = builder.load()
    settings = parse_settings(args.settings) | {"recipe": args.recipe, "device": args.device}
    output_directory = train(data["train"], directory, data["validation"], **settings).output_dir
    if output_directory is None:  # a dry run
        return

    test = data["test"][:]
    translator = Translator.from_pretrained(output_directory, device=args.device)
    outputs = translator.translate(test["source"])
    print(f"{'source':<42}{'output':<14}{'noise-free':<14}noisy")
    for row in list(zip(test["source"], outputs, test["clean_target"], test["target"], strict=True))[:5]:
        print("{:<42}{:<14}{:<14}{}".format(*row))
    clean, noisy = (
        count_matching_characters(outputs, [[target] for target in test[column]]).compute_score()
        for column in ("clean_target", "target")
    )
    print(f"\nCharacter accuracy of generate() on {len(outputs)} test examples")
    print(f"  against noise-free targets: {clean:.2f}%")
    print(f"  against noisy targets:      {noisy:.2f}% (a perfect model can expect {builder.config.ceiling:.1f}%)")

    page = output_directory / "inspect.html"
    inspect(translator, test["source"][0]).save(page)
    print(f"\nTraining curves: {output_directory / CURVES_FILE}\nInside the model, for a browser: {page}")
