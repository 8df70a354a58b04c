"""Routing traces as people save them, and as the hook records them."""

import io
import itertools
import json
import os
import pickle
import re

import numpy as np
import pytest
import safetensors.torch
import torch

from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.plan import trace
from evenmoe._tools.plan.trace_csv import Choices
from support.ep import each
from support.models import each_family, moe_block, tiny_model

SHAPE = Shape("", 64, 32, 8, 2)
IDS = [[3, 1], [7, 0], [2, -1], [5, 6]]


def rows(form, end="\n"):
    return "".join(form.format(*picks, token=token) + end for token, picks in enumerate(IDS))


def saved(save, *args, **kwargs):
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


def tensors(**named):
    return safetensors.torch.save({name: torch.as_tensor(ids) for name, ids in named.items()})


def read(tmp_path, content, name=None, **options):
    """Under the suffix that its writer would give it."""
    content = content.encode() if isinstance(content, str) else content
    suffix = ".npy" if content[1:6] == b"NUMPY" else ".safetensors" * (content[7:9] == b"\0{")
    path = tmp_path / (name or f"trace{suffix}")
    path.write_bytes(content)
    return trace.read(path, SHAPE, **options)


def listed(found):
    return {name: ids.tolist() for name, ids in found.layers.items()}


SAME = {
    "clean": rows("{},{}"),
    "no-last-newline": rows("{},{}").strip(),
    "mark-and-crlf": "\ufeff" + rows("{},{}", "\r\n"),
    "cr": rows("{},{}", "\r"),
    "semicolons": rows("{};{}"),
    "tabs": rows("{}\t{}"),
    "spaces": rows("  {}   {} "),
    "spaced-commas": rows("{} , {}"),
    "quoted": '"first","second"\n' + rows('"{}","{}"'),
    "trailing-separator": rows("{};{};"),
    "blank-rows": "\n" + rows("{};{}", "\n\n") + ";\n",
    "header": "expert_0,expert_1\n" + rows("{},{}"),
    "title": "Routing of layer 3\n" + rows("{},{}"),
    "excel": "\ufeffsep=;\r\nRun 7, step 100;;\r\n;;\r\nToken;Top 1;Top 2\r\n"
    + rows("{token};{};{}", "\r\n"),
    "decimal-commas": rows("{},0;{},0"),
    "pandas": ",0,1\n" + rows("{token},{},{}"),
    "r": '"","V1","V2"\n' + rows('"{token}",{},{}'),
    "weights": "token_id;e0;weight0;e1;weight1\n" + rows("{token};{};0,75;{};0,25"),
    "empty-column": "token,e0,e1,remarks\n" + rows("{token},{},{},"),
    "text-column": "word,expert_a,expert_b\n" + rows('"x, y",{},{}'),
    "savetxt": saved(np.savetxt, IDS, header="first second", footer="the end"),
    "savetxt-commas": saved(np.savetxt, IDS, "%d", ",", header="first,second"),
    "npy": saved(np.save, IDS),
    "npy-big-endian-by-column": saved(np.save, np.asfortranarray(IDS, ">i2")),
    "npy-floats": saved(np.save, np.float32(IDS)),
    "safetensors-with-weights": tensors(ids=IDS, weights=torch.rand(4, 2).bfloat16()),
}


@each("content", SAME)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert list(listed(read(tmp_path, content)).values()) == [IDS]


def test_layers_are_kept_apart_and_in_order(tmp_path):
    expected = {"2": IDS[1::2], "10": IDS[::2]}
    for header in ("Layer,a,b\n", "layer_idx,0,1\n"):
        lines = (f"{(10, 2)[token % 2]},{a},{b}\n" for token, (a, b) in enumerate(IDS))
        assert list(listed(read(tmp_path, header + "".join(lines))).items()) == [*expected.items()]


def layered(header, names=("0", "1"), form="{layer},{},{}"):
    """Tokens of two layers in turn, whose names are spelt in these ways."""
    lines = (
        form.format(*picks, layer=names[token % len(names)], token=token)
        for token, picks in enumerate(IDS)
    )
    return "\n".join([header, *lines])


