"""Every collective against a serial reference, on threads, Gloo and NCCL."""

import copy
import functools
import pickle
import time

import pytest
import torch
from torch import distributed

import evenmoe
from evenmoe import comm
from evenmoe.comm import Collective, PointToPoint
from support.ranks import GPUS, TIMEOUT, World

CPU = torch.device("cpu")
WORLDS = [World("threads", CPU, 5), World("processes", CPU, 4, (1, 2, 4, 6))]
for gpu in GPUS[:1]:
    WORLDS += [World("threads", gpu, 4), World("processes", gpu, 3), World("nccl", gpu, 3)]
each_world = pytest.mark.parametrize("world", [world.param() for world in WORLDS])

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64, torch.uint8)
REDUCTIONS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}
UNTOUCHED = 77


def connected(rank, timeout=TIMEOUT):
    return comm.Communicator(rank.group, device=rank.device, timeout=timeout)


def values(seed, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype)


def reduced(terms, op):
    dtype = terms[0].dtype
    wide = torch.float32 if dtype.is_floating_point else torch.int64
    result = functools.reduce(REDUCTIONS[op], (term.to(wide) for term in terms))
    if op == "avg":
        rounding = None if dtype.is_floating_point else "trunc"
        result = result.div(torch.tensor([len(terms)]), rounding_mode=rounding).view(result.shape)
    return result.to(dtype)


def serial(collective, shape, dtype, seed):
    """The inputs and the right outputs, by rank. `shape` is a slice's."""
    root, axis, kind = collective.root, collective.scattered_axis or 0, collective.type
    away = collective.root_outside or (kind == "send_recv" and len(collective.team) == 2)
    holders = [rank for rank in collective.team if not (away and rank == root)]
    receivers = holders if root is None else [root]
    if kind in ("scatter", "reduce_scatter"):
        shape = [size * len(holders) if at == axis else size for at, size in enumerate(shape)]
    senders = [root] if kind in ("broadcast", "send_recv", "scatter") else holders
    inputs = {rank: values(seed * 100 + rank, shape, dtype) for rank in senders}
    terms = list(inputs.values())
    whole = reduced(terms, collective.op) if collective.op else torch.cat(terms)
    if kind in ("scatter", "reduce_scatter"):
        return inputs, dict(zip(holders, whole.tensor_split(len(holders), axis), strict=True))
    return inputs, dict.fromkeys(
        holders if kind in ("broadcast", "send_recv") else receivers, whole
    )


def teams_of(size):
    return [tuple(range(size)), (size - 1, 0, 1), (2, 0), (1,)]


def every_collective(team):
    yield Collective("allgather", team)
    yield Collective("allreduce", team, op="sum")
    for axis in range(3):
        yield Collective("reduce_scatter", team, op="max", scattered_axis=axis)
    for root in {team[0], team[-1]}:
        if len(team) <= 2:
            yield Collective("send_recv", team, root=root)
        for outside in {False, len(team) > 1}:
            for kind in ("broadcast", "gather", "scatter", "reduce"):
                op = "avg" if kind == "reduce" else None
                yield Collective(kind, team, root=root, op=op, root_outside=outside)


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def start(rank, communicator, collective, shape, dtype=torch.float32, seed=0):
    """Posts it, and returns its work and a check of the result."""
    inputs, outputs = serial(collective, shape, dtype, seed)
    own, expected = inputs.get(rank.index), outputs.get(rank.index)
    source = None if own is None else own.to(rank.device, copy=True)
    like = torch.empty(2) if expected is None else expected
    output = torch.full(like.shape, UNTOUCHED, dtype=like.dtype, device=rank.device)

    def check():
        same(output, torch.full_like(like, UNTOUCHED) if expected is None else expected)
        if own is not None:
            same(source, own)

    return communicator.post(collective, source, output), check


def _all_types(rank):
    communicator = connected(rank)
    assert (communicator.rank, communicator.size) == (rank.index, rank.size)
    for team in teams_of(rank.size):
        for seed, collective in enumerate(every_collective(team)):
            work, check = start(rank, communicator, collective, (2, 5, 3), seed=seed)
            assert bool(work) == (rank.index in team and len(team) > 1), collective
            work.wait()
            work.wait()
            check()
    return communicator.name


@each_world
def test_every_collective_equals_the_serial_one(world):
    name = "gloo" if world.kind == "processes" else world.kind
    assert world.run(_all_types) == [name] * world.size


