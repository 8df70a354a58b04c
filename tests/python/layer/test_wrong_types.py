"""An argument of the wrong type is named, whichever way the call would have gone."""

import numpy as np
import pytest
import torch

import evenmoe
from evenmoe import Activation, MoE, ops
from support import assert_identical, problem

X, IDS = torch.arange(32.0).view(4, 8), torch.ones(4, 2, dtype=torch.int32)
SHUFFLE = {"tokens": X, "token_counts": IDS}
# Each function, arguments that it takes, and those to spoil in turn.
CALLS = [
    (evenmoe.route, {"logits": X, "top_k": 2}, "scoring renormalize bias groups top_groups scale"),
    (evenmoe.experts, problem(), "gate_up_bias down_bias out workspace kernel"),
    (evenmoe.plan_experts, problem(), "down_bias kernel"),
    (Activation, {}, "kind gated interleaved alpha limit up_offset"),
    (
        MoE,
        {"hidden_size": 8, "intermediate_size": 8, "num_experts": 4, "top_k": 2},
        "top_k bias router_bias router_fp32 score_bias scoring scale shared_gate latent_size"
        " weight_on_input",
    ),
    (MoE.from_pretrained, {"folder_or_hub_id": "/absent"}, "layer revision"),
    (ops.routing, {"logits": X, "k": 2}, "k sm_first expt_indx simulated_ep n_rows"),
    (ops.swiglu, {"a": X, "alpha": 1}, "alpha limit saturate_inf"),
    (
        ops.align_block_size,
        {"topk_ids": IDS, "block_size": 4, "num_experts": 4},
        "block_size num_experts expert_map pad_sorted_ids cap_length mark_unused out",
    ),
    (
        ops.batched_align_block_size,
        {"capacity": 4, "block_size": 4, "counts": IDS[0]},
        "capacity block_size",
    ),
    (ops.combine_shuffling, SHUFFLE, "expert_start expert_end is_padded"),
    (ops.split_shuffling, SHUFFLE, "expert_start is_padded init_with_zeros"),
    (ops.grouped_matmul, {"x": X, "w": X.T}, "out_alpha workspace"),
]


@pytest.mark.parametrize(("call", "good", "names"), CALLS, ids=[row[0].__name__ for row in CALLS])
def test_a_list_is_named(call, good, names):
    for name in names.split():
        with pytest.raises(TypeError, match=rf": expected {name} to be of type \w+, got list$"):
            call(**good | {name: [1]})


SPARSE_CALLS = [
    *((call, good) for call, good, _ in CALLS if any(map(torch.is_tensor, good.values()))),
    (evenmoe.quantize, {"w": X, "format": "fp8_block"}),
    (MoE(8, 8, 4, 2).forward, {"x": X}),
]


@pytest.mark.parametrize(("call", "good"), SPARSE_CALLS, ids=[c.__name__ for c, _ in SPARSE_CALLS])
def test_a_sparse_tensor_is_named(call, good):
    for name in (name for name in good if torch.is_tensor(good[name])):
        with pytest.raises(
            TypeError, match=f"{name} to be a dense tensor, got layout .*sparse_coo"
        ):
            call(**good | {name: good[name].to_sparse()})


def test_a_nested_tensor_is_named():
    x = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    with pytest.raises(TypeError, match="MoE: expected x to be a dense tensor, got a nested one"):
        MoE(8, 8, 4, 2)(x)


def test_a_source_that_is_no_path():
    with pytest.raises(TypeError, match="folder_or_hub_id to be a string or a path, got NoneType"):
        MoE.from_pretrained(None)


def test_an_integer_beyond_64_bits():
    with pytest.raises(ValueError, match=f"block_size to fit in 64 bits, got {2**70}"):
        ops.align_block_size(IDS, 2**70, 4)


def test_numpys_scalars_pass():
    aligned = ops.align_block_size(IDS, np.int64(4), np.int32(4), None, np.True_)
    assert_identical(aligned[0], ops.align_block_size(IDS, 4, 4, None, True)[0])
    assert_identical(ops.swiglu(X, np.float32(2), np.int64(7)), ops.swiglu(X, 2.0, 7.0))
