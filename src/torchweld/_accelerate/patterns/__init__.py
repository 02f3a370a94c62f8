"""The table of patterns. Each edits a layer's graph, and leaves its results and gradients as they were.

A pattern decides by the graph's shape and dtypes alone wherever dropout is involved: never by a size, grad mode or
`requires_grad`. A recomputation may be read under others of those, and must draw the same masks.
"""

from collections.abc import Callable

from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.patterns import (
    activations,
    attention,
    casts,
    channel_norms,
    convolutions,
    experts,
    feed_forward,
    fp8,
    linears,
    lora,
    norms,
    passthrough,
    projections,
    residuals,
    rotary,
    softmax,
    strides,
)

Pattern = Callable[[LayerGraph], None]

PATTERNS: tuple[Pattern, ...] = (
    # Each of torch's ops, and each formula written by hand, becomes one step.
    experts.mixtures,
    attention.multi_head_attention,
    attention.scaled_dot_product,
    norms.torch_norms,
    norms.written_norms,
    rotary.rotary_embeddings,
    activations.written_activations,
    activations.torch_activations,
    activations.dropouts,
    softmax.attention_softmaxes,
    channel_norms.batch_and_group_norms,
    channel_norms.frozen_batch_norms,
    convolutions.patch_embeddings,
    convolutions.depthwise_convolutions,
    convolutions.max_pools,
    linears.linear_layers,
    # Steps absorb their neighbours.
    lora.adapters,
    channel_norms.sums_and_activations,
    convolutions.pointwise_convolutions,
    convolutions.biases,
    feed_forward.gates,
    residuals.residual_sums,
    feed_forward.activation_dropouts,
    activations.in_memory_order,
    feed_forward.biases,
    residuals.residual_norms,
    lora.gated_inputs,
    feed_forward.gated_layers,
    projections.joined_projections,
    projections.sibling_projections,
    # What the steps hand to each other becomes cheaper.
    casts.narrow_results,
    passthrough.residual_gradients,
    strides.torch_strides,
    fp8.fp8_products,
    casts.cast_weights_together,
)
