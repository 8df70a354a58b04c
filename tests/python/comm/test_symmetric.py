"""Teams, and tensors that all ranks address."""

import os
import threading
from pathlib import Path

import pytest
import torch
from torch import distributed

import evenmoe
from evenmoe import _core, comm
from evenmoe._torch import devices as _devices
from evenmoe.comm import _threads
from evenmoe.comm._store_gather import StoreGather
from evenmoe.comm._teams import team_of
from evenmoe.ep import buffer, create_expert_range
from support.ranks import ACROSS_GPUS, GPUS, TIMEOUT, Pool, World, dealt, run_subgroup, uses_pool

CPU = torch.device("cpu")
WORLDS = [
    World(kind, device, size).param()
    for device in _devices.available()[:2]
    for kind in ("processes", "threads")
    for size in (1, 2, 3)
]


def host_barrier(rank):
    if rank.device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    team_of(rank.group).all_gather(b"x", TIMEOUT)


def chunk_shape(rank, dtype):
    return [buffer.pad_dim0_for_alignment([5, 96], dtype, device=rank.device), 96]


def write_to_neighbour(rank):
    shape = chunk_shape(rank, torch.bfloat16)
    tensor = buffer.create_nvl_dist_tensor(
        shape, torch.bfloat16, rank.index, rank.size, rank.group, device=rank.device
    )
    assert (tensor.shape, tensor.device) == ((rank.size * shape[0], 96), rank.device)
    chunks = tensor.chunk(rank.size)
    del tensor  # The views alone must keep the memory.
    chunks[(rank.index + 1) % rank.size].add_(rank.index + 1)
    host_barrier(rank)
    return [chunk.unique().tolist() for chunk in chunks]


@pytest.mark.parametrize("world", WORLDS)
def test_every_rank_sees_what_another_wrote(world):
    expected = [[(chunk - 1) % world.size + 1] for chunk in range(world.size)]
    assert world.run(write_to_neighbour) == [expected] * world.size


@uses_pool
def test_a_subgroup_counts_its_own_ranks(device):
    assert run_subgroup([0, 2], device, write_to_neighbour) == [[[2], [1]]] * 2


@uses_pool
def test_ranks_of_an_nccl_group_may_share_a_gpu(gpu):
    with Pool(2, backend="nccl") as pool:
        assert pool.run(range(2), gpu, write_to_neighbour, deal=False) == [[[2], [1]]] * 2


def test_processes_share_by_fabric_handle_or_descriptor(gpu, monkeypatch):
    """Where there are fabric handles they are the default, so no other test uses descriptors."""
    size = max((2, *ACROSS_GPUS))
    monkeypatch.setenv("EVENMOE_MEM_HANDLE_TYPE", "fabric")
    try:
        World("threads", gpu, size).run(write_to_neighbour)
    except RuntimeError as error:
        if "cannot share memory by fabric handle" not in str(error):
            raise
        pytest.skip(str(error))
    expected = [[(chunk - 1) % size + 1] for chunk in range(size)]
    for handles in ("fabric", "fd"):
        monkeypatch.setenv("EVENMOE_MEM_HANDLE_TYPE", handles)
        with Pool(size) as pool:
            assert pool.run(range(size), gpu, write_to_neighbour) == [expected] * size


def write_to_owner(rank):
    shape, owner = chunk_shape(rank, torch.int8), rank.size - 1
    tensor = buffer.create_nvl_single_owner_tensor(
        shape, torch.int8, owner, rank.index, rank.group, device=rank.device
    )
    assert list(tensor.shape) == shape
    tensor[-1, rank.index] = -rank.index - 1
    host_barrier(rank)
    return tensor[-1, :4].tolist()


@pytest.mark.parametrize("world", WORLDS)
def test_all_ranks_address_a_single_owners_tensor(world):
    assert world.run(write_to_owner) == [([-1, -2, -3][: world.size] + [0] * 4)[:4]] * world.size


