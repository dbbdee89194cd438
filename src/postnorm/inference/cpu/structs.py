"""The data that Python passes to the kernels, which read these classes' attributes by name.

Feature axes are padded with zeros to a multiple of PANEL.
"""

import struct
from array import array
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, NamedTuple, get_origin

import numpy as np

BLOCK = 16  # lanes of a narrow vector: the output features whose weights are stored together
PANEL = 64  # lanes of a wide vector
SOFTMAX_TILE = 512  # logits that are added to a softmax at a time
LOWEST = -1e30  # a logit that is never selected
INT16_MAX = 2**15 - 1
INT16_NORM = 46000  # of an int16 row. The dot product of two such rows fits in an int32.
RELU, SILU, GELU, GELU_TANH = range(4)


class ArraySpec(NamedTuple):
    """A C-contiguous array."""

    ndim: int
    dtype: type
    int8_dtype: type | None = None  # replaces dtype in the int8 engine


FloatVector = Annotated[np.ndarray, ArraySpec(1, np.float32)]
FloatMatrix = Annotated[np.ndarray, ArraySpec(2, np.float32)]
FloatTensor = Annotated[np.ndarray, ArraySpec(3, np.float32)]
IndexVector = Annotated[np.ndarray, ArraySpec(1, np.int64)]
IndexTensor = Annotated[np.ndarray, ArraySpec(3, np.int64)]
ProductInputs = Annotated[np.ndarray, ArraySpec(2, np.float32, np.int32)]  # an int32 holds four bytes
WeightBlocks = Annotated[np.ndarray, ArraySpec(3, np.float32, np.int32)]
# A row holds a key and then a value. The int8 engine stores float16, as uint16 because Numba has no float16.
KeyValueRows = Annotated[np.ndarray, ArraySpec(2, np.float32, np.uint16)]
KeyValueCache = Annotated[np.ndarray, ArraySpec(4, np.float32, np.uint16)]  # [slots, layers, positions, features]


@dataclass
class Struct:
    """At construction, writes its fields as 64-bit words at `address`. Later assignments do not reach the kernels.

    An array is its data pointer and its shape, a struct its address, and a list the address of its length and items.
    """

    def __post_init__(self) -> None:
        self.words = array("q")
        self.list_words: list[array[int]] = []
        for name, field in self.__dataclass_fields__.items():
            self.words.extend(self.convert_to_words(getattr(self, name), field.type))
        self.address = self.words.buffer_info()[0]

    def convert_to_words(self, value: Any, annotation: Any) -> list[int]:
        if isinstance(value, np.ndarray):
            spec = annotation.__metadata__[0]
            if value.ndim != spec.ndim or value.dtype.type not in spec[1:] or not value.flags.c_contiguous:
                raise TypeError(f"expected a contiguous array of {spec}, not {value.dtype} with shape {value.shape}")
            return [value.ctypes.data, *value.shape]
        if isinstance(value, Struct):
            return [value.address]
        if get_origin(annotation) is list:
            self.list_words.append(array("q", [len(value), *(item.address for item in value)]))
            return [self.list_words[-1].buffer_info()[0]]
        return list(struct.unpack("q", struct.pack("d", value))) if annotation is float else [int(value)]


@dataclass
class Linear(Struct):
    """A word of `weight` is a float32, four int8, or in a screened OutputLayer the bits of two int16."""

    weight: WeightBlocks  # [outputs / BLOCK, words, BLOCK]
    bias: FloatVector
    scale: FloatVector  # the value of one quantization step of each output's weights. Empty for float32 weights.
    weight_sum: FloatVector  # int8 only: the sum of each output's dequantized weights


@dataclass
class OutputLayer(Struct):
    """If it is screened, `linear` only estimates the logits, and kernels/selection.py recomputes those that matter."""

    linear: Linear  # its padding has the bias LOWEST
    is_screened: bool
    exact_weight: FloatMatrix  # screened only: [vocabulary, d_model]
    max_error: float  # screened only: an estimate is within max_error * Workspace.row_scales[row] of its logit


@dataclass
class LayerNorm(Struct):
    weight: FloatVector
    bias: FloatVector
    mask: FloatVector  # 1 for a feature, 0 for padding
    feature_count: int
    eps: float