def _all_ops(rank):
    communicator = connected(rank)
    team = teams_of(rank.size)[1]
    for op in REDUCTIONS:
        for dtype in INTEGERS + FLOATS * (op not in ("and", "or", "xor")):
            collective = Collective("allreduce", team, op=op)
            work, check = start(rank, communicator, collective, (3100,), dtype)
            work.wait()
            check()
    for op in ("min", "max"):
        nans = torch.eye(rank.size, device=rank.device)[rank.index].neg().sqrt()
        communicator.post(Collective("allreduce", range(rank.size), op=op), nans, nans).wait()
        assert nans.isnan().all()


@each_world
def test_every_op_on_every_type(world):
    world.run(_all_ops)


def _sizes(rank, shape):
    communicator = connected(rank)
    for collective in every_collective(teams_of(rank.size)[0]):
        if (collective.scattered_axis or 0) < len(shape):
            work, check = start(rank, communicator, collective, shape, torch.bfloat16)
            work.wait()
            check()


@each_world
@pytest.mark.parametrize("shape", [(0, 4), (1,), (3, 50_001)], ids=["empty", "one", "large"])
def test_any_size(world, shape):
    world.run(_sizes, shape)


def _together(rank):
    communicator = connected(rank)
    collectives = [each for team in teams_of(rank.size) for each in every_collective(team)]

    def start_all():
        return [
            start(rank, communicator, collective, (1, 2, 2), seed=seed)
            for seed, collective in enumerate(collectives)
        ]

    for work, check in start_all()[:: 1 if rank.index % 2 else -1]:
        work.wait()
        check()
    with communicator.coalescing() as batch:
        started = start_all()
    assert batch
    assert not any(work for work, _ in started)
    batch.wait()
    for _, check in started:
        check()


@each_world
def test_many_in_flight_and_coalesced(world):
    world.run(_together)


def _in_place(rank):
    communicator, team = connected(rank), range(rank.size)
    terms = [values(member, (rank.size, 7)) for member in team]
    total = reduced(terms, "sum")

    def after(collective, source, target):
        data = terms[rank.index].to(rank.device, copy=True)
        communicator.post(collective, data[source], data[target]).wait()
        return data[target]

    same(after(Collective("allreduce", team, op="sum"), ..., ...), total)
    same(after(Collective("broadcast", team, root=1), ..., ...), terms[1])
    diagonal = torch.stack([terms[member][member] for member in team])
    same(after(Collective("allgather", team), rank.index, ...), diagonal)
    scattered = Collective("reduce_scatter", team, op="sum", scattered_axis=0)
    same(after(scattered, ..., rank.index), total[rank.index])


@each_world
def test_in_place_and_stacked(world):
    world.run(_in_place)


def _chained(rank):
    communicator, team = connected(rank), range(rank.size)
    data = torch.ones(2 * rank.size, device=rank.device)
    part, whole = data.new_zeros(2), torch.zeros_like(data)
    works = [
        communicator.post(Collective("allreduce", team, op="sum"), data, data),
        communicator.post(Collective("allreduce", team, op="sum"), data, data),
        communicator.post(
            Collective("reduce_scatter", team, op="sum", scattered_axis=0), data, part
        ),
        communicator.post(Collective("allgather", team), part, whole),
    ]
    works[-1].wait()
    return whole.tolist()


@each_world
def test_a_post_sees_the_results_of_earlier_ones(world):
    assert world.run(_chained) == [[world.size**3] * 2 * world.size] * world.size


def _transfers(rank):
    communicator = connected(rank)
    for distance in range(rank.size):
        source = (rank.index - distance) % rank.size
        received = torch.empty(source + 1, 9, device=rank.device)
        sent = values(rank.index, (rank.index + 1, 9)).to(rank.device)
        with communicator.coalescing() as ring:
            communicator.post(PointToPoint("send", (rank.index + distance) % rank.size), sent)
            communicator.post(PointToPoint("recv", source), output=received)
        ring.wait()
        same(received, values(source, (source + 1, 9)))

    for team in teams_of(rank.size):

        def rows(source, target):
            return values(source * 10 + target, ((source + 2 * target) % 4, 5), torch.int64)

        sent = [rows(rank.index, member) for member in team]
        expected = [rows(member, rank.index) for member in team]
        spare = torch.full((2, 5), UNTOUCHED)
        output = torch.full_like(torch.cat([*expected, spare]), UNTOUCHED, device=rank.device)
        counts = [len(part) for part in sent], [len(part) for part in expected]
        communicator.all_to_all(torch.cat(sent).to(rank.device), output, *counts, team).wait()
        right = torch.cat([*expected, spare])
        same(output, right if rank.index in team else torch.full_like(right, UNTOUCHED))

    time.sleep(0.1 * (rank.index == 1))
    arrived = time.monotonic()
    communicator.barrier().wait()
    return arrived, time.monotonic()


