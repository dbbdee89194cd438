"""The rules that derive settings from the data and the hardware. docs/training.md has them as a table."""

import math
from dataclasses import dataclass

from ...data.text_profile import TextProfile
from .presets import PRESETS
from .schema import Settings

SOAP = "soap"
DENOISING_NOISE = 0.35
SAMPLING_TEMPERATURE = 2.0
REPLAY_FRACTION = 0.4
SYNTHETIC_REPLAY_FRACTION = 0.25
SYNTHETIC_FRACTION = 0.7
MAX_SYNTHESIS_PAIRS = 1500
# Synthetic pairs do not repeat, so they regularise in place of dropout, and more steps help more than width does.
SYNTHESIS_SHAPE = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 64, "d_ff": 256}
SYNTHESIS_BATCH_SIZE, SYNTHESIS_STEP_COUNT, SYNTHESIS_DROPOUT = 32, 4000, 0.1
MAX_VOCAB_SIZE = 32000
MAX_VALIDATION_COUNT = 40
VALIDATION_TOKEN_FRACTION = 0.04  # of the tokens that a run trains on
MIN_TIMED_WARMUP_STEPS = 100


@dataclass(frozen=True)
class DeviceRules:
    """The constants that depend on the kind of device."""

    batch_scale: float  # a batch has this times the square root of the corpus's token count
    min_batch_tokens: int
    max_batch_tokens: int
    base_preset_tokens: float  # the corpus size from which the model is `base`
    tokens_per_minute: float  # the largest corpus size to choose a model for, per minute of max_minutes
    uses_soap: bool


CPU_RULES = DeviceRules(3, 512, 4096, base_preset_tokens=math.inf, tokens_per_minute=20_000, uses_soap=True)
GPU_RULES = DeviceRules(3, 512, 16384, base_preset_tokens=30_000_000, tokens_per_minute=math.inf, uses_soap=False)


@dataclass(frozen=True)
class Hardware:
    device_type: str
    process_count: int
    mixed_precision: str  # "no", "bf16" or "fp16": the one requested, or else the device's fastest

    @property
    def rules(self) -> DeviceRules:
        return CPU_RULES if self.device_type == "cpu" else GPU_RULES


@dataclass(frozen=True)
class TokenStatistics:
    pair_count: int
    token_count: int  # source plus target
    max_length: int  # of either side
    output_length_ratio: float  # target tokens per source token: an upper bound for nearly every pair
    validation_token_count: int
    validation_max_length: int
    has_extra_pairs: bool = False  # synthetic or replayed ones, which the counts above leave out


@dataclass(frozen=True)
class Workload:
    """Everything that the rules of the second stage depend on."""

    statistics: TokenStatistics
    hardware: Hardware
    is_sentences: bool
    initial_d_model: int | None = None  # of the model that is fine-tuned

    @property
    def is_fine_tuning(self) -> bool:
        return self.initial_d_model is not None

    @property
    def has_synthetic_pairs(self) -> bool:
        """Whether a new model trains on a small corpus of words that is blended with synthetic pairs."""
        is_small = self.statistics.pair_count <= MAX_SYNTHESIS_PAIRS
        return self.statistics.has_extra_pairs and is_small and self.is_short_words and not self.is_fine_tuning

    @property
    def is_short_words(self) -> bool:
        return not self.is_sentences and self.statistics.max_length <= 128


# ---- Stage 1: from the text


def choose_segment_type(source: TextProfile, target: TextProfile) -> str:
    is_sentences = (source.is_sentences or target.is_sentences) and not target.is_closed_inventory
    return "sentences" if is_sentences else "words"