@dataclass
class HeadLayout(Struct):
    """Heads are in groups whose features are interleaved: feature i of a group belongs to head i % heads_per_group."""

    group_count: int
    heads_per_group: int  # a power of two, at most BLOCK
    key_width: int  # of one group
    value_width: int


@dataclass
class Attention(Struct):
    in_proj: Linear  # queries, keys and values; in cross-attention, only queries. Queries include the 1/√d_k.
    out_proj: Linear
    norm: LayerNorm
    heads: HeadLayout


@dataclass
class FeedForward(Struct):
    fc1: Linear
    activation: int
    fc2: Linear
    norm: LayerNorm


@dataclass
class EncoderLayer(Struct):
    self_attention: Attention
    feed_forward: FeedForward


@dataclass
class DecoderLayer(Struct):
    self_attention: Attention
    memory_proj: Linear  # the keys and values of cross-attention
    cross_attention: Attention
    feed_forward: FeedForward


@dataclass
class Embedding(Struct):
    weight: FloatMatrix
    scale: float


@dataclass
class Model(Struct):
    source_embedding: Embedding
    encoder_layers: list[EncoderLayer]
    target_embedding: Embedding
    decoder_layers: list[DecoderLayer]
    lm_head: OutputLayer


@dataclass
class ProductQueue(Struct):
    """Lets helper threads take panels of one thread's matrix products. kernels/products.py has the protocol."""

    counters: IndexVector
    product: IndexVector  # the arguments of the current product


@dataclass
class Workspace(Struct):
    """One thread's scratch memory. A row is a source token in the encoder, and a beam in the decoder."""

    sinusoids: FloatMatrix  # [positions, d_model]
    x: FloatMatrix  # the residual stream
    projected: FloatMatrix  # the output of a sublayer's first product
    context: FloatMatrix  # the output of attention
    update: FloatMatrix  # the output of a sublayer's last product
    quantized: ProductInputs  # an integer product's input is row_scales * quantized, plus row_minimums in int8
    row_minimums: FloatVector
    row_scales: FloatVector
    key_indices: IndexVector  # the rows of a cache that one query attends to
    attention_scores: FloatMatrix  # [keys, BLOCK]
    product_queue: ProductQueue


@dataclass
class EncoderBatch(Struct):
    """Source s is tokens[offsets[s] : offsets[s + 1]]: there is no padding."""

    tokens: IndexVector
    offsets: IndexVector
    keys_values: KeyValueRows  # scratch memory for the self-attention of one source
    memory: KeyValueCache  # the output


@dataclass
class Candidates(Struct):
    """Next tokens and their log-probabilities: [slots, beams, candidates]."""

    tokens: IndexTensor
    log_probs: FloatTensor


@dataclass
class DecoderBatch(Struct):
    """The first five fields are those of inference.batch.Batch."""

    paths: Annotated[np.ndarray, ArraySpec(4, np.int32)]
    positions: IndexVector
    source_lengths: IndexVector
    memory: KeyValueCache
    cache: KeyValueCache
    num_beams: int
    row_slots: IndexVector  # the slot and the beam of each workspace row
    row_beams: IndexVector
    logits: FloatMatrix  # [rows, a multiple of SOFTMAX_TILE]: one part of the vocabulary at a time
    max_logits: FloatVector  # each row's running softmax: the maximum logit, and Σ exp(logit - maximum)
    exp_sums: FloatVector
    suppression: FloatVector  # LOWEST for a suppressed token, otherwise 0
    renormalize_logits: bool
    needs_log_probs: bool
    best: Candidates  # the output, best first
    probabilities: FloatTensor  # [slots, beams, vocabulary]. Unless it is empty, it is the output instead of `best`.


# Indices into ProductQueue.counters. They are a cache line apart, so that threads do not contend for one line.
PUBLISHED, CLAIMED, COMPLETED, HELPER_COUNT = range(0, 32, 8)


def round_up(size: int, multiple: int = PANEL) -> int:
    return size + -size % multiple


def allocate_aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An uninitialized array that starts on a cache line."""
    buffer = np.empty(prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)