TWO_LAYERS = [IDS[::2], IDS[1::2]]
LAYERED = {
    **{
        name: layered(f"{name},e0,e1")
        for name in ("moe_layer", "MoELayer", "Layer #", "model.layer_num")
    },
    "beside-experts": layered("moe_layer,expert_0,expert_1"),
    "spaces": layered("layer,a,b", ("0", "1", "0\xa0", "\u20091\u3000")),
    "numbers": layered("layer,a,b", ("0", "1", "0.0", "01")),
    "names": layered("layer,a,b", ("mlp 0", "mlp 1", "MLP\xa0 0", "mlp1")),
    "row-numbers": layered(",layer,a,b", form="{token},{layer},{},{}"),
}


@each("content", LAYERED)
def test_a_layer_is_one_layer_however_it_is_spelt(tmp_path, content):
    assert list(listed(read(tmp_path, content)).values()) == TWO_LAYERS


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("block,expert_0,expert_1", "'block'"),
        ("depth,e0,e1", "'depth'"),
        ("L,a,b", "'L'"),
        (",0,1", "@1"),
        ("id,a,b", "'id'"),
    ],
)
def test_a_column_that_is_not_understood_is_asked_about(tmp_path, header, name):
    with pytest.raises(ValueError, match=f"{name}.* --layer-column .* --ignore-columns"):
        read(tmp_path, layered(header))
    name = name.strip("'")
    assert (
        list(listed(read(tmp_path, layered(header), columns=Choices(name))).values()) == TWO_LAYERS
    )
    merged = read(tmp_path, layered(header), columns=Choices(ignored=[name]))
    assert listed(merged) == {"0": IDS}
    assert name in merged.notes[-1]


def test_columns_without_a_header_go_by_their_places(tmp_path):
    found = read(tmp_path, layered("", form="{},{token},{},{layer}"), columns=Choices("@4", ["@2"]))
    assert list(listed(found).values()) == TWO_LAYERS


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("ltk")])
def test_axes_in_any_order(tmp_path, order):
    stacked = np.einsum(f"ltk->{order}", [IDS, IDS[::-1], IDS]).copy()
    axes = [next(axis for axis in trace.AXES if axis[0] == letter) for letter in order]
    for content, names in ((saved(np.save, stacked), "{}"), (tensors(x=stacked), "x[{}]")):
        expected = {names.format(index): ids for index, ids in enumerate([IDS, IDS[::-1], IDS])}
        assert listed(read(tmp_path, content, axes=axes)) == expected
        with pytest.raises(ValueError, match="--axes"):
            read(tmp_path, content)


def test_axes_are_inferred_only_from_a_shape_that_leaves_no_doubt(tmp_path):
    for layers, repeats in ((3, 65), (1, 1)):
        stacked = np.array([IDS * repeats] * layers)
        for ids, axes in ((stacked, "layers,tokens"), (stacked.swapaxes(0, 1), "tokens,layers")):
            found = read(tmp_path, saved(np.save, ids))
            assert list(listed(found).values()) == stacked.tolist()
            assert f"--axes {axes},k" in found.notes[0]
    for sizes in ((4, 64, 2), (64, 4, 2), (300, 300, 2), (1000, 2, 2)):
        with pytest.raises(ValueError, match="which axis counts the layers"):
            read(tmp_path, saved(np.save, np.ones(sizes, int)))
    batches = saved(np.save, [IDS[:2], IDS[2:]])
    assert listed(read(tmp_path, batches, axes=["tokens", "tokens", "k"])) == {"0": IDS}


def test_doubts_are_told(tmp_path):
    assert read(tmp_path, rows("{},{}")).notes == []
    assert "If it is a header" in read(tmp_path, "0,1\n" + rows("{},{}")).notes[0]
    assert "counts from 1 to 2" in read(tmp_path, "1;2\n" + rows("{};{}")).notes[0]
    assert "No id is above 3" in read(tmp_path, "3,1\n").notes[0]


def sparse_npy(path, shape):
    np.lib.format.open_memmap(path, "w+", np.int8, shape)


