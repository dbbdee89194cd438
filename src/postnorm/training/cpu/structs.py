"""The data that Python passes to the training kernels. Workers share weights, and own gradients and activations.

An activation matrix has a row for each token of a micro-batch, and BLOCK unused columns after its features.
"""

from dataclasses import dataclass

from ...inference.cpu.structs import FloatMatrix, FloatTensor, FloatVector, IndexVector, Struct

PACK_WEIGHTS, RUN_SHARDS, SUM_GRADIENTS = range(3)  # the phases of a batch
QUERY_CHUNK = 96  # attention holds the scores of this many queries at a time
TILE = 8  # matrices are transposed in squares of this size, so a head's size must be a multiple of it


@dataclass
class Dropout(Struct):
    threshold: int  # an element is dropped if its 32 random bits are below this
    scale: float
    site: int  # distinguishes its masks from those of the model's other dropouts


@dataclass
class PackedWeight(Struct):
    """A weight matrix, and the two copies of it in the order that products read."""

    weight: FloatMatrix  # [outputs, inputs]
    bias: FloatVector  # empty if there is none
    forward_blocks: FloatTensor  # [outputs / BLOCK, inputs, BLOCK]
    backward_blocks: FloatTensor  # [inputs / BLOCK, outputs, BLOCK]
    padded_bias: FloatVector


@dataclass
class Linear(Struct):
    packed: PackedWeight
    weight_gradient: FloatMatrix
    bias_gradient: FloatVector


@dataclass
class ResidualNorm(Struct):
    """output = norm(x + dropout(update))"""

    dropout: Dropout
    weight: FloatVector
    bias: FloatVector
    eps: float
    weight_gradient: FloatVector
    bias_gradient: FloatVector
    normalized: FloatMatrix  # before the weight and the bias
    inverse_stds: FloatVector
    output: FloatMatrix


@dataclass
class Attention(Struct):
    input: FloatMatrix  # the previous sublayer's output
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: Linear
    norm: ResidualNorm
    dropout: Dropout
    num_heads: int
    d_k: int
    d_v: int
    is_causal: bool
    q: FloatMatrix
    k: FloatMatrix
    v: FloatMatrix
    context: FloatMatrix


@dataclass
class FeedForward(Struct):
    input: FloatMatrix
    fc1: Linear
    fc2: Linear
    norm: ResidualNorm
    dropout: Dropout
    hidden: FloatMatrix


@dataclass
class Layer(Struct):
    attentions: list[Attention]  # self-attention and, in the decoder, cross-attention
    feed_forward: FeedForward


@dataclass
class Embedding(Struct):
    weight: FloatMatrix
    weight_gradient: FloatMatrix
    scale: float
    dropout: Dropout
    output: FloatMatrix


@dataclass
class Stack(Struct):
    embedding: Embedding
    layers: list[Layer]
    output: FloatMatrix
    gradient: FloatMatrix  # of the loss, in the residual stream at the point that the backward pass has reached


@dataclass
class Workspace(Struct):
    """Scratch memory, which all sublayers use in turn."""

    sinusoids: FloatMatrix
    update: FloatMatrix  # the output of a sublayer's last product, or its gradient
    inner_gradient: FloatMatrix  # of that product's input
    q_gradient: FloatMatrix
    k_gradient: FloatMatrix
    v_gradient: FloatMatrix
    key_blocks: FloatTensor  # one head's keys and values, transposed
    value_blocks: FloatTensor
    attention_weights: FloatMatrix  # [QUERY_CHUNK, keys]
    score_gradient: FloatMatrix
    logits: FloatMatrix  # of one chunk of tokens
    logit_difference: FloatVector  # between R-Drop's two copies of a token


@dataclass
class Worker(Struct):
    encoder: Stack
    decoder: Stack
    lm_head: Linear
    workspace: Workspace
    gradient: FloatVector  # all the weights' gradients are views of this. It is zero between batches.


@dataclass
class Sequences(Struct):
    """One side of a micro-batch, with no padding: sequence s is tokens[offsets[s] : offsets[s + 1]]."""

    tokens: IndexVector
    offsets: IndexVector
    seed: int  # the dropout masks of row r depend on seed + r


@dataclass
class MicroBatch(Struct):
    """With R-Drop, the second half of its sequences repeats the first."""

    source: Sequences
    target: Sequences
    labels: IndexVector  # negative where there is no loss


@dataclass
class Shard(Struct):
    worker: Worker
    micro_batches: list[MicroBatch]


@dataclass
class Objective(Struct):
    smoothing: float
    r_drop: float
    scale: float  # the inverse of the update's label count


@dataclass
class Model(Struct):
    packed_weights: list[PackedWeight]
    gradient: FloatVector  # the sum over all workers


@dataclass
class Job(Struct):
    """One batch. In each phase, threads claim tasks by incrementing a counter. There is one task for each shard."""

    model: Model
    shards: list[Shard]
    objective: Objective
    accumulates: bool  # whether to add to the model's gradient, or to replace it
    counters: IndexVector  # the phase, and the next task
    losses: FloatVector  # outputs, by task
    squared_norms: FloatVector


@dataclass
class WeightUpdate(Struct):
    """A weight, or a range of one, with its optimiser state. A dimension that is not projected has empty matrices."""

    weight: FloatMatrix
    gradient: FloatMatrix
    mean: FloatMatrix  # Adam's moments
    square: FloatMatrix
    row_basis: FloatMatrix
    column_basis: FloatMatrix
    row_covariance: FloatMatrix
    column_covariance: FloatMatrix


@dataclass
class UpdateTask(Struct):
    updates: list[WeightUpdate]
    scratch: FloatMatrix  # three rows, each as long as the largest projected matrix or basis


@dataclass
class UpdateJob(Struct):
    """One step of AdamW or SOAP, for weights that share their hyperparameters."""

    tasks: list[UpdateTask]
    counters: IndexVector  # the next task
    beta1: float
    beta2: float
    eps: float
    step_size: float  # the learning rate over the first moment's bias correction
    inverse_correction: float  # of the second moment's bias
    weight_scale: float  # 1 - learning rate * weight decay
    covariance_decay: float  # 1 in a step that leaves the covariances as they are