def choose_vocabulary(source: TextProfile, target: TextProfile, pair_count: int, overrides: Settings) -> Settings:
    has_sentences = source.is_sentences or target.is_sentences
    if "segment_type" in overrides and not target.is_closed_inventory:
        has_sentences = overrides["segment_type"] == "sentences"
    open_kind = "subwords" if has_sentences else "characters"
    kinds = {
        name: overrides.get(name, "words" if profile.is_closed_inventory else open_kind)
        for name, profile in (("source_tokens", source), ("target_tokens", target))
    }
    is_similar = len(set(kinds.values())) == 1 and source.compute_alphabet_overlap(target) > 0.7
    is_joint = overrides.get("joint_vocabulary", is_similar and "source_vocab_size" not in overrides)

    def choose_size(kind: str, *profiles: TextProfile) -> int:
        if kind != "subwords":
            return MAX_VOCAB_SIZE
        # Each merge should occur often enough to be learnt, so their number grows with the square root of the text.
        merge_count = 3 * math.sqrt(pair_count * sum(profile.mean_length for profile in profiles))
        alphabet_size = len(set().union(*(profile.alphabet for profile in profiles)))
        return min(math.ceil((260 + alphabet_size + merge_count) / 64) * 64, MAX_VOCAB_SIZE)

    if is_joint:
        sizes = {"vocab_size": choose_size(kinds["target_tokens"], source, target)}
    else:
        source_size = overrides.get("vocab_size", choose_size(kinds["source_tokens"], source))
        sizes = {"source_vocab_size": source_size, "vocab_size": choose_size(kinds["target_tokens"], target)}
    return kinds | {"joint_vocabulary": is_joint} | sizes


def choose_replay_fraction(is_sentences: bool, has_replay_data: bool) -> float:
    """A model of words has no inputs that are unlike the new ones, so its own outputs would contradict those."""
    return REPLAY_FRACTION if has_replay_data else SYNTHETIC_REPLAY_FRACTION if is_sentences else 0.0


def choose_synthetic_fraction(is_sentences: bool, pair_count: int) -> float:
    return SYNTHETIC_FRACTION if not is_sentences and pair_count <= MAX_SYNTHESIS_PAIRS else 0.0


# ---- Stage 2: from the token counts and the hardware


def choose_model_shape(workload: Workload, max_minutes: float | None) -> Settings:
    if workload.is_fine_tuning:
        return {}
    if workload.has_synthetic_pairs:
        return PRESETS["tiny"] | SYNTHESIS_SHAPE
    rules = workload.hardware.rules
    tokens: float = workload.statistics.token_count
    if max_minutes is not None and tokens >= 3_000_000:  # a larger model would complete too few steps
        tokens = min(tokens, max(max_minutes * rules.tokens_per_minute, 500_000))
    if tokens >= 3_000_000:
        return PRESETS["base" if tokens >= rules.base_preset_tokens else "small"]
    if workload.is_sentences:
        return PRESETS["tiny"]
    encoder, decoder, d_ff = (2, 2, 256) if tokens < 50_000 else (3, 2, 512) if tokens < 500_000 else (4, 4, 512)
    return PRESETS["tiny"] | {"encoder_layers": encoder, "decoder_layers": decoder, "d_ff": d_ff}


def choose_batch_size(workload: Workload) -> Settings:
    if workload.has_synthetic_pairs:
        return {"per_device_train_batch_size": SYNTHESIS_BATCH_SIZE}
    rules, statistics = workload.hardware.rules, workload.statistics
    tokens = round(rules.batch_scale * math.sqrt(statistics.token_count) / 256) * 256
    tokens = min(max(tokens, rules.min_batch_tokens), rules.max_batch_tokens)
    if workload.is_short_words:  # a batch of words of one length is a biased sample, and would save little padding
        return {"per_device_train_batch_size": round(tokens * statistics.pair_count / statistics.token_count)}
    return {"batch_tokens": tokens}


def choose_optimizer(workload: Workload, d_model: int, overrides: Settings) -> Settings:
    """SOAP halves the steps that words need. Its cost grows with the model's width, and not with the batch size."""
    is_lexicon = workload.is_short_words and workload.statistics.token_count >= 50_000 and not workload.is_fine_tuning
    is_affordable = workload.hardware.rules.uses_soap and workload.hardware.process_count == 1 and d_model <= 192
    uses_soap = is_lexicon and is_affordable and not workload.has_synthetic_pairs and not overrides.get("optim_args")
    optim = overrides.get("optim", SOAP if uses_soap else "adamw_torch_fused")
    return {"optim": optim, "adam_beta1": 0.85 if optim == SOAP else 0.9}


