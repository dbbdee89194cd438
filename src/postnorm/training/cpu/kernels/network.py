"""The forward and backward pass of one micro-batch. The forward half mirrors modeling/layers.py."""

from ....inference.cpu.kernels import vectors as v
from ....inference.cpu.kernels.compiler import kernel
from ....inference.cpu.structs import BLOCK, FloatMatrix
from ..structs import Attention, FeedForward, MicroBatch, Objective, Sequences, Stack, Worker, Workspace
from .attention import attend
from .loss import backpropagate_loss
from .operations import (
    add_and_normalize,
    apply_relu,
    backpropagate_embedding,
    backpropagate_norm,
    backpropagate_relu,
    embed_tokens,
)
from .products import apply_linear, backpropagate_linear
from .views import get_zero_matrix


@kernel
def run_attention(
    attention: Attention, queries: Sequences, memory: FloatMatrix, keys: Sequences, workspace: Workspace
) -> None:
    apply_linear(attention.q_proj, attention.input, len(queries.tokens), attention.q)
    apply_linear(attention.k_proj, memory, len(keys.tokens), attention.k)
    apply_linear(attention.v_proj, memory, len(keys.tokens), attention.v)
    attend(attention, queries, keys, False, workspace)
    apply_linear(attention.out_proj, attention.context, len(queries.tokens), workspace.update)
    add_and_normalize(attention.norm, attention.input, workspace.update, queries)


@kernel
def backpropagate_attention(
    attention: Attention,
    queries: Sequences,
    dx: FloatMatrix,
    memory: FloatMatrix,
    keys: Sequences,
    d_memory: FloatMatrix,
    workspace: Workspace,
) -> None:
    row_count, key_count, d_context = len(queries.tokens), len(keys.tokens), workspace.inner_gradient
    backpropagate_norm(attention.norm, dx, workspace.update, queries)
    backpropagate_linear(
        attention.out_proj, attention.context, row_count, workspace.update, get_zero_matrix(), d_context
    )
    attend(attention, queries, keys, True, workspace)
    backpropagate_linear(attention.q_proj, attention.input, row_count, workspace.q_gradient, dx, dx)
    backpropagate_linear(attention.k_proj, memory, key_count, workspace.k_gradient, d_memory, d_memory)
    backpropagate_linear(attention.v_proj, memory, key_count, workspace.v_gradient, d_memory, d_memory)


@kernel
def run_feed_forward(feed_forward: FeedForward, sequences: Sequences, workspace: Workspace) -> None:
    apply_linear(feed_forward.fc1, feed_forward.input, len(sequences.tokens), feed_forward.hidden)
    apply_relu(feed_forward, sequences)
    apply_linear(feed_forward.fc2, feed_forward.hidden, len(sequences.tokens), workspace.update)
    add_and_normalize(feed_forward.norm, feed_forward.input, workspace.update, sequences)


@kernel
def backpropagate_feed_forward(
    feed_forward: FeedForward, sequences: Sequences, dx: FloatMatrix, workspace: Workspace
) -> None:
    row_count, d_hidden = len(sequences.tokens), workspace.inner_gradient
    backpropagate_norm(feed_forward.norm, dx, workspace.update, sequences)
    backpropagate_linear(
        feed_forward.fc2, feed_forward.hidden, row_count, workspace.update, get_zero_matrix(), d_hidden
    )
    backpropagate_relu(feed_forward, d_hidden, row_count)
    backpropagate_linear(feed_forward.fc1, feed_forward.input, row_count, d_hidden, dx, dx)


@kernel
def run_stack(stack: Stack, sequences: Sequences, worker: Worker, source: Sequences) -> None:
    embed_tokens(stack.embedding, sequences, worker.workspace.sinusoids)
    for index in range(len(stack.layers)):
        layer = stack.layers[index]
        run_attention(layer.attentions[0], sequences, layer.attentions[0].input, sequences, worker.workspace)
        if len(layer.attentions) == 2:
            run_attention(layer.attentions[1], sequences, worker.encoder.output, source, worker.workspace)
        run_feed_forward(layer.feed_forward, sequences, worker.workspace)


@kernel
def backpropagate_stack(stack: Stack, sequences: Sequences, worker: Worker, source: Sequences) -> None:
    dx, encoder, workspace = stack.gradient, worker.encoder, worker.workspace
    for index in range(len(stack.layers) - 1, -1, -1):
        attentions = stack.layers[index].attentions
        backpropagate_feed_forward(stack.layers[index].feed_forward, sequences, dx, workspace)
        if len(attentions) == 2:
            backpropagate_attention(attentions[1], sequences, dx, encoder.output, source, encoder.gradient, workspace)
        backpropagate_attention(attentions[0], sequences, dx, attentions[0].input, sequences, dx, workspace)
    backpropagate_embedding(stack.embedding, sequences, dx)


@kernel
def run_micro_batch(worker: Worker, batch: MicroBatch, objective: Objective) -> float:
    """Add the micro-batch's gradient to the worker's, and return its loss."""
    run_stack(worker.encoder, batch.source, worker, batch.source)
    run_stack(worker.decoder, batch.target, worker, batch.source)
    loss = backpropagate_loss(worker, batch.labels, objective)
    for row in range(len(batch.source.tokens)):  # each decoder layer adds to this gradient
        for i in range(0, worker.encoder.gradient.shape[1], BLOCK):
            v.store(worker.encoder.gradient, row, i, v.narrow_zeros())
    backpropagate_stack(worker.decoder, batch.target, worker, batch.source)
    backpropagate_stack(worker.encoder, batch.source, worker, batch.source)
    return loss