def fill_range(rank, slots):
    width = buffer.get_vmm_granularity(device=rank.device) // 16  # Two experts make a granule.
    experts = 2 * rank.size
    tensor = create_expert_range(
        [2, width], torch.float32, experts, slots, group=rank.group, device=rank.device
    )
    assert tensor.shape[1:] == (2, width)
    for expert in (2 * rank.index, 2 * rank.index + 1):
        tensor[expert] += expert
    tensor[experts:] += 100 + rank.index
    host_barrier(rank)
    return tensor.flatten(1).amin(1).tolist(), tensor.flatten(1).amax(1).tolist()


@pytest.mark.parametrize(("slots", "count"), [(None, 2), (0, 0), (3, 3)])
@pytest.mark.parametrize("world", WORLDS)
def test_an_expert_range_shares_experts_but_not_slots(world, slots, count):
    for index, (least, most) in enumerate(world.run(fill_range, slots)):
        assert least == most == [*range(2 * world.size), *[100 + index] * count]


def refuse_on_last_rank(rank):
    shape, last = chunk_shape(rank, torch.uint8), rank.index == rank.size - 1
    good = {"chunk_shape": shape, "dtype": torch.uint8, "local_rank": rank.index}
    good |= {"world_size": rank.size, "group": rank.group, "device": rank.device}
    for bad, error, message in [
        ({"chunk_shape": [1, 96]}, ValueError, f"pad_dim0_for_alignment.* {shape[0]} rows"),
        ({"chunk_shape": [0, 96]}, ValueError, "chunk_shape to have positive sizes"),
        ({"chunk_shape": 4096}, TypeError, "chunk_shape to be a sequence"),
        ({"dtype": "uint8"}, TypeError, "dtype to be of type dtype"),
        ({"local_rank": 7}, ValueError, "local_rank to be the caller's rank"),
        ({"world_size": 7}, ValueError, "world_size to be the group's size"),
        ({"device": "meta"}, ValueError, "device to be one of"),
    ]:
        expected = (error, message) if last else (ValueError, f"rank {rank.size - 1} was given")
        with pytest.raises(expected[0], match=f"create_nvl_dist_tensor: .*{expected[1]}"):
            buffer.create_nvl_dist_tensor(**good | (bad if last else {}))
    if rank.size > 1:
        with pytest.raises(ValueError, match=f"same on all ranks.* on rank {rank.size - 1}"):
            buffer.create_nvl_dist_tensor(**good | {"chunk_shape": [(1 + last) * shape[0], 96]})
    return len(buffer.create_nvl_dist_tensor(**good)) // shape[0]


@pytest.mark.parametrize("world", WORLDS)
def test_one_ranks_bad_argument_raises_on_all(world):
    assert world.run(refuse_on_last_rank) == [world.size] * world.size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 5], torch.float32, 4), "a rank's experts to take a multiple of .* 2 of 60 bytes"),
        (([1024], torch.float32, 3), "num_experts to be a multiple of the group's size, 2"),
        (([1024], torch.float32, 2, -1), "slots to be from 0"),
    ],
)
def test_an_expert_range_says_what_it_needs(device, arguments, message):
    with pytest.raises(ValueError, match=f"create_expert_range: expected {message}"):
        comm.run_threads(lambda team: create_expert_range(*arguments, group=team, device=device), 2)


def test_ranks_on_one_device_have_no_multicast(device):
    def create(team):
        rows = buffer.get_multicast_granularity(2, device=device)
        buffer.create_nvl_dist_multicast_tensor(
            [rows], torch.uint8, team.rank, 2, team, device=device
        )

    with pytest.raises(RuntimeError, match=r"no multicast|a GPU for each rank"):
        comm.run_threads(create, 2)


# No PyTorch op will do: an ordinary store to a multicast address is undefined.
FILL_ALL = """
.version 8.1
.target sm_90
.address_size 64
.visible .entry fill_all(.param .u64 words, .param .u32 value) {
  .reg .b64 at;
  .reg .b32 word, thread;
  ld.param.u64 at, [words];
  ld.param.u32 word, [value];
  cvta.to.global.u64 at, at;
  mov.u32 thread, %tid.x;
  mad.wide.u32 at, thread, 4, at;
  multimem.st.relaxed.sys.global.b32 [at], word;
  fence.proxy.alias;
  ret;
}
"""


