"""Groups of ranks, routings, and the check of a plan, for the expert-parallel tests."""

import contextlib
import dataclasses
import threading

import pytest
import torch
from torch import distributed

from evenmoe import ep
from evenmoe._checkpoint import families
from evenmoe._tools import reference as _reference
from support import ep_reference as reference
from support import moved, problem
from support.lora import FACTORS
from support.ranks import ACROSS_GPUS, GPUS, TIMEOUT, World

CPU = torch.device("cpu")


def worlds(
    cpu_processes=(),
    cpu_threads=(),
    gpu_processes=(),
    gpu_threads=(),
    *,
    pooled=True,
    collective=(),
    hierarchical=(),
    overlapped=(),
):
    """Parametrises `world` by numbers of ranks. A tuple names the processes of a subgroup.

    `collective` and `hierarchical` have the kinds and sizes of worlds that use those transports,
    and `overlapped` of those that always overlap.
    """
    kinds = [("processes", CPU, cpu_processes), ("threads", CPU, cpu_threads)]
    for gpu in GPUS[:1]:
        kinds += [("processes", gpu, gpu_processes), ("threads", gpu, gpu_threads)]
    found = [
        World(kind, device, size) if isinstance(size, int) else World(kind, device, len(size), size)
        for kind, device, sizes in kinds
        for size in dict.fromkeys(sizes)
    ]
    found += [
        World(kind, device, size, transport=transport)
        for transport, cases in (("collective", collective), ("hierarchical", hierarchical))
        for kind, size in cases
        for device in (CPU, *GPUS[:1])
        if kind == "threads" or (kind == "nccl") == (device.type == "cuda")
    ]
    found += [
        World(kind, device, size, overlap="always")
        for kind, size in overlapped
        for device in (CPU, *GPUS[:1])
    ]
    cases = [world.param() if pooled else pytest.param(world, id=str(world)) for world in found]
    return pytest.mark.parametrize("world", cases)


# Processes on one GPU take turns, which makes each barrier slow: few tests use them,
# unless each has a GPU.
each_world = worlds(
    *((1, 2, 3, 8, (2, 5, 7)), (3, 8), ACROSS_GPUS, (1, 3, 8)),
    collective=[("threads", 3)],
    hierarchical=[("threads", 4)],
)
each_world_and_gpu_processes = worlds(
    *((1, 2, 3, 8, (2, 5, 7)), (3, 8), (3, (1, 2), *ACROSS_GPUS), (1, 2, 3, 8)),
    collective=[("threads", 1), ("threads", 8), ("processes", 3), ("nccl", 3)],
    hierarchical=[("threads", 6), ("processes", 4)],
)
each_kind = worlds(
    (3,),
    (2,),
    (2, *ACROSS_GPUS),
    (4,),
    collective=[("processes", 3), ("nccl", 3)],
    hierarchical=[("processes", 4)],
)
each_device = worlds(
    *((), (3,), (), (3,)),
    collective=[("threads", 3)],
    hierarchical=[("threads", 4)],
    overlapped=[("threads", 3)],
)
three_ranks = worlds((), (3,), (), (3,), collective=[("threads", 3)])
each_balance = pytest.mark.parametrize("balance", ["exact", "auto", "off"])


def each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases.keys())


def timeout_on(device):
    return TIMEOUT if device.type == "cpu" else TIMEOUT / 2


def new_buffer(rank, setup, **options):
    options = {"timeout": timeout_on(rank.device), "copy_cost": setup.copy_cost} | options
    options.setdefault("transport", rank.transport)
    return ep.Buffer(
        *(setup.S, setup.H, setup.K, setup.m * rank.size, rank.size),
        *(setup.sms, setup.P, setup.B, rank.group),
        device=rank.device,
        dtype=setup.dtype,
        balance=setup.balance,
        max_replicas=setup.max_replicas,
        **options,
    )


@contextlib.contextmanager
def opened(rank, setup, **options):
    """After a failure it is not destroyed, which would wait for the other ranks."""
    buffer = new_buffer(rank, setup, **options)
    yield buffer
    buffer.synchronize()
    buffer.destroy()


class HostBarrier:
    """A barrier on the host, for ranks of either kind."""

    def __init__(self, world):
        threads = world.kind == "threads"
        self.threads = threading.Barrier(world.size, timeout=TIMEOUT) if threads else None

    def __call__(self, rank):
        if self.threads:
            self.threads.wait()
        else:
            distributed.barrier(rank.group)


