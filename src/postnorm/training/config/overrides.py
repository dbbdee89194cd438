"""The user's settings, from flags, keywords or a recipe: their validation and their precedence."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from ...errors import PostNormError
from .presets import PRESETS
from .recipes import read_recipe
from .schema import SCHEMA, Settings

# A layer that sets one setting of a group replaces the whole group in the layers below it.
EXCLUSIVE_GROUPS = [
    {"max_steps", "num_train_epochs", "max_minutes"},
    {"batch_tokens", "per_device_train_batch_size"},
    {"bf16", "fp16"},
]
# A layer that sets one of the values removes the key from the layers below it.
DEPENDENT_SETTINGS = {
    "optim_args": {"optim"},
    "schedule_revisions": {"max_steps", "num_train_epochs", "max_minutes", "warmup_steps", "eval_steps"},
}
REQUIRED_VALUES = {"predict_with_generate": True, "prediction_loss_only": False, "batch_eval_metrics": False}


def merge_layers(*layers: Settings) -> Settings:
    """The one rule of precedence: a later layer overrides an earlier one, and None means unset.

    The order is always values derived from the data, then the recipe, then options.
    """
    merged: Settings = {}
    for layer in layers:
        values = {name: value for name, value in layer.items() if value is not None}
        replaced = {name for group in EXCLUSIVE_GROUPS if group & values.keys() for name in group}
        replaced |= {name for name, dependencies in DEPENDENT_SETTINGS.items() if dependencies & values.keys()}
        merged = {name: value for name, value in merged.items() if name not in replaced} | values
    return merged


def load_overrides(recipe: str | Path | None, options: Settings, trainer_types: Mapping[str, Any]) -> Settings:
    """Everything that the user set. `trainer_types` has the type of each of Trainer's arguments, which pass through."""
    layers = read_recipe(recipe) if recipe else {}, options
    return merge_layers(*(expand_aliases(validate_layer(layer, trainer_types)) for layer in layers))


def validate_layer(layer: Settings, trainer_types: Mapping[str, Any]) -> Settings:
    settings = {name: convert_value(name, value, trainer_types) for name, value in layer.items()}
    settings = {name: value for name, value in settings.items() if value is not None}
    if {"batch_tokens", "per_device_train_batch_size"} <= settings.keys():
        raise PostNormError("batch_tokens and per_device_train_batch_size both set the size of a batch: give one")
    if settings.get("hub_strategy") in ("checkpoint", "all_checkpoints"):
        raise PostNormError("checkpoints hold pickles and are never pushed: hub_strategy is 'end' or 'every_save'")
    for name, required in REQUIRED_VALUES.items():
        if settings.get(name, required) != required:
            raise PostNormError(f"{name} must stay {required}: validation scores generated text")
    if revisions := settings.get("schedule_revisions"):
        first_steps = [revision[0] for revision in revisions]
        is_ordered = first_steps[0] == 0 and first_steps == sorted(set(first_steps))
        if not is_ordered or any(end <= start or warmup < 0 or every < 1 for start, end, warmup, every in revisions):
            raise PostNormError("schedule_revisions is not a schedule that a run wrote: remove it from the recipe")
    return settings


def expand_aliases(layer: Settings) -> Settings:
    """Replace `preset`, `dtype` and `gradient_checkpointing` by the settings that they stand for."""
    settings = dict(layer)
    if dtype := settings.pop("dtype", None):
        settings |= {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    for name in ("gradient_checkpointing", "gradient_checkpointing_kwargs"):
        if name in settings:
            settings[name.replace("gradient", "activation")] = settings.pop(name)
    return PRESETS.get(settings.pop("preset", ""), {}) | settings


def convert_value(name: str, value: Any, trainer_types: Mapping[str, Any]) -> Any:
    """`value` as the setting's type, in JSON form: "1e-3" from a command line becomes a float."""
    if name not in SCHEMA and name not in trainer_types:
        matches = get_close_matches(str(name), [*SCHEMA, *trainer_types], n=1)
        raise PostNormError(f"unknown setting {name!r}" + (f". Did you mean {matches[0]!r}?" if matches else ""))
    if value is None:
        return None
    value_type: Any = SCHEMA[name].type if name in SCHEMA else trainer_types[name]
    if isinstance(value, bool) and bool not in get_member_types(value_type):  # pydantic would convert it to 0 or 1
        raise PostNormError(f"{name} needs a value: it is not a true or false option")
    if isinstance(value, Path):
        value = str(value)
    if name == "source_column" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if name in SCHEMA and SCHEMA[name].metadata["limits"]:
        value_type = Annotated[value_type, Field(**SCHEMA[name].metadata["limits"])]
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)
    adapter = TypeAdapter(value_type, config=config)
    try:
        return adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        raise PostNormError(f"{name} cannot be {value!r}: {error.errors()[-1]['msg'].lower()}") from None


def get_member_types(value_type: Any) -> tuple[Any, ...]:
    return get_args(value_type) if get_origin(value_type) in (Union, UnionType) else (value_type,)
