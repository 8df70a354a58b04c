"""How grouped_matmul is launched, and what it reports of that."""

import pytest
import torch

import evenmoe
from evenmoe import ops
from evenmoe._tools import reference
from evenmoe._torch import devices
from evenmoe.ops import MatmulSettings
from support import GPT_OSS, assert_identical
from support.matmul import Problem

SETTINGS = [
    *({"block_m": rows} for rows in (16, 32, 64, 128)),
    *({"block_k": depth} for depth in (32, 64, 128)),
    *({"num_stages": stages} for stages in (2, 3, 4)),
    *({"epilogue_subtile": slices} for slices in (1, 2, 4)),
    *({"split_k": parts} for parts in (2, 7, 1000)),
    {"split_k": 7, "block_k": 128, "block_m": 16},
    {"persistent": False},
    {"persistent": True},
    {"bitwise_invariance": True},
]


@pytest.fixture(autouse=True)
def _restore_settings():
    yield
    ops.reset_matmul_settings()


def plan_of(problem, **settings):
    return ops.plan_grouped_matmul(**problem.arguments(), settings=MatmulSettings(**settings))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_setting_changes_nothing_beyond_rounding(device, settings):
    problem = Problem(device, 150, 272, 200, x=torch.float16, experts=3)
    limit = reference.TOLERANCE[torch.float16]
    fault = problem.fault(MatmulSettings(**settings), True, True, limit=limit, activation=GPT_OSS)
    assert fault is None


def test_one_processor_may_do_all_the_work(device):
    idle = devices.info(device).processors - 1
    problem = Problem(device, 150, 264, 200, x=torch.float16)
    for tile in ({}, {"block_m": 16}):
        assert problem.fault(MatmulSettings(persistent=True, idle_sms=idle, **tile)) is None
    assert plan_of(problem, persistent=True, idle_sms=idle, block_m=16).grid == 1


def test_the_plan_follows_the_settings(device):
    problem = Problem(device, 64, 128, 200, "plain", torch.float16)
    plan = plan_of(problem, block_m=32, block_k=64, split_k=3)
    assert (plan.tile[0], plan.tile[2], plan.splits) == (32, 64, 3)
    assert plan.workspace_bytes - plan_of(problem).workspace_bytes == 3 * 64 * 128 * 4
    assert plan_of(problem, split_k=1000).splits == 7
    assert plan_of(problem, bitwise_invariance=True).tile[0] == 128
    assert plan_of(problem, bitwise_invariance=True, block_m=16).tile[0] == 16