def write_to_all(rank):
    words = buffer.get_multicast_granularity(rank.size, device=rank.device) // 4
    whole, view = buffer.create_nvl_dist_multicast_tensor(
        [words], torch.int32, rank.index, rank.size, rank.group, device=rank.device
    )
    torch.cuda.synchronize(rank.device)  # Gives a new thread its context.
    fill_all = torch.cuda._utils._cuda_load_module(FILL_ALL).fill_all
    fill_all(block=(64, 1, 1), args=[view[64 * rank.index :], rank.index + 1])
    host_barrier(rank)
    chunks = whole.view(rank.size, words)
    seen = chunks[:, : 64 * rank.size].clone().tolist(), int(chunks[rank.index].count_nonzero())
    host_barrier(rank)  # A rank that let go would unbind its chunk.
    return seen


@pytest.mark.parametrize("kind", [pytest.param("processes", marks=uses_pool), "threads"])
def test_multicast_stores_reach_every_gpu(gpu, kind):
    if not ACROSS_GPUS:
        pytest.skip("multicast needs a GPU for each rank")
    (size,) = ACROSS_GPUS
    try:
        buffer.get_multicast_granularity(size, device=gpu)
    except RuntimeError as error:
        if "no multicast" not in str(error):
            raise
        pytest.skip(str(error))
    chunk = [rank + 1 for rank in range(size) for _ in range(64)]
    expected = [chunk] * size, len(chunk)
    assert World(kind, gpu, size).run(write_to_all) == [expected] * size