BAD = {
    "empty": ("", "none in its first"),
    "title-with-a-year": ("Routing, 2026\n" + rows("{},{}"), "'Routing' on line 1"),
    "title-with-a-quote": ('"Routing\n' + rows("{},{}"), "unexpected end of data"),
    "bad-first-row": ("x,1\n" + rows("{},{}"), "'x' on line 1"),
    "joined-files": ("".join(f"a,b\n{a},{b}\n" for a, b in IDS), "'a' on line 3"),
    "utf-16": (rows("{},{}").encode("utf-16"), "can't decode"),
    "unmarked-utf-16": (rows("{},{}").encode("utf-16-le"), "none in its first"),
    "code-page": (("Größe;\n" + rows("{};{}")).encode("cp1252"), "can't decode"),
    "no-width": (layered("layer,a,b", ("0", "0\u200b")), "u200b' on line 3"),
    "endless-line": ("1" * 200_000, "field larger than"),
    "header-alone": ("a,b\n", "none in its first"),
    "printed-tensors": (rows("tensor({}),tensor({})"), "none in its first"),
    "a-column-of-lists": (
        "token,ids\n" + rows('{token},"[{}, {}]"'),
        "ids, with a token a row, got 1: ['ids']",
    ),
    "json": (str(IDS), "none in its first"),
    "indented-json": (json.dumps({"ids": IDS}, indent=1), "CSV in UTF-8"),
    "short-row": (rows("{},{}") + "4\n", "2 cells a row, as on line 1, got 1 on line 5"),
    "long-first-row": ("1,2,3\n" + rows("{},{}"), "got 3: [@1, @2, @3]"),
    "bad-cell": (rows("{},{}") + "4,x\n", "'x' on line 5, column 2"),
    "spreadsheet-error": (rows("{},{}") + "#N/A,1\n", "'#N/A' on line 5, column 1"),
    "weights": ("0.7,0.3\n", "integer ids, got '0.7' on line 1"),
    "huge-id": (f"1,{2**70}\n", "on line 1, column 2"),
    "unnamed-index": (rows("{token},{},{}"), "got 3: [@1, @2, @3]. If one"),
    "a-pick-a-row": ("token,expert\n0,3\n0,1\n", "got 1: ['expert']"),
    "two-layer-columns": (
        layered("layer,moe_layer,a,b", form="0,{layer},{},{}"),
        "'layer': name it",
    ),
    "empty-ids": ("layer,e0,e1\n" + rows("0,{},"), "got 1: ['e0']"),
    "merged-cells": (layered("layer,a,b", ("0", "")), "in each row, got '' on line 3"),
    "missing-layer": (layered("layer,a,b", ("0", "NaN")), "got 'NaN' on line 3"),
    "sections": (
        "".join(f"# layer {n}\n" + rows("{},{}") for n in (0, 1)),
        "comment on one on line 6",
    ),
    "counted-from-1": ("1,2\n8,3\n", "below E = 8, counted from 0, got 8 at token 1"),
    "all-skipped": ("-1,-1\n", "only negative ids"),
    "many-layers": ("layer,a,b\n" + "".join(f"{n},1,2\n" for n in range(4097)), "4,096 layers"),
    "pickle": (pickle.dumps(IDS), "end in .npy or .safetensors"),
    "torch-save": (saved(lambda file: torch.save(IDS, file)), "end in .npy or .safetensors"),
    "npy-objects": (saved(np.save, np.array(IDS, object)), "Python objects"),
    "npy-truncated": (saved(np.save, IDS)[:-3], "greater than file size"),
    "npy-truncated-header": (saved(np.save, IDS)[:20], "EOF"),
    "npy-logits": (saved(np.save, np.ones((4, 8))), "K = 2, got [4, 8]"),
    "npy-no-tokens": (saved(np.save, np.ones((0, 2), int)), "got [0, 2]"),
    "npy-nan": (saved(np.save, [[1, np.nan]]), "got nan at token 0"),
    "npy-text": (saved(np.save, [["a", "b"]]), "integer ids"),
    "npy-wraps-round": (saved(np.save, [[1, 2**32 + 1]]), "got 4294967297"),
    "safetensors-truncated": (tensors(ids=IDS)[:-3], "not fully covered"),
    "safetensors-checkpoint": (tensors(w=torch.ones(4, 2)), "none among its 1 tensors"),
    "safetensors-other-tensor": (tensors(ids=IDS, mask=[1, 1]), "got [2] in 'mask'"),
}


@each("case", BAD)
def test_a_bad_trace_is_refused_by_name_and_cause(tmp_path, case):
    with pytest.raises(ValueError, match=f"trace[.a-z]*' to hold .*{re.escape(case[1])}"):
        read(tmp_path, case[0])


