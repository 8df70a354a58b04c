"""Each row of docs/limits.md: accepted at the limit, and refused past it before any allocation."""

import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import evenmoe
from evenmoe import MoE, _core, comm, ep, ops
from evenmoe._tools.cli import main

EXPERTS, ROWS, WIDTH = 32767, 2**31 - 2**20, 2**24
BIG = 2**12  # Other axes are this long past a limit, so that the results would be large.


class LargeAllocationError(Exception):
    pass


@pytest.fixture(autouse=True)
def _no_large_allocation(monkeypatch):
    """A dispatch mode would not see what an op's kernel allocates."""

    def guarded(allocate):
        def call(*args, **kwargs):
            result = allocate(*args, **kwargs | {"device": "meta"})
            if result.numel() > 2**22 and str(kwargs.get("device")) != "meta":
                raise LargeAllocationError(result.shape)
            return allocate(*args, **kwargs)

        return call

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))


def floats(*shape):
    return torch.zeros(()).expand(shape)


def ints(*shape):
    return torch.zeros((), dtype=torch.int32).expand(shape)


def layer(tokens=1, top_k=1, experts=1, hidden=1, inner=1, call=evenmoe.experts, learn=False):
    x = floats(tokens, hidden).requires_grad_(learn)
    parameters = floats(experts, 2 * inner, hidden), floats(experts, hidden, inner)
    return call(x, ints(tokens, top_k), floats(tokens, top_k), *parameters)


def plan(**sizes):
    return layer(**sizes, call=evenmoe.plan_experts)


def matmul(rows=1, depth=1, width=1, batch=()):
    return ops.grouped_matmul(floats(*batch, rows, depth), floats(*batch, depth, width))


def grouped_mm(rows=1, depth=1, width=1, experts=1):
    return ops.grouped_mm(floats(rows, depth), floats(experts, depth, width), ints(experts))


def moe(hidden=1, inner=1, experts=1, top_k=1, *, meta, **options):
    return MoE(hidden, inner, experts, top_k, device="meta" if meta else None, **options)


def split_moe(ranks=1, max_tokens=1, **options):
    return comm.run_threads(lambda team: moe(group=team, max_tokens=max_tokens, **options), ranks)


class Limit(NamedTuple):
    most: int
    words: str
    call: Callable[[int, int], object]  # Of the size, and of another axis: 0 or BIG.
    step: int = 1  # To the next size that is otherwise valid.
    runs: bool = True  # Or else the results at the limit are large whatever the other axis.