def test_padding_is_the_least_that_aligns(device):
    unit = buffer.get_vmm_granularity(device=device)
    sizes = [0, 1, unit, unit + 1]
    assert [buffer.pad_to_granularity(n, device=device) // unit for n in sizes] == [0, 1, 1, 2]
    for rows, width in [(1, 3584), (1000, 7168), (unit, 3), (7, unit)]:
        least = next(n for n in range(rows, rows + unit) if n * width * 2 % unit == 0)
        assert buffer.pad_dim0_for_alignment([rows, width], torch.bfloat16, device=device) == least


def test_cpu_memory_goes_with_its_last_tensor():
    def is_mapped(address):
        lines = Path("/proc/self/maps").read_text().splitlines()
        return any(int(line.split("-")[0], 16) == address and "evenmoe" in line for line in lines)

    def create(team):
        return buffer.create_nvl_dist_tensor([1 << 16], torch.uint8, 0, 1, team, device=CPU)

    (tensor,) = comm.run_threads(create, 1)
    address = tensor.data_ptr()
    assert is_mapped(address)
    del tensor
    assert not is_mapped(address)


def test_threads_get_their_ranks_and_the_callers_grad_mode(device):
    def describe(team):
        return team.rank, team.size, torch.is_grad_enabled(), threading.current_thread().name

    with torch.no_grad():
        results = comm.run_threads(describe, 3, device=device)
    assert results == [(rank, 3, False, f"evenmoe-rank-{rank}") for rank in range(3)]


def test_cpu_ranks_share_out_the_threads():
    threads = torch.get_num_threads()
    assert comm.run_threads(lambda _: torch.get_num_threads(), 2) == [max(1, threads // 2)] * 2
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_gpu_ranks_have_lasting_streams_that_follow_the_callers(gpu, ranks):
    x = torch.zeros(1 << 20, device=gpu)
    torch.cuda._sleep(20_000_000)
    x += 1

    def work(team):
        return torch.cuda.current_stream().cuda_stream, x + team.rank

    streams, sums = zip(*comm.run_threads(work, ranks, device=gpu), strict=True)
    assert [y.unique().tolist() for y in sums] == [[1 + rank] for rank in range(ranks)]
    assert len({0, *streams}) == 1 + ranks
    assert list(streams) == _core.partition_gpu(gpu.index, ranks)


def test_gpu_ranks_get_their_devices_and_share_those_named_twice(gpu):
    devices = dealt(gpu, len(GPUS) + 1)

    def describe(_):
        return torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream

    indices, streams = zip(*comm.run_threads(describe, len(devices), device=devices), strict=True)
    assert list(indices) == [device.index for device in devices]
    assert [streams[0], streams[-1]] == _core.partition_gpu(gpu.index, 2)
    assert list(streams[1:-1]) == [_core.partition_gpu(other.index, 1)[0] for other in GPUS[1:]]


def test_streams_are_dealt_by_gpu_on_the_cpu(monkeypatch):
    monkeypatch.setattr(_core, "partition_gpu", lambda gpu, n: [(gpu, i, n) for i in range(n)])
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, own: (own.index, handle))
    streams = _threads.streams([torch.device("cuda", index) for index in (1, 0, 1)])
    assert streams == [(1, (1, 0, 2)), (0, (0, 0, 1)), (1, (1, 1, 2))]


def test_the_real_error_is_raised_and_frees_the_other_ranks(device):
    symptoms = []

    def work(team):
        if team.rank == 1:
            raise KeyError("the cause")
        try:
            team_of(team).all_gather(b"x", TIMEOUT)
        except evenmoe.PeerTimeoutError as error:
            symptoms.append(str(error))
            raise

    with pytest.raises(KeyError, match="on rank 1 of 3"):
        comm.run_threads(work, 3, device=device)
    assert [" left the team" in symptom for symptom in symptoms] == [True, True]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: comm.run_threads(print, 0), ValueError, "ranks to be from 1 to 256, got 0"),
        (lambda: comm.run_threads(print, 2.0), TypeError, "ranks to be of type int"),
        (lambda: comm.run_threads(None, 2), TypeError, "function to be callable"),
        (lambda: comm.run_threads(print, 2, device="cuda:99"), ValueError, "device to be one of"),
        (lambda: comm.run_threads(print, 2, device=[CPU]), ValueError, "the 2 ranks, got 1"),
        (lambda: comm.run_threads(print, 2, device=[CPU, "cuda"]), ValueError, "got cpu, cuda"),
        (lambda: comm.run_threads(print, 2, device=[CPU, None]), TypeError, "them, got NoneType"),
        (lambda: team_of(None), ValueError, "torch.distributed to be initialised"),
        (lambda: team_of("world"), TypeError, "group to be a ProcessGroup"),
        (lambda: buffer.pad_to_granularity(-1), ValueError, "nbytes to be from 0"),
    ],
)
def test_bad_arguments_on_the_cpu(call, error, message):
    with pytest.raises(error, match=message):
        call()


def outlast_rank_1(rank, dies):
    team = team_of(None)
    assert team is team_of(distributed.group.WORLD)
    assert team.all_gather(bytes([rank.index]), TIMEOUT) == b"\0\1\2"
    if rank.index == 1:
        return os._exit(1) if dies else None
    for timeout in (0.2, TIMEOUT):  # The second time it has failed already.
        with pytest.raises(evenmoe.PeerTimeoutError, match=r"rank 1 did not arrive within 0\.2 s"):
            _core.symmetric_memory(team, torch.device("cpu"), 1 << 16, None, 0, False, timeout)
    return "named"


@uses_pool
@pytest.mark.parametrize("dies", [False, True])
def test_a_dead_or_absent_cpu_process_is_named(dies):
    with Pool(3) as pool:
        results = pool.run(range(3), CPU, outlast_rank_1, dies, may_die=[1])
    assert results == ["named", None, "named"]


def test_gathering_on_the_cpu_leaves_nothing_in_the_store():
    store = distributed.HashStore()

    def work(team):
        gather = StoreGather(store, team.rank, team.size)
        return [gather(bytes([step, team.rank]), TIMEOUT) for step in range(20)]

    expected = [bytes([step, 0, step, 1, step, 2]) for step in range(20)]
    assert comm.run_threads(work, 3) == [expected] * 3
    assert store.num_keys() == 2 * 3  # Each rank's status, and the count of its lives.