def test_a_persistent_grid_leaves_processors_idle(gpu):
    processors = devices.info(gpu).processors
    problem = Problem(gpu, 16 * 300, 256, 32, "plain", torch.float16)
    assert plan_of(problem, block_m=16, persistent=False).grid == 600
    assert plan_of(problem, block_m=16, persistent=True).grid == processors
    assert plan_of(problem, block_m=16, persistent=True, idle_sms=10).grid == processors - 10
    tall = plan_of(problem, block_m=128, persistent=True)
    assert tall.grid == min(processors, 38 * 256 // tall.tile[1])


@pytest.mark.parametrize("w", [torch.bfloat16, "mxfp4"], ids=str)
def test_common_calls_take_the_fastest_kernel(gpu, w):
    problem = Problem(gpu, 64, 256, 256, x=torch.bfloat16, w=w, fast=True)
    hopper = "hopper_wide" in devices.info(gpu).kernels
    for moves in (False, True):
        terms = {"gammas": problem.gammas, "activation": GPT_OSS}
        plan = ops.plan_grouped_matmul(**problem.arguments(moves, moves), **terms)
        assert plan.kernel.startswith("hopper" if hopper else "portable")


def test_float32_is_rounded_to_tf32_only_on_request(gpu):
    x, w = torch.full((16, 32), 1 + 2**-14, device=gpu), torch.ones(32, 8, device=gpu)
    assert (ops.grouped_matmul(x, w) == 32 + 2**-9).all()
    assert (ops.grouped_matmul(x, w, settings=MatmulSettings(allow_tf32=True)) == 32).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_invariant_row_does_not_depend_on_the_others(device, dtype, transposed):
    ops.set_matmul_settings(bitwise_invariance=True)
    x = torch.randn(300, 1000, device=device).to(dtype)
    w = torch.randn(1000, 72, device=device).to(dtype)
    w = w.mT.contiguous().mT if transposed else w
    precision = ops.Precision(out_dtype=torch.float32)
    whole = ops.grouped_matmul(x, w, precision=precision)
    for rows in (slice(0, 1), slice(7, 10), slice(131, 170)):
        assert_identical(ops.grouped_matmul(x[rows], w, precision=precision), whole[rows])


def test_settings_are_set_read_back_and_reset(device):
    arguments = Problem(device).arguments()
    assert ops.matmul_settings() == MatmulSettings()
    assert ops.matmul_settings().idle_sms == 0
    ops.set_matmul_settings(idle_sms=24)
    ops.set_matmul_settings(split_k=2)
    assert ops.matmul_settings() == MatmulSettings(idle_sms=24, split_k=2)
    ops.set_matmul_settings(idle_sms=0)
    assert ops.plan_grouped_matmul(**arguments).splits == 2
    assert ops.plan_grouped_matmul(**arguments, settings=MatmulSettings()).splits == 1
    with pytest.raises(TypeError, match="block_n"):
        ops.set_matmul_settings(block_n=64)
    ops.reset_matmul_settings()
    assert ops.matmul_settings() == MatmulSettings()
    assert ops.plan_grouped_matmul(**arguments).splits == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"block_m": 48}, "block_m to be one of 16, 32, 64, 128, got 48"),
        ({"block_k": 16}, "block_k to be one of 32, 64, 128, got 16"),
        ({"num_stages": 9}, "num_stages to be one of 2, 3, 4, got 9"),
        ({"epilogue_subtile": 3}, "epilogue_subtile to be one of 1, 2, 4, got 3"),
        ({"split_k": 0}, "split_k to be at least 1, got 0"),
        ({"idle_sms": -1}, "idle_sms to be from 0 to .*, got -1"),
        ({"idle_sms": 9999}, "idle_sms to be from 0 to .*, got 9999"),
        ({"split_k": 2, "fused_scatter": True}, "split_k to be 1 with fused_scatter, got 2"),
        ({"kernel": "hopper_medium"}, "kernel to .*, got hopper_medium"),
    ],
    ids=str,
)
def test_an_impossible_setting_is_inapplicable(device, settings, words):
    ops.set_matmul_settings(**settings)
    out = torch.zeros(20, 64, device=device)
    with pytest.raises(evenmoe.InapplicableError, match=f"grouped_matmul: expected {words}"):
        ops.grouped_matmul(**Problem(device).arguments(scatter=True), out=out)
    assert not out.any()


def test_stages_that_do_not_fit_are_inapplicable(gpu):
    with pytest.raises(evenmoe.InapplicableError, match="bytes of shared memory"):
        plan_of(Problem(gpu), block_m=128, block_k=128, num_stages=4)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("scatter", [False, True])
def test_a_ragged_cost_counts_what_is_used(device, gather, scatter):
    problem = Problem(device, 9, 64, 96, x=torch.float8_e5m2, w="mxfp4", experts=64, shards=2)
    arguments = problem.arguments(gather, scatter, out_dtype=torch.float16)
    plan = ops.plan_grouped_matmul(**arguments, activation=GPT_OSS)
    rows, tokens, experts = problem.live, len(problem.token_of.unique()), len(problem.used)
    assert 0 < tokens <= rows < 18
    assert (plan.flops, plan.flop_bits) == (2 * rows * 64 * 96, 8)
    assert plan.bytes == (tokens if gather else rows) * 96 + rows * 32 * 2 + experts * 64 * 48
    assert plan.name == (
        "grouped_matmul ragged float8_e5m2 x mxfp4 -> float16 [E=32, M=18, N=64, K=96]"
    )
    assert plan.kernel in devices.info(device).kernels


@pytest.mark.parametrize(("mode", "count"), [("plain", 1), ("batched", 5)])
def test_other_costs_count_the_tensors_whole(device, mode, count):
    plan = plan_of(Problem(device, 9, 64, 96, mode, torch.float16))
    assert (plan.flops, plan.flop_bits) == (2 * count * 9 * 64 * 96, 16)
    assert plan.bytes == 2 * count * (9 * 96 + 96 * 64 + 9 * 64)
    assert plan.name.startswith(f"grouped_matmul {mode} float16 x float16")


def test_settings_are_checked_when_they_are_made():
    with pytest.raises(TypeError, match="block_m to be of type int, got str"):
        ops.set_matmul_settings(block_m="a")
    with pytest.raises(evenmoe.InapplicableError, match="block_k to be positive or None, got 0"):
        MatmulSettings(block_k=0)
    assert ops.matmul_settings() == MatmulSettings()