LIMITS = {
    "route-E": Limit(
        EXPERTS, "experts in logits", lambda n, t: evenmoe.route(floats(t + 1, n), t + 1)
    ),
    "route-K": Limit(4096, "top_k", lambda n, t: evenmoe.route(floats(t + 1, 4096), n)),
    "route-groups": Limit(256, "groups", lambda n, _: evenmoe.route(floats(1, n), 1, groups=n)),
    "route-K-of-groups": Limit(
        6, "top_k", lambda n, _: evenmoe.route(floats(1, 12), n, groups=4, top_groups=2)
    ),
    "route-T": Limit(
        ROWS, "tokens in logits", lambda n, _: evenmoe.route(floats(n, 2), 1), runs=False
    ),
    "routing-E": Limit(
        EXPERTS, "experts in logits", lambda n, t: ops.routing(floats(t + 1, n), t + 1)
    ),
    "routing-K": Limit(4096, "k", lambda n, t: ops.routing(floats(t + 1, 4096), n)),
    "routing-TK": Limit(
        ROWS // 8, "tokens in logits", lambda n, _: ops.routing(floats(n, 8), 8), runs=False
    ),
    "experts-E": Limit(EXPERTS, "gate_up", lambda n, t: layer(t + 1, experts=n, hidden=t + 1)),
    "experts-T": Limit(ROWS, "number of tokens", lambda n, _: layer(n), runs=False),
    "experts-TK": Limit(ROWS, "number of ids", lambda n, _: plan(top_k=n)),
    "experts-TK-wide": Limit(
        ROWS // BIG, "ids", lambda n, _: layer(BIG, n, hidden=BIG), runs=False
    ),
    "experts-I-wide": Limit(
        WIDTH, "output width", lambda n, _: layer(BIG, hidden=BIG, inner=n), runs=False
    ),
    "experts-H": Limit(WIDTH, "input width", lambda n, t: plan(tokens=t, hidden=n)),
    "experts-I": Limit(WIDTH, "output width", lambda n, t: plan(tokens=t, inner=n)),
    "training-TK": Limit(
        ROWS, "number of ids", lambda n, _: layer(top_k=n, learn=True), runs=False
    ),
    "training-2I": Limit(WIDTH // 2, "gate_up's rows", lambda n, t: layer(t, inner=n, learn=True)),
    "align-E": Limit(
        EXPERTS, "num_experts", lambda n, t: ops.align_block_size(ints(t + 1), t + 1, n)
    ),
    "align-length": Limit(
        ROWS - 3, "padded length", lambda n, _: ops.align_block_size(ints(n), 4, 1), runs=False
    ),
    "batched-align-E": Limit(
        EXPERTS, "experts in counts", lambda n, t: ops.batched_align_block_size(t + 1, 1, ints(n))
    ),
    "batched-align-length": Limit(
        ROWS // 2,
        "padded length",
        lambda n, _: ops.batched_align_block_size(n, 1, ints(2)),
        runs=False,
    ),
    "matmul-batch": Limit(EXPERTS, "matrices in w", lambda n, t: matmul(t + 1, batch=[n])),
    "matmul-rows": Limit(ROWS, "number of rows", lambda n, t: matmul(n, width=t)),
    "matmul-rows-of-a-batch": Limit(ROWS // 2, "rows", lambda n, t: matmul(n, width=t, batch=[2])),
    "matmul-N": Limit(WIDTH, "N", lambda n, t: matmul(t, width=n)),
    "matmul-K": Limit(WIDTH, "K", lambda n, t: matmul(t, n, t)),
    "grouped-mm-E": Limit(
        EXPERTS, "matrices in b", lambda n, t: grouped_mm(t + 1, width=t + 1, experts=n)
    ),
    "grouped-mm-rows": Limit(
        ROWS, "number of rows", lambda n, t: grouped_mm(n, width=t + 1), runs=False
    ),
    "grouped-mm-N": Limit(WIDTH, "N", lambda n, t: grouped_mm(t, width=n)),
    "grouped-mm-K": Limit(WIDTH, "K", lambda n, t: grouped_mm(t, n, t)),
    "swiglu-rows": Limit(2**36, "rows in a", lambda n, t: ops.swiglu(floats(n, t), 1.0)),
    "swiglu-width": Limit(2**25, "width of a", lambda n, t: ops.swiglu(floats(t, n), 1.0), step=2),
    "quantize-axis": Limit(
        ROWS, "length of w", lambda n, t: evenmoe.quantize(floats(t, n), "mxfp8")
    ),
    "moe-H": Limit(WIDTH, "hidden_size", lambda n, t: moe(hidden=n, meta=not t)),
    "moe-I": Limit(WIDTH, "intermediate_size", lambda n, t: moe(inner=n, meta=not t)),
    "moe-shared": Limit(
        WIDTH, "shared_intermediate_size", lambda n, t: moe(shared_intermediate_size=n, meta=not t)
    ),
    "moe-latent": Limit(WIDTH, "latent_size", lambda n, t: moe(latent_size=n, meta=not t)),
    "moe-E": Limit(EXPERTS, "num_experts", lambda n, t: moe(BIG, BIG, n, meta=not t)),
    "moe-K": Limit(64, "top_k", lambda n, t: moe(BIG, BIG, 64, n, meta=not t)),
    "moe-groups": Limit(256, "groups", lambda n, t: moe(BIG, BIG, n, groups=n, meta=not t)),
    "moe-K-across-ranks": Limit(
        32,
        "top_k across ranks",
        lambda n, t: split_moe(hidden=BIG, inner=BIG, experts=64, top_k=n, meta=not t),
    ),
    "moe-copy-cost": Limit(ROWS, "copy_cost", lambda n, t: split_moe(copy_cost=n, meta=not t)),
    "moe-rows": Limit(
        ROWS // 2 - 254,
        "max_tokens",
        lambda n, t: split_moe(2, n, hidden=BIG, inner=BIG, experts=2, meta=not t),
    ),
    "ranks": Limit(256, "ranks", lambda n, _: comm.run_threads(lambda team: team.rank, n)),
}
for name, shuffle in (("combine", ops.combine_shuffling), ("split", ops.split_shuffling)):
    LIMITS |= {
        f"{name}-E": Limit(
            EXPERTS, "experts in token_counts", lambda n, t, f=shuffle: f(floats(t, t), ints(1, n))
        ),
        f"{name}-counts": Limit(
            2**14,
            "ranks in token_counts",
            # At the limit, a run would take gigabytes of workspace.
            lambda n, t, f=shuffle: (
                f(floats(t, t), ints(n, 2**14)) if t else _core.shuffle_workspace_bytes(n, 2**14)
            ),
        ),
        f"{name}-rows": Limit(
            ROWS, "rows in tokens", lambda n, t, f=shuffle: f(floats(n, t), ints(1, 1))
        ),
        f"{name}-bytes": Limit(
            (2**31 - 1) // 4, "width of tokens", lambda n, t, f=shuffle: f(floats(t, n), ints(1, 1))
        ),
    }


@pytest.mark.parametrize("name", LIMITS)
def test_at_and_past_a_limit(name):
    most, words, call, step, runs = LIMITS[name]
    # The message states this limit, or the one from which it follows.
    with pytest.raises(ValueError, match=rf"expected .*{words}.* ({most}|{ROWS}|{WIDTH})\b"):
        call(most + step, BIG)
    if runs:
        call(most, 0)
    else:
        with pytest.raises(LargeAllocationError):
            call(most, 0)


def buffers(ranks=1, S=1, H=1, K=1, E=32, token_padding=1, **options):  # noqa: N803
    def make(team):
        buffer = ep.Buffer(
            S, H, K, E, ranks, None, token_padding, group=team, device="cpu", **options
        )
        buffer.destroy()

    comm.run_threads(make, ranks)


@pytest.mark.parametrize(
    ("name", "most"),
    [("E", EXPERTS), ("B", EXPERTS), ("K", 32), ("H", WIDTH), ("token_padding", 2**16)],
)
def test_a_buffer_at_and_past_a_limit(name, most):
    buffers(**{name: most})
    with pytest.raises(ValueError, match=f"{name}.* to be from 1 to {most}, got {most + 1}"):
        buffers(**{name: most + 1})


def test_the_rows_of_all_buffers():
    tokens = ROWS // (16 * 16 * 32)
    buffers(16, tokens, K=32, balance="off")
    with pytest.raises(ValueError, match=f"rows of all ranks to be from 1 to {ROWS}"):
        buffers(16, tokens + 1, K=32, balance="off")
    with pytest.raises(ValueError, match=f"K times the rows in flight to be from 1 to {ROWS}"):
        buffers(2, ROWS // (32 * 3) + 1, K=32, transport="collective")


def test_a_ranks_tokens():
    def run(team):
        split = moe(meta=False, group=team, max_tokens=4)
        assert split(torch.ones(4, 1)).shape == (4, 1)
        with pytest.raises(ValueError, match="from 0 to 4, got 5"):
            split(torch.ones(5, 1))

    comm.run_threads(run, 1)


def test_any_number_of_axes():
    x = torch.randn(1, 2, 1, 3, 1, 32)
    assert MoE(32, 8, 4, 2)(x).shape == evenmoe.quantize(x, "mxfp8").shape == x.shape
    assert ops.swiglu(x, 1.0).shape == (1, 2, 1, 3, 1, 16)


COMMANDS = ["run --device cpu --shape", "bench --device cpu --contenders --shapes"]
RANKED = ["run --device cpu --shape", "bench --device cpu --suite ep --shapes"]
PLAN = "plan --skew 0 --shape"
LINES = [
    *[
        (f"{command} {shape} --tokens 1", most, words)
        for command in (*COMMANDS, "plan --ranks 1 --skew 0 --shape")
        for shape, most, words in (
            ("{},1,8,1", WIDTH, "H"),
            ("1,{},8,1", WIDTH, "I"),
            ("1,1,{},1", EXPERTS, "E"),
        )
    ],
    *[(f"{command} 1,1,8,8 --tokens {{}}", ROWS // 8, "--tokens") for command in COMMANDS],
    *[(f"{command} 1,1,256,1 --ranks {{}}", 256, "--ranks") for command in (*RANKED, PLAN)],
    *[(f"{command} 1,1,64,{{}} --ranks 2", 32, "K across ranks") for command in (*RANKED, PLAN)],
    *[
        (
            f"{command} 1,1,256,1 --ranks 256 --balance off --tokens {{}}",
            ROWS // 256**2 - 1,
            "the rows of all ranks",
        )
        for command in RANKED
    ],
    (f"{PLAN} 1,1,8,8 --tokens {{}}", 2**22, "a step"),
    (f"{PLAN} 1,1,8,8 --steps {{}}", 1024, "--steps"),
    (f"{PLAN} 1,1,8,8 --token-padding {{}}", 2**16, "--token-padding"),
    (f"{PLAN} 1,1,8,8 --copy-cost {{}}", ROWS, "--copy-cost"),
]


@pytest.mark.parametrize(
    ("line", "most", "words"), LINES, ids=[line[0].replace(" ", "_") for line in LINES]
)
def test_the_command_line_at_and_past_a_limit(line, most, words, monkeypatch, tmp_path, capsys):
    def work(*_):
        raise LargeAllocationError

    for start in (
        "cli.run._layer",
        "bench.report.run",
        "bench.ep_suite.run",
        "plan.estimate.cluster",
    ):
        monkeypatch.setattr(f"evenmoe._tools.{start}", work)
    monkeypatch.setattr("evenmoe._tools.cli.options.check_memory", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    assert main(line.format(most + 1).split()) == 2
    assert re.fullmatch(rf"evenmoe \w+: expected {words}.*\n", capsys.readouterr().err)
    with pytest.raises(LargeAllocationError):
        main(line.format(most).split())