@each_world
def test_point_to_point_all_to_all_and_barrier(world):
    arrivals, departures = zip(*world.run(_transfers), strict=True)
    assert max(arrivals) <= min(departures)


def _with_torch(rank):
    communicator, data = connected(rank), torch.arange(4.0) * (rank.index == 0)
    if rank.index == 0:
        communicator.post(PointToPoint("send", 1), data).wait()
    else:
        distributed.recv(data, group=rank.group, group_src=0)
    return data.tolist()


@pytest.mark.parametrize("world", [World("processes", CPU, 2).param()])
def test_a_send_has_tag_0(world):
    assert world.run(_with_torch) == [[0, 1, 2, 3]] * 2


def _deserted(rank):
    communicator = connected(rank, timeout=1 if rank.device.type == "cpu" else 8)
    if rank.index == 1:
        time.sleep(1.5 if rank.device.type == "cpu" else 10)
        return
    data = torch.ones(4, device=rank.device)
    work = communicator.post(Collective("allreduce", (0, 1), op="sum"), data, data)
    for call in (work.wait, communicator.barrier):
        with pytest.raises(evenmoe.PeerTimeoutError, match="rank 1 did not arrive within"):
            call()
    assert torch.ones(4, device=rank.device).sum().item() == 4


@pytest.mark.parametrize(
    "world",
    [
        World("threads", CPU, 2),
        World("processes", CPU, 2),
        *(World("nccl", g, 2) for g in GPUS[:1]),
    ],
    ids=str,
)
def test_a_missing_rank_is_named_at_the_deadline(world):
    world.run_apart(_deserted)


def _patient(rank):
    for timeout in (1e10, 1e300):
        communicator = connected(rank, timeout)
        time.sleep(0.05 * rank.index)
        communicator.barrier().wait()


@pytest.mark.parametrize(
    "world", [World(kind, CPU, 2).param() for kind in ("threads", "processes")]
)
def test_a_time_out_may_be_longer_than_any_clock(world):
    world.run(_patient)


def test_descriptors_print_compare_and_pickle():
    cases = {
        "Reduce(team=[2, 0], root=0 (outside), op=avg)": Collective(
            "reduce", [2, 0], root=0, op="avg", root_outside=True
        ),
        "ReduceScatter(team=[0, 1], op=xor, scattered_axis=1)": Collective(
            "reduce_scatter", range(2), op="xor", scattered_axis=1
        ),
        "Recv(peer=3)": PointToPoint("recv", 3),
        "DeviceMesh([4, 5, 6], shape=[3])": comm.DeviceMesh([4, 5, 6]),
    }
    for text, descriptor in cases.items():
        assert repr(descriptor) == text
        assert {descriptor} == {pickle.loads(pickle.dumps(descriptor)), copy.copy(descriptor)}


def test_a_mesh_gives_teams():
    grid = torch.randperm(24).view(2, 3, 4) + 1
    mesh = comm.DeviceMesh(grid.flatten().tolist(), grid.shape)
    rank = int(grid[1, 0, 2])
    assert mesh.coordinates(rank) == (1, 0, 2)
    lines = grid[:, 0, 2], grid[1, :, 2], grid[1, 0]
    assert [list(mesh.team(rank, axis)) for axis in range(3)] == [line.tolist() for line in lines]
    assert rank in mesh
    assert 0 not in mesh


