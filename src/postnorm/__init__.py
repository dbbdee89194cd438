"""The 2017 post-norm Transformer as a Hugging Face model package. Importing it registers the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from .conversion.converting import convert as convert
    from .conversion.exporting import export as export
    from .data.soundmarks import SoundmarkBuilder as SoundmarkBuilder
    from .errors import PostNormError as PostNormError
    from .evaluation.evaluator import evaluate as evaluate
    from .inference.translator import Translator as Translator
    from .inspection.report import inspect as inspect
    from .inspection.shapes import trace as trace
    from .modeling import PostNormConfig as PostNormConfig
    from .modeling import PostNormForConditionalGeneration as PostNormForConditionalGeneration
    from .modeling import PostNormModel as PostNormModel
    from .tokenization import PostNormTokenizer as PostNormTokenizer
    from .tokenization import train_tokenizer as train_tokenizer
    from .training.run import train as train
    from .training.trainer.arguments import PostNormTrainingArguments as PostNormTrainingArguments
    from .training.trainer.trainer import PostNormTrainer as PostNormTrainer

# Each name is imported on first use: someone who only translates does not wait for datasets and Trainer to load.
_MODULES = {
    "PostNormConfig": ".modeling",
    "PostNormError": ".errors",
    "PostNormForConditionalGeneration": ".modeling",
    "PostNormModel": ".modeling",
    "PostNormTokenizer": ".tokenization",
    "PostNormTrainer": ".training.trainer.trainer",
    "PostNormTrainingArguments": ".training.trainer.arguments",
    "SoundmarkBuilder": ".data.soundmarks",
    "Translator": ".inference.translator",
    "convert": ".conversion.converting",
    "evaluate": ".evaluation.evaluator",
    "export": ".conversion.exporting",
    "inspect": ".inspection.report",
    "trace": ".inspection.shapes",
    "train": ".training.run",
    "train_tokenizer": ".tokenization",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


def _register_auto_classes(transformers: object) -> None:
    """Each package registers its classes when imported. One of them may be the importer of `transformers`."""
    import_module(".modeling", __name__)
    import_module(".tokenization", __name__)


# Registration imports torch, which takes seconds, so it is deferred until the process imports transformers.
register_post_import_hook(_register_auto_classes, "transformers")
