"""A quantised weight that is written is the weight that runs, however it is held."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import evenmoe
from evenmoe import MoE, QuantizedTensor
from evenmoe._checkpoint import families
from support import assert_identical
from support.ep import worlds
from support.quantized_models import held_bytes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
each_storage = pytest.mark.parametrize(
    "storage", ["fast", "mxfp4", "mxfp8", "fp8", "fp8_block", "int4_g32-zeros-fast", "nvfp4-fast"]
)


def new_layer(device, storage="fast"):
    layer = MoE(128, 64, 4, 2, shared_intermediate_size=64, device=device, dtype=torch.bfloat16)
    layer.quantize(
        "mxfp4" if storage == "fast" else storage.split("-")[0], symmetric="zeros" not in storage
    )
    for name in families.MATRICES:
        layout = "fast" if storage.endswith("fast") else "standard"
        layer._hold(name, getattr(layer, name).with_layout(layout))
    return layer


def new_pair(device, storage="fast"):
    """A layer, and another whose state it is to take."""
    layer, source = new_layer(device, storage), new_layer(device, storage)
    layer.router.load_state_dict(source.router.state_dict())
    return layer, source, torch.randn(9, 128, device=device, dtype=torch.bfloat16)


def frozen(layer):
    return {key: entry for key, entry in layer.state_dict().items() if "router" not in key}


def plain_state(layer):
    return {key: entry.clone() for key, entry in layer.state_dict().items()}


def each_entry(write):
    def write_all(layer, new, _folder):
        for key, entry in frozen(layer).items():
            write(entry, new[key])

    return write_all


def by_expert(entry, new):
    for expert, values in enumerate(new):
        entry[expert] = values


def by_halves(entry, new):
    for old, values in zip(entry.chunk(2, -1), new.chunk(2, -1), strict=True):
        old.detach().copy_(values)


def by_arithmetic(entry, new):
    entry.view(torch.uint8).zero_().flatten().bitwise_or_(new.view(torch.uint8).flatten())


def by_mask(entry, new):
    entry, new = entry.view(torch.uint8), new.view(torch.uint8)
    differs = entry != new
    entry[differs] = new[differs]


def in_inference_mode(entry, new):
    with torch.inference_mode():
        entry.to(entry.device).contiguous().reshape(-1).copy_(new.flatten())


def through_the_matrices(layer, new, _folder):
    for name in families.MATRICES:
        q = getattr(layer, name)
        q.data.copy_(new[f"{name}_data"])
        for first in range(0, q.shape[0], 2):
            q[first : first + 2].scales.copy_(new[f"{name}_scales"][first : first + 2])
        for part in ("zeros", "global_scales"):
            if getattr(q, part) is not None:
                getattr(q, part).copy_(new[f"{name}_{part}"])


def through_attributes(layer, new, _folder):
    for key in frozen(layer):
        layer.get_buffer(key).copy_(new[key])


def all_at_once(layer, new, _folder):
    state = frozen(layer)
    torch._foreach_copy_(list(state.values()), [new[key] for key in state])


def from_threads(layer, new, _folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda item: by_expert(item[1], new[item[0]]), frozen(layer).items()))


def from_a_distributed_checkpoint(layer, new, folder):
    checkpoint.save(new, checkpoint_id=folder, no_dist=True)
    checkpoint.load(layer.state_dict(), checkpoint_id=folder, no_dist=True)


WRITES = {
    "copy": each_entry(lambda entry, new: entry.copy_(new)),
    "from_the_host": each_entry(lambda entry, new: entry.copy_(new.cpu(), non_blocking=True)),
    "data": each_entry(lambda entry, new: entry.data.copy_(new)),
    "transposed": each_entry(lambda entry, new: entry.transpose(0, -1).copy_(new.transpose(0, -1))),
    "out": each_entry(lambda entry, new: torch.cat([new[:1], new[1:]], out=entry)),
    "experts": each_entry(by_expert),
    "halves": each_entry(by_halves),
    "arithmetic": each_entry(by_arithmetic),
    "mask": each_entry(by_mask),
    "inference_mode": each_entry(in_inference_mode),
    "matrices": through_the_matrices,
    "attributes": through_attributes,
    "foreach": all_at_once,
    "threads": from_threads,
    "dcp": from_a_distributed_checkpoint,
    "load_state_dict": lambda layer, new, _folder: layer.load_state_dict(new),
}
each_write = pytest.mark.parametrize("write", WRITES)


@pytest.mark.parametrize("storage", ["fast", "mxfp4", "fp8", "fp8_block"])
@each_write
def test_what_is_written_runs(device, storage, write, tmp_path):
    layer, source, x = new_pair(device, storage)
    assert not torch.equal(layer(x), source(x))
    earlier, new = layer.state_dict(), plain_state(source)
    places = [buffer.data_ptr() for buffer in layer.buffers()]
    WRITES[write](layer, new, tmp_path)
    assert_identical(layer(x), source(x))
    assert [buffer.data_ptr() for buffer in layer.buffers()] == places
    assert held_bytes(layer) <= 1.03 * sum(entry.nbytes for entry in new.values())
    for key, entry in earlier.items():
        assert_identical(entry, new[key])


@pytest.mark.parametrize("storage", ["fast", "fp8_block"])
@pytest.mark.parametrize("write", ["copy", "experts", "matrices", "dcp", "load_state_dict"])
@pytest.mark.usefixtures("_no_collection")
@torch.no_grad()
def test_what_is_written_runs_in_a_captured_graph(gpu, storage, write, tmp_path):
    (layer, source, x), graph = new_pair(gpu, storage), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    WRITES[write](layer, plain_state(source), tmp_path)
    graph.replay()
    assert_identical(y, source(x))


def test_what_is_written_runs_in_a_compiled_layer(device):
    torch.compiler.reset()
    layer, source, x = new_pair(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(x)
        WRITES["copy"](layer, source.state_dict(), None)
        assert_identical(compiled(x), source(x))


def test_a_layer_made_in_inference_mode_is_written(device):
    with torch.inference_mode():
        layer, source, x = new_pair(device)
        layer.load_state_dict(source.state_dict())
        assert_identical(layer(x), source(x))


@each_storage
def test_buffers_take_the_bytes_of_a_like_layer_and_never_cast(device, storage):
    layer, source, x = new_pair(device, storage)
    for buffer, new in zip(layer.buffers(), source.buffers(), strict=True):
        buffer.copy_(new)
    assert_identical(layer(x), source(x))
    if storage != "mxfp4":
        with pytest.raises(RuntimeError, match="size"):
            dict(layer.named_buffers())["down_data"].copy_(source.down.data)


@each_storage
def test_a_functional_call_takes_a_state_dict(device, storage):
    layer, source, x = new_pair(device, storage)
    before = layer(x)
    y = torch.func.functional_call(layer, source.state_dict(), x)
    assert_identical(y, source(x))
    assert_identical(layer(x), before)


def test_a_write_between_forward_and_backward_is_noticed(device):
    layer, source, x = new_pair(device)
    y = layer(x)
    layer.down.scales.copy_(source.down.scales)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_changes_only_what_it_names(device):
    standard = evenmoe.quantize(torch.randn(5, 33, 66, device=device), "mxfp4")
    standard = standard.with_layout("standard")
    fast = standard.with_layout("fast")
    for q in (standard, fast):
        q.data[1::2, 3:9, ::4] = 0x35
        q.transpose(1, 2)[2:].scales[-1, 1] += 70
        q.data[2:2].fill_(1)
        q.data.flatten()[3:-1][1:].view(torch.int16)[600] = -2
    assert_identical(fast._stored[0], standard.with_layout("fast")._stored[0])
    with pytest.raises(NotImplementedError, match="keep its shape and memory"):
        fast.data.unsqueeze_(0)
    with pytest.raises(ValueError, match="read-only"):
        fast.data.numpy(force=True)[0] = 0


def test_tensors_made_of_views_share_their_memory(device):
    layer, source, x = new_pair(device)
    q = layer.down
    part = QuantizedTensor(q.data[1:3], q.scales[1:3], "mxfp4")
    q.data.zero_()
    assert not part.dequantize().any()
    mixed = QuantizedTensor(source.down.data, q.scales, "mxfp4")
    assert_identical(mixed.data, source.down.data)
    assert_identical(mixed.scales, q.scales)

    state = source.state_dict()
    layer.load_state_dict(state, assign=True)
    state["down_scales"] += 1
    assert_identical(layer(x), source(x))


def test_what_is_stored_is_plain(device, tmp_path):
    layer = new_layer(device)
    state, expected, file = layer.state_dict(), plain_state(layer), io.BytesIO()
    torch.save(state, file)
    assert b"evenmoe" not in file.getvalue()
    safetensors.torch.save_file(state, tmp_path / "state")
    safetensors.torch.save_model(layer, tmp_path / "model")
    loaded = {name: {k: torch.empty_like(t) for k, t in state.items()} for name in ("now", "later")}
    checkpoint.save(state, checkpoint_id=tmp_path / "now", no_dist=True)
    checkpoint.async_save(state, checkpoint_id=tmp_path / "later", no_dist=True).result()
    for name, into in loaded.items():
        checkpoint.load(into, checkpoint_id=tmp_path / name, no_dist=True)
        assert all(b"evenmoe" not in p.read_bytes() for p in (tmp_path / name).glob("*.distcp"))
    for stored in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        pickle.loads(pickle.dumps(state)),
        copy.deepcopy(state),
        safetensors.torch.load_file(tmp_path / "state"),
        safetensors.torch.load_file(tmp_path / "model"),
        *loaded.values(),
    ):
        for key, entry in expected.items():
            assert type(stored[key]) is torch.Tensor
            assert_identical(stored[key], entry)
    scales = state["down_scales"]
    assert scales.tolist() == expected["down_scales"].tolist()
    assert repr(scales) == repr(expected["down_scales"])
    assert_identical(torch.from_dlpack(scales), expected["down_scales"])


def test_a_view_goes_through_a_queue():
    scales = new_layer("cpu").down.scales
    assert_identical(pickle.loads(ForkingPickler.dumps(scales)), scales)


def synchronize(rank, folder):
    torch.manual_seed(rank.index)
    root, results = distributed.get_global_rank(rank.group, 0), []
    for asynchronous in (False, True):
        layer = new_layer(rank.device)
        for entry in layer.state_dict().values():
            work = distributed.broadcast(entry, root, rank.group, async_op=asynchronous)
            if asynchronous:
                work.wait()
        results.append(layer.down.dequantize().cpu())

    mesh = DeviceMesh.from_group(rank.group, rank.device.type)
    source, layer = new_layer(rank.device), new_layer(rank.device)
    saved, restored = (
        {k: DTensor.from_local(t, mesh, [Shard(0)], run_check=False) for k, t in frozen(m).items()}
        for m in (source, layer)
    )
    checkpoint.save(saved, checkpoint_id=folder, process_group=rank.group)
    checkpoint.load(restored, checkpoint_id=folder, process_group=rank.group)
    assert_identical(layer.down.dequantize(), source.down.dequantize())
    restored["down_data"].zero_()
    assert not layer.down.dequantize().any()
    restored["down_data"].copy_(saved["down_data"])
    assert_identical(layer.down.dequantize(), source.down.dequantize())
    return results


@worlds((2,), (), (2,))
def test_collectives_and_sharded_checkpoints_write(world, tmp_path):
    for got, expected in zip(*world.run(synchronize, tmp_path), strict=True):
        assert_identical(got, expected)
