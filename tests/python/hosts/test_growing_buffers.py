"""A buffer that grows is large enough for every batch, in whatever order the layers run."""

import pytest
import torch

from evenmoe import comm
from evenmoe._sharding import LayerBuffers, Settings

# A layer, and its tokens.
ORDERS = {
    "whole passes": [(0, 10), (1, 10), (0, 100), (1, 100)],
    "the last layer recomputed": [(0, 10), (1, 10), (1, 10), (0, 100), (1, 100)],
    "interleaved stages": [(0, 10), (0, 10), (1, 10), (1, 10), (0, 100), (1, 100)],
}


@pytest.mark.parametrize("calls", ORDERS.values(), ids=ORDERS)
def test_a_larger_batch_fits(calls):
    def sizes(team):
        buffers = LayerBuffers("test", team, Settings(0, 8, 1, 2, "auto", None))
        layers, seen = [torch.nn.Identity(), torch.nn.Identity()], []
        for layer in layers:
            buffers.add(layer)
        for index, tokens in calls:
            buffers.fit(layers[index], tokens * team.rank)
            seen.append(layers[index]._evenmoe_buffer._source._settings.max_tokens)
        return seen

    assert comm.run_threads(sizes, 2) == [[64 if tokens < 64 else 128 for _, tokens in calls]] * 2