def captured(rank, host_barrier, function):
    """A graph of the function, and its result. Threads take turns, with nothing in flight."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream.synchronize()
    for turn in range(rank.size):
        host_barrier(rank)
        if turn == rank.index:
            with torch.cuda.graph(graph, stream=stream if host_barrier.threads else None):
                result = function()
    host_barrier(rank)
    return graph, result


def replay(rank, host_barrier, graph):
    """No thread may load a kernel or wait for the GPU until all have launched."""
    torch.cuda.current_stream().synchronize()
    host_barrier(rank)
    graph.replay()
    host_barrier(rank)


def on_cpu(value):
    """A copy that stays as it is, and that a process can return."""
    if isinstance(value, ep.MoonEPCommPlan):
        return {f.name: on_cpu(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [on_cpu(item) for item in value]
    return value.detach().to(CPU, copy=True) if isinstance(value, torch.Tensor) else value


def routing(setup, ranks, pattern=1.0, tokens=None, skipped=0.0):
    """Each rank's [T, K] ids. A number is the sigma of the experts' log-normal popularity."""
    top_k, m, experts = setup.K, setup.m, setup.m * ranks
    popularity, order = torch.randn(experts, dtype=torch.float64), torch.randperm(m)
    result = []
    for rank, count in enumerate(tokens or [setup.S] * ranks):
        token, k = torch.arange(count)[:, None], torch.arange(top_k)
        match pattern:
            case "round-robin":
                ids = (token + k) % ranks * m + order[(token // ranks + k) % m]
            case "local" | "next":
                ids = (rank + (pattern == "next")) % ranks * m + (token + k) % m
            case "rank-0":
                ids = (token + k) % m
            case "expert-0" | "one-remote":
                ids = torch.full((count, top_k), (rank + 1) % ranks * m * (pattern != "expert-0"))
            case sigma:
                odds = (sigma * popularity).exp().expand(count, experts)
                ids = torch.multinomial(odds, top_k, replacement=top_k > experts)
        invalid = torch.tensor([-1, experts, 2**30, -(2**31)])[torch.randint(4, ids.shape)]
        result.append(torch.where(torch.rand(ids.shape) < skipped, invalid, ids).int())
    return result


def uneven(setup, ranks):
    """Token counts with a full rank, an empty one and others between."""
    return [(setup.S * 2 // 3, 0, setup.S, 1)[rank % 4] for rank in range(ranks)]


def problems(setup, ids, inner=40, **options):
    """For each rank, the arguments with which one device would compute its tokens."""
    whole = problem(
        0, setup.H, inner, setup.m * len(ids), dtype=setup.dtype, ids=torch.cat(ids), **options
    )
    counts = [len(own) for own in ids]
    parts = {name: whole[name].split(counts) for name in ("x", "ids", "weights")}
    return [whole | {name: parts[name][rank] for name in parts} for rank in range(len(ids))]


def all_tokens(by_rank):
    """The ranks' tokens as one batch."""
    return {name: torch.cat([own[name] for own in by_rank]) for name in ("x", "ids", "weights")}


def part_of(experts, rank):
    count = experts.shape[0] // rank.size
    return experts[rank.index * count : (rank.index + 1) * count]


def own_share(rank, by_rank):
    whole = moved(by_rank[rank.index], rank.device)
    held = (name for name in (*families.PER_EXPERT, *FACTORS) if name in whole)
    return whole | {name: part_of(whole[name], rank) for name in held}


def places_of(plan):
    return reference.decode(plan["dst"], plan["tokens"], plan["K"], plan["NvS"])


def check_plans(setup, ids, plans):
    """Exact and off have one right plan. Auto must lay out rightly whatever it has chosen."""
    ranks = len(ids)
    places = {
        (source, token, k): (rank, row)
        for source, plan in enumerate(plans)
        for token, own in enumerate(torch.stack(places_of(plan), dim=2).tolist())
        for k, (rank, row) in enumerate(own)
        if rank >= 0
    }
    valid = {pick for picks in reference.picks_by_expert(setup, ids).values() for pick in picks}
    assert set(places) == valid
    chosen = {pick: rank for pick, (rank, _) in places.items()}
    if setup.balance != "auto":
        assert chosen == reference.destinations(setup, ids)
    tables, groups = reference.lay_out(setup, ids, chosen)
    if setup.balance != "auto":
        assert places == reference.places_in_order(groups)
    for _, start, picks in groups:
        assert sorted(places[pick][1] for pick in picks) == list(range(start, start + len(picks)))

    dst, repeats = reference.encode(setup, ranks, places)
    sizes = [setup.S * setup.K, ranks, setup.m * ranks, setup.slots, setup.capacity(ranks), setup.K]
    for rank, plan in enumerate(plans):
        assert [plan[name] for name in ("N", "R", "E", "B", "NvS", "K")] == sizes
        assert plan["tokens"] == len(ids[rank])
        for name, expected in (tables[rank] | {"dst": dst[rank]}).items():
            assert plan[name].dtype == torch.int32
            assert plan[name].tolist() == expected, f"{name} on rank {rank}"
        assert plan["cu_seqlens"][-1] <= plan["NvS"]
        count, length = plan["dup_counts"].tolist()
        rows, listed = plan["dup_loffs"].tolist(), plan["dup_groups"][:count].tolist()
        assert {row: rows[start : start + n] for row, start, n in listed} == repeats[rank]
        assert (count, length) == (len(repeats[rank]), sum(map(len, repeats[rank].values())))
    return chosen


def layer_reference(arguments, plan, experts=_reference.experts):
    """One rank's result from each pick's output, rounding where the ranks round."""
    x, ids, weights = (arguments[name] for name in ("x", "ids", "weights"))
    rank = places_of(plan)[0].to(x.device)
    alone = {
        "x": x.repeat_interleave(ids.shape[1], dim=0),
        "ids": ids.reshape(-1, 1),
        "weights": torch.ones_like(weights).reshape(-1, 1),
    }
    outputs = experts(**arguments | alone).double().view(*ids.shape, x.shape[1])
    return reference.combine(rank, outputs * weights.double()[..., None], x.dtype)


def plan_with(buffer, table):
    """A plan for no tokens, with this experts_to_copy."""
    device = buffer.hidden_nvsh_buffer_view.device
    plan = buffer.plan(torch.empty(0, dtype=torch.int32, device=device))
    return dataclasses.replace(plan, experts_to_copy=table.to(device))


def shared_range(rank, setup, weights):
    """[E + B, ...] over every rank's memory, into which this rank has put its own experts."""
    size = weights[0].numel()
    padded = ep.buffer.pad_dim0_for_alignment([size], weights.dtype, device=rank.device)
    whole = ep.create_expert_range(
        [padded], weights.dtype, len(weights), setup.slots, group=rank.group, device=rank.device
    )
    whole = whole[:, :size].unflatten(1, weights.shape[1:])
    own = slice(rank.index * setup.m, (rank.index + 1) * setup.m)
    whole[own] = weights[own].to(rank.device)
    return whole
