"""The encoder and one decoder step. They mirror modeling/layers.py, and each is one call from Python."""

from ...batch import TOKEN, WRITER
from ..structs import (
    Attention,
    Candidates,
    DecoderBatch,
    EncoderBatch,
    FeedForward,
    FloatMatrix,
    LayerNorm,
    Linear,
    Model,
    Workspace,
)
from .compiler import kernel
from .operations import add_and_normalize, apply_activation, attend, embed_token, write_key_value
from .products import apply_linear
from .selection import select_tokens, write_probabilities


@kernel
def finish_sublayer(linear: Linear, norm: LayerNorm, inner: FloatMatrix, x: FloatMatrix, workspace: Workspace) -> None:
    """x = norm(x + linear(inner))"""
    apply_linear(linear, inner[: len(x)], workspace.update, workspace)
    add_and_normalize(norm, x, workspace.update)


@kernel
def run_feed_forward(feed_forward: FeedForward, x: FloatMatrix, workspace: Workspace) -> None:
    hidden = workspace.projected[: len(x)]
    apply_linear(feed_forward.fc1, x, hidden, workspace)
    apply_activation(feed_forward.activation, hidden, len(feed_forward.fc1.bias))
    finish_sublayer(feed_forward.fc2, feed_forward.norm, hidden, x, workspace)


@kernel
def select_all_keys(key_count: int, workspace: Workspace) -> None:
    for key in range(key_count):
        workspace.key_indices[key] = key


@kernel
def run_encoder_attention(attention: Attention, x: FloatMatrix, batch: EncoderBatch, workspace: Workspace) -> None:
    apply_linear(attention.in_proj, x, workspace.projected, workspace)
    query_width = attention.heads.group_count * attention.heads.key_width
    for source in range(len(batch.offsets) - 1):
        start, end = batch.offsets[source], batch.offsets[source + 1]
        for row in range(start, end):
            write_key_value(workspace.projected[row], query_width, batch.keys_values, row - start)
        select_all_keys(end - start, workspace)
        for row in range(start, end):
            attend(attention.heads, row, batch.keys_values, end - start, workspace)
    finish_sublayer(attention.out_proj, attention.norm, workspace.context, x, workspace)


@kernel
def encode_sources(model: Model, batch: EncoderBatch, workspace: Workspace) -> None:
    """Run the encoder, and write every decoder layer's cross-attention keys and values into `batch.memory`."""
    x, offsets = workspace.x[: len(batch.tokens)], batch.offsets
    for source in range(len(offsets) - 1):
        for row in range(offsets[source], offsets[source + 1]):
            embed_token(model.source_embedding, batch.tokens[row], row - offsets[source], row, workspace)

    for index in range(len(model.encoder_layers)):
        layer = model.encoder_layers[index]
        run_encoder_attention(layer.self_attention, x, batch, workspace)
        run_feed_forward(layer.feed_forward, x, workspace)

    for index in range(len(model.decoder_layers)):
        apply_linear(model.decoder_layers[index].memory_proj, x, workspace.projected, workspace)
        for source in range(len(offsets) - 1):
            for row in range(offsets[source], offsets[source + 1]):
                write_key_value(workspace.projected[row], 0, batch.memory[source, index], row - offsets[source])


@kernel
def run_self_attention(
    attention: Attention, layer: int, x: FloatMatrix, batch: DecoderBatch, workspace: Workspace
) -> None:
    """Each beam adds its key and value to the cache, and attends to those that its ancestors wrote."""
    apply_linear(attention.in_proj, x, workspace.projected, workspace)
    query_width, key_indices = attention.heads.group_count * attention.heads.key_width, workspace.key_indices
    for row in range(len(x)):
        slot, beam = batch.row_slots[row], batch.row_beams[row]
        cache, position = batch.cache[slot, layer], batch.positions[slot]
        key_indices[0] = 0  # only beam 0 runs at position 0
        for key in range(1, position + 1):
            key_indices[key] = key * batch.num_beams + batch.paths[slot, beam, key, WRITER]
        write_key_value(workspace.projected[row], query_width, cache, key_indices[position])
        attend(attention.heads, row, cache, position + 1, workspace)
    finish_sublayer(attention.out_proj, attention.norm, workspace.context, x, workspace)


@kernel
def run_cross_attention(
    attention: Attention, layer: int, x: FloatMatrix, batch: DecoderBatch, workspace: Workspace
) -> None:
    apply_linear(attention.in_proj, x, workspace.projected, workspace)
    select_all_keys(batch.memory.shape[2], workspace)
    for row in range(len(x)):
        slot = batch.row_slots[row]
        attend(attention.heads, row, batch.memory[slot, layer], batch.source_lengths[slot], workspace)
    finish_sublayer(attention.out_proj, attention.norm, workspace.context, x, workspace)


@kernel
def decode_step(
    model: Model, batch: DecoderBatch, requested: Candidates, workspace: Workspace, sentence_count: int
) -> None:
    """Read each beam's latest token, and select its next ones. At position 0 all beams are equal, so only one runs."""
    row_count = 0
    for slot in range(sentence_count):
        position = batch.positions[slot]
        for beam in range(batch.num_beams if position else 1):
            batch.row_slots[row_count], batch.row_beams[row_count] = slot, beam
            embed_token(
                model.target_embedding, batch.paths[slot, beam, position, TOKEN], position, row_count, workspace
            )
            row_count += 1

    x = workspace.x[:row_count]
    for index in range(len(model.decoder_layers)):
        layer = model.decoder_layers[index]
        run_self_attention(layer.self_attention, index, x, batch, workspace)
        run_cross_attention(layer.cross_attention, index, x, batch, workspace)
        run_feed_forward(layer.feed_forward, x, workspace)
    if len(batch.probabilities):
        write_probabilities(model.lm_head.linear, x, batch, workspace)
    else:
        select_tokens(model.lm_head, x, batch, requested, workspace)