def test_files_that_are_too_large_or_misnamed_are_refused_unread(tmp_path):
    path = tmp_path / "large.npy"
    for shape, message in (((2**29 + 1, 2), "1,073,741,824 ids"), ((4097, 1, 2), "4,096 layers")):
        sparse_npy(path, shape)
        with pytest.raises(ValueError, match=message):
            trace.read(path, SHAPE, trace.AXES[-len(shape) :])
    path = tmp_path / "large.csv"
    path.write_text("1,2\n")
    os.truncate(path, 2**31 + 1)
    with pytest.raises(ValueError, match="bytes of CSV"):
        trace.read(path, SHAPE)
    with pytest.raises(ValueError, match=r"the \.npy format"):
        read(tmp_path, "1,2\n", "text.npy")
    with pytest.raises(ValueError, match="regular file"):
        trace.read(tmp_path, SHAPE)


@pytest.fixture
def record_routing():
    import evenmoe.hf  # transformers is slow to import.

    return evenmoe.hf.record_routing


@each_family
def test_the_hook_records_the_routers_picks(family, device, tmp_path, record_routing):
    model, path = tiny_model(family).to(device), tmp_path / "trace.safetensors"
    block, tokens = moe_block(model), torch.randint(96, (2, 2, 5), device=device)
    name = next(name for name, module in model.named_modules() if module is block.experts)
    picks = []

    def note(module, inputs, outputs):
        picks.extend(output for output in outputs if output.dtype == torch.int64)

    (getattr(block, "router", None) or block.gate).register_forward_hook(note)
    for implementation in ("eager", "batched_mm", "grouped_mm", "evenmoe"):
        model.set_experts_implementation(implementation)
        picks.clear()
        with record_routing(model, path):
            for batch in tokens:
                model(batch)
        assert not block.experts._forward_pre_hooks
        experts, top_k = len(block.experts.down_proj), model.config.num_experts_per_tok
        inner = getattr(model.config, "moe_intermediate_size", 40)
        assert trace.recorded_shape(path) == f"64,{inner},{experts},{top_k}"
        layers = trace.read(path, Shape("", 64, inner, experts, top_k)).layers
        assert len(layers) == (1 if family == "deepseek_v3" else 2)
        assert layers[name].tolist() == torch.cat(picks).tolist()


def test_experts_without_a_gate_called_by_keyword(tmp_path, record_routing):
    class Experts(torch.nn.Module):
        _apply_gate, has_gate, is_transposed, num_experts = None, False, False, 8
        down_proj = torch.empty(8, 64, 48)

        def forward(self, hidden_states, top_k_index, top_k_weights):
            return hidden_states

    module, path, ids = Experts(), tmp_path / "t.safetensors", torch.tensor([[3, 1], [8, 0]])
    with record_routing(module, path):
        module(top_k_weights=None, top_k_index=ids, hidden_states=torch.empty(2, 64))
    assert trace.recorded_shape(path) == "64,32,8,2"
    assert listed(trace.read(path, SHAPE)) == {"experts": [[3, 1], [-1, 0]]}


def test_checkpointing_records_a_token_once(tmp_path, record_routing):
    model, path = tiny_model("mixtral").train().requires_grad_(), tmp_path / "t.safetensors"
    model.gradient_checkpointing_enable()
    with record_routing(model, path):
        model(torch.randint(96, (1, 6))).logits.sum().backward()
    assert [len(ids) for ids in safetensors.torch.load_file(path).values()] == [6, 6]


def test_the_hook_refuses_before_the_model_runs(tmp_path, record_routing):
    model, path = tiny_model("mixtral"), tmp_path / "t.safetensors"
    for arguments, message in (
        ((torch.nn.Linear(2, 2), path), "have experts modules"),
        ((model, tmp_path / "t.pt"), "be a .safetensors file"),
        ((model, tmp_path / "absent" / path.name), "a folder that exists"),
    ):
        with pytest.raises(ValueError, match=message):
            record_routing(*arguments).__enter__()
    with pytest.raises(ValueError, match="got no call"), record_routing(model, path):
        pass
    with pytest.raises(IndexError), record_routing(model, path):
        model(torch.tensor([[96]]))
    assert not moe_block(model).experts._forward_pre_hooks
    assert not path.exists()