BAD_DESCRIPTORS = {
    "type to be one of": lambda: Collective("alltoall", [0]),
    "team to hold a rank": lambda: Collective("allgather", []),
    "team to hold each rank once": lambda: Collective("allgather", [1, 1]),
    "team to hold no negative": lambda: Collective("allgather", [-1]),
    "team to be a sequence of ints": lambda: Collective("allgather", 2),
    "team to fit in 32 bits": lambda: Collective("allgather", [2**40]),
    "Gather: expected root to be given": lambda: Collective("gather", [0]),
    "root to be absent": lambda: Collective("allgather", [0], root=0),
    r"root to be in the team \[0, 1\], got 2": lambda: Collective("scatter", [0, 1], root=2),
    "op to be given": lambda: Collective("reduce", [0], root=0),
    "op to be absent": lambda: Collective("broadcast", [0], root=0, op="sum"),
    "op to be one of": lambda: Collective("allreduce", [0], op="mean"),
    "scattered_axis to be given": lambda: Collective("reduce_scatter", [0], op="sum"),
    "scattered_axis to be absent": lambda: Collective("allreduce", [0], op="sum", scattered_axis=0),
    "axis to be from 0 to 3": lambda: Collective("reduce_scatter", [0], op="or", scattered_axis=-1),
    "one or two members": lambda: Collective("send_recv", [0, 1, 2], root=0),
    "root_outside to be false": lambda: Collective("allgather", [0, 1], root_outside=True),
    "beside an outside root": lambda: Collective("gather", [0], root=0, root_outside=True),
    "type to be one of send, recv": lambda: PointToPoint("receive", 0),
    "shape to cover 3 ranks": lambda: comm.DeviceMesh([0, 1, 2], [2, 2]),
    "rank to be one of": lambda: comm.DeviceMesh([0, 1]).team(2),
    "axis to be from 0 to 0": lambda: comm.DeviceMesh([0, 1]).team(0, 1),
}


@pytest.mark.parametrize("message", BAD_DESCRIPTORS)
def test_bad_descriptors_are_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_DESCRIPTORS[message]()


def _bad_posts(rank):
    communicator, both = connected(rank), (0, 1)
    post, all_to_all = communicator.post, communicator.all_to_all
    x, y, fp8 = torch.ones(4), torch.ones(4), torch.ones(4).to(torch.float8_e4m3fn)
    total, gather = Collective("allreduce", both, op="sum"), Collective("allgather", both)
    scatter = Collective("reduce_scatter", both, op="sum", scattered_axis=0)
    cases = {
        "team to hold ranks below 2": (post, Collective("allgather", [2])),
        "output to be given on rank": (post, total, x),
        "output to be float32 like input": (post, total, x, y.half()),
        "have the shape of input": (post, total, x, y[:3]),
        "input to be contiguous": (post, total, x[::2], y[:2]),
        "int64 or uint8, got float64": (post, total, x.double(), y.double()),
        "for op 'xor', got float32": (post, Collective("allreduce", both, op="xor"), x, y),
        "for op 'sum', got float8_e4m3fn": (post, total, fp8, fp8),
        "one of 2 slices along axis 0": (post, gather, x, y),
        "2 equal slices along axis 0": (post, scatter, x[:3], y[:1]),
        "apart, or exactly in place": (post, gather, x[1:3], x),
        "peer to be from 0 to 1, got 2": (post, PointToPoint("send", 2), x),
        r"output to be given for Recv\(peer=0\)": (post, PointToPoint("recv", 0), x),
        "coalesced with their receives": (post, PointToPoint("send", rank.index), x),
        "operation to be a Collective": (post, "allreduce"),
        "one entry for each of the 2": (all_to_all, x, y, [4], [4]),
        "within the 4 rows of input": (all_to_all, x, y, [2, 3], [2, 2]),
        "rows that this rank keeps": (all_to_all, x, y, [1, 1], [2, 2]),
        "to be apart": (all_to_all, x, x, [2, 2], [2, 2]),
    }
    for message, (call, *arguments) in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call(*arguments)

    def nested():
        with communicator.coalescing():
            post(total, x, y)
            with communicator.coalescing():
                pass

    with pytest.raises(ValueError, match="the last batch to have ended"):
        nested()
    assert x.tolist() == y.tolist() == [1] * 4
    post(total, x, y).wait()
    assert y.tolist() == [2] * 4
    with pytest.raises(ValueError, match=r"to post \d+ bytes like rank"):
        post(Collective("broadcast", both, root=0), x[: rank.index + 1], y[: rank.index + 1]).wait()


def test_bad_posts_are_refused_and_harmless():
    World("threads", CPU, 2).run(_bad_posts)


@pytest.mark.parametrize("timeout", [0, "soon"])
def test_one_ranks_bad_option_fails_on_all(timeout):
    def make(rank):
        with pytest.raises((ValueError, TypeError), match=r"timeout|rank 1 was given a bad"):
            connected(rank, timeout if rank.index == 1 else TIMEOUT)

    World("threads", CPU, 2).run(make)