def choose_step_count(workload: Workload, optim: str, steps_per_epoch: int) -> int:
    """Total work grows with the square root of the corpus: a small one needs many epochs, and a large one few."""
    if workload.has_synthetic_pairs:
        return SYNTHESIS_STEP_COUNT
    scale = 44_000 if workload.is_sentences else 10_500 if optim == SOAP else 22_000
    return steps_per_epoch * min(max(round(scale / math.sqrt(workload.statistics.token_count)), 10), 140)


def choose_regularization(workload: Workload, d_model: int, step_count: int, epoch_count: float) -> Settings:
    """Dropout follows how often each pair will be seen, and the learning rate follows the model's width."""
    doublings = math.log2(epoch_count / (20 if workload.is_sentences else 40))
    dropout = min(max(round(2 + 2 * doublings) / 20, 0.1), 0.3)
    inner_dropout = 0.1 if workload.is_short_words else 0.0
    rate = 0.003 * (128 / d_model) ** 0.75
    # Weight decay has a time constant of 1 / (rate * decay) steps, which is kept to a twelfth of the run or more.
    decay = min(12 / (rate * step_count), 0.1 if workload.is_sentences else 0.6)
    return {
        "dropout": SYNTHESIS_DROPOUT if workload.has_synthetic_pairs else dropout,
        "attention_dropout": inner_dropout,
        "activation_dropout": inner_dropout,
        "weight_decay": 0.01 if workload.is_fine_tuning else float(f"{decay:.2g}"),
        "learning_rate": float(f"{rate / 4 if workload.is_fine_tuning else rate:.2g}"),
    }


def choose_intervals(workload: Workload, step_count: int, steps_per_epoch: int, is_timed: bool) -> Settings:
    """`warmup_steps` and `eval_steps`: the settings that a timed run revises with its step count."""
    statistics = workload.statistics
    trained_tokens = step_count / steps_per_epoch * statistics.token_count
    validation_count = int(VALIDATION_TOKEN_FRACTION * trained_tokens / statistics.validation_token_count)
    warmup_steps = min(step_count // 10, 4000)
    if is_timed:  # on a busy machine the step count is underestimated, and a short warm-up would damage the model
        warmup_steps = max(warmup_steps, min(step_count // 2, MIN_TIMED_WARMUP_STEPS))
    eval_steps = math.ceil(step_count / min(max(validation_count, 2), MAX_VALIDATION_COUNT))
    return {"warmup_steps": warmup_steps, "eval_steps": max(eval_steps, 2)}


def choose_validation(workload: Workload) -> Settings:
    return {
        "metric_for_best_model": "chrf" if workload.is_sentences else "token_error_rate",
        "per_device_eval_batch_size": min(8192 // workload.statistics.validation_max_length + 1, 256),
        "output_length_ratio": workload.statistics.output_length_ratio,
    }


def estimate_closing_steps(workload: Workload, steps_per_epoch: int) -> float:
    """The cost, in training steps, of the two greedy validations and the one with beams that end a run."""
    return 5 * workload.statistics.validation_token_count / workload.statistics.token_count * steps_per_epoch


def estimate_run_seconds(step_count: int, step_seconds: float, closing_steps: float) -> float:
    return (step_count * (1 + VALIDATION_TOKEN_FRACTION) + closing_steps) * step_seconds


def count_steps_within(seconds: float, step_seconds: float, closing_steps: float, budget_seconds: float) -> int:
    """The inverse of `estimate_run_seconds`. The reserve is capped, so that a temporary stall cannot end a run."""
    reserved_seconds = min(closing_steps * step_seconds + 1, 0.1 * budget_seconds)
    return int((seconds - reserved_seconds) / step_seconds / (1 + VALIDATION_TOKEN_FRACTION))
