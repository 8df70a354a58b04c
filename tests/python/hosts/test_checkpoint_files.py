"""Checkpoints as people really save, edit, download and break them."""

import json
import os
import pickle
from functools import partial

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from evenmoe import MoE
from evenmoe._tools.cli import main
from support import assert_identical

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "first.safetensors", "second.safetensors"
BLOCK = "model.layers.0.mlp."
ROUTER = BLOCK + "gate.weight"
# No setting that has a default is at it, so one that is overlooked changes the output.
CONFIG = {
    "_name_or_path": "C:\\modèles",
    "model_type": "deepseek_v3",
    "hidden_act": "gelu",
    "hidden_size": 16,
    "moe_intermediate_size": 8,
    "n_group": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    "routed_scaling_factor": 1.5,
    "topk_group": 2,
}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4096\n"
HOSTILE = "[bold red]:smile:\x1b[2J\x9b\r\n\u202e"
SPELT = r"[bold red]:smile:\x1b[2J\x9b\r\n\u202e"


def random_tensors():
    shapes = {"gate.weight": (8, 16), "gate.e_score_correction_bias": (8,)}
    for owner, width in {"shared_experts": 16, **{f"experts.{e}": 8 for e in range(8)}}.items():
        shapes |= {f"{owner}.{name}_proj.weight": (width, 16) for name in ("gate", "up")}
        shapes[f"{owner}.down_proj.weight"] = 16, width
    generator = torch.Generator().manual_seed(0)
    return {BLOCK + n: torch.randn(shape, generator=generator) / 4 for n, shape in shapes.items()}


TENSORS = random_tensors()


def write(folder, config=CONFIG, tensors=TENSORS):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: SECOND if "down" in name else FIRST for name in tensors}
    for shard in (FIRST, SECOND):
        save_file({name: t for name, t in tensors.items() if files[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def reindex(folder, changes):
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": files | changes}))


def without(document, *keys):
    return {key: value for key, value in document.items() if key not in keys}


def output(source):
    with torch.no_grad():
        return MoE.from_pretrained(source)(torch.arange(512.0).sin().view(32, 16))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return output(write(tmp_path_factory.mktemp("clean")))


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


class NoMemory(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            assert result.numel() == 0, f"{function} took memory before the refusal"
        return result


def assert_refused(source, message, error=ValueError):
    """In one short line of plain text, and before any tensor is read or made."""
    pattern = f"^MoE.from_pretrained: expected .*{message}"
    with pytest.raises(error, match=pattern) as caught, NoMemory():
        MoE.from_pretrained(source)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_crlf(folder, clean, encoding):
    for name, text in {"config.json": TEXT, INDEX: (folder / INDEX).read_text()}.items():
        (folder / name).write_bytes(f"\n{text}\n".replace("\n", "\r\n").encode(encoding))
    assert_identical(output(folder), clean)


def renamed(**names):
    return {names.get(key, key): value for key, value in CONFIG.items()}


SPELLINGS = {
    "floats": {key: v if isinstance(v, str) else float(v) for key, v in CONFIG.items()},
    "case": CONFIG | {"model_type": "DeepSeek_V3", "hidden_act": "GELU"},
    "nulls": CONFIG | dict.fromkeys(("norm_topk_prob", "quantization_config", "text_config")),
    "null-synonym": CONFIG | {"n_routed_experts": None, "num_local_experts": 8},
    "stale-synonym": CONFIG | {"experts_per_token": 4, "top_k": 50},
    "synonyms": renamed(
        n_routed_experts="num_experts",
        num_experts_per_tok="experts_per_token",
        n_shared_experts="num_shared_experts",
        n_group="num_expert_group",
        norm_topk_prob="moe_renormalize",
        hidden_act="hidden_activation",
    ),
    "kimi": CONFIG | {"model_type": "kimi_k2"},
    "nested": {"model_type": "llava", "hidden_size": 99, "text_config": CONFIG},
    "nested-synonym": {
        "n_routed_experts": 2,
        "llm_config": renamed(n_routed_experts="num_experts"),
    },
    "nested-untyped": {"model_type": "deepseek_v3", "text_config": without(CONFIG, "model_type")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_a_config(tmp_path, clean, spelling):
    assert_identical(output(write(tmp_path, SPELLINGS[spelling])), clean)


@pytest.mark.parametrize("stem", ["", "language_model.model.", "model.language_model."])
def test_a_language_model_under_another_prefix(tmp_path, clean, stem):
    tensors = {stem + name.removeprefix("model."): t for name, t in TENSORS.items()}
    assert_identical(output(write(tmp_path, {"text_config": CONFIG}, tensors)), clean)


def fp8_tensors():
    packed = {name: t.to(torch.float8_e4m3fn) for name, t in TENSORS.items() if "_proj" in name}
    return TENSORS | packed | {f"{name}_scale_inv": torch.ones(1, 1) for name in packed}


def test_a_scheme_and_a_type_beside_the_text_config(tmp_path):
    outer = {"quantization_config": {"quant_method": "fp8"}, "torch_dtype": "torch.float16"}
    layer = MoE.from_pretrained(write(tmp_path, outer | {"text_config": CONFIG}, fp8_tensors()))
    assert (layer.down.format, layer._dtype) == ("fp8_block", torch.float16)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hidden_size", 16.5, "an integer, got 16.5"),
        ("hidden_size", "16k", "an integer, got '16k'"),
        ("hidden_size", "16", "an integer, got '16'"),
        ("hidden_size", True, "an integer, got True"),
        ("hidden_size", float("inf"), "an integer, got inf"),
        ("hidden_size", 0, "from 1 to 1,048,576, got 0"),
        ("hidden_size", 2**20 + 1, "from 1 to 1,048,576, got 1048577"),
        ("moe_intermediate_size", 2**70, "from 1 to 1,048,576"),
        ("n_routed_experts", 32768, "from 1 to 32,767"),
        ("n_shared_experts", 2**17 + 1, "from 0 to 131,072"),
        ("n_shared_experts", [2], r"an integer, got \[2\]"),
        ("num_hidden_layers", 4097, "from 1 to 4,096"),
        ("num_experts_per_tok", 5, "from 1 to 4, got 5"),
        ("n_group", 3, "the 8 experts, got 3"),
        ("n_group", 257, "from 0 to 256"),
        ("topk_group", 5, "from 0 to 4"),
        ("norm_topk_prob", "false", "true or false, got 'false'"),
        ("routed_scaling_factor", "1.5", "finite in float32, got '1.5'"),
        ("routed_scaling_factor", None, "finite in float32, got None"),
        ("routed_scaling_factor", float("nan"), "finite in float32, got nan"),
        pytest.param("model_type", HOSTILE * 999, "one of", id="hostile"),
    ],
)
def test_a_bad_value_is_named(tmp_path, key, value, message):
    assert_refused(write(tmp_path, CONFIG | {key: value}), f"{key} in config.json to .*{message}")


def test_a_missing_key_is_named_with_its_synonyms(tmp_path):
    write(tmp_path, without(CONFIG, "n_routed_experts"))
    assert_refused(tmp_path, "n_routed_experts or num_experts or .* got no such key")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 2**20}, r"gate.weight to have shape .*hidden_size=1048576.* \[8, 16\]"),
        ({"moe_intermediate_size": 2**19}, "0.gate_proj.weight .*moe_intermediate_size=524288"),
        ({"n_routed_experts": 32764}, "gate.weight to have shape .*n_routed_experts=32764"),
        ({"n_routed_experts": 4}, "gate.weight to have shape .*n_routed_experts=4"),
        ({"n_shared_experts": 1}, "shared_experts.gate_proj.weight .*n_shared_experts=1"),
        ({"n_shared_experts": None}, "config.json to have a place for .*shared_experts"),
        ({"model_type": "qwen3_moe"}, "a place for .*correction_bias', got model_type='qwen3_moe'"),
    ],
)
def test_a_config_that_contradicts_its_tensors(tmp_path, changes, message):
    assert_refused(write(tmp_path, CONFIG | changes), message)


def test_a_config_that_contradicts_quantised_tensors(tmp_path):
    write(tmp_path, CONFIG, fp8_tensors())
    assert_refused(tmp_path, "config.json to have a quantization_config of fp8 .* for .*_scale_inv")
    wide = {"quantization_config": {"quant_method": "fp8"}, "moe_intermediate_size": 2**19}
    assert_refused(write(tmp_path, CONFIG | wide, fp8_tensors()), r"shape \[524288, 16\], got \[8,")


def test_a_lost_router_or_layer_is_not_called_dense(tmp_path):
    assert_refused(write(tmp_path, CONFIG, without(TENSORS, ROUTER)), "a router for the experts")
    moved = {name.replace("layers.0", "layers.1"): t for name, t in TENSORS.items()}
    assert_refused(write(tmp_path, CONFIG, moved), r"hold model.layers.0.\*, .* no such tensors")


IMPOSTORS = {
    "an empty file": b"",
    "a Git LFS pointer": POINTER,
    "a web page": b"<!DOCTYPE html><title>Sign in</title>",
    "zeros at its start": bytes(4096),
    "a code page": TEXT.encode("cp1252"),
    "a pickle": pickle.dumps({"weight": [1.0]}),
}


@pytest.mark.parametrize("name", ["config.json", INDEX, SECOND])
@pytest.mark.parametrize("cause", IMPOSTORS)
def test_something_else_in_a_files_place(folder, name, cause):
    (folder / name).write_bytes(IMPOSTORS[cause])
    assert_refused(folder, f"{name} to be .*, got {len(IMPOSTORS[cause]):,} bytes: .")


@pytest.mark.parametrize("name", ["config.json", INDEX, SECOND])
def test_no_file_in_a_files_place(folder, name):
    path = folder / name
    path.unlink()
    assert_refused(folder, f"{name}.*, got no such file", FileNotFoundError)
    path.symlink_to("../blobs/gone")
    assert_refused(folder, f"{name} to be readable, got 'No such file", FileNotFoundError)
    path.unlink()
    os.mkfifo(path)
    assert_refused(folder, f"{name} to be a file, got a folder, pipe")


@pytest.mark.parametrize("name", ["config.json", INDEX, SECOND])
@pytest.mark.parametrize("kept", [5, 100, -1])
def test_a_truncated_file(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    assert_refused(folder, f"{name} to be .*, got .* bytes: .")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data + b"\r\n", "not fully covered"),
        (lambda data: data.replace(b"dtype", b"\x1b[2Jx"), "invalid JSON"),
        (lambda data: data.replace(b"data_offsets", b"data_offset_"), "invalid JSON"),
        (lambda data: (10**8 + 1).to_bytes(8, "little") + data[8:], "header too large"),
    ],
)
def test_a_damaged_shard(folder, damage, cause):
    (folder / SECOND).write_bytes(damage((folder / SECOND).read_bytes()))
    assert_refused(folder, f"{SECOND} to be .*, got .*{cause}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1 // One.\n}', "be JSON, .* line 2 column 8"),
        ("[" * 200_000, "be JSON, .*recursion"),
        ('{"a": ' + "1" * 5000 + "}", "be JSON, .* digits"),
        ("[]", "hold an object, got list"),
        ("{}", "have a weight_map .*, got None"),
        ('{"weight_map": {}}', "have a weight_map .*, got {}"),
    ],
    ids=["comment", "deep", "long", "list", "no-map", "empty-map"],
)
def test_a_broken_index(folder, text, message):
    (folder / INDEX).write_text(text)
    assert_refused(folder, f"{INDEX} to .*{message}")


def test_an_index_that_names_the_wrong_shard(folder):
    reindex(folder, {ROUTER: SECOND})
    assert_refused(folder, f"{SECOND} to hold {ROUTER} as {INDEX} says")


def test_a_whole_file_beats_a_stale_index(folder, clean):
    save_file(TENSORS, folder / "model.safetensors")
    (folder / FIRST).unlink()
    assert_identical(output(folder), clean)


@pytest.mark.parametrize(("name", "limit"), [("config.json", 2**24), (INDEX, 2**28)])
def test_a_file_over_its_limit(folder, name, limit):
    os.truncate(folder / name, limit + 1)
    assert_refused(folder, f"{name} to have at most {limit:,} bytes, got {limit + 1:,}")


def test_a_config_at_its_limit(folder, clean):
    (folder / "config.json").write_text(json.dumps(CONFIG).ljust(2**24))
    assert_identical(output(folder), clean)


def test_an_index_names_only_files_in_its_folder(folder, tmp_path, clean):
    other = write(tmp_path / "other")
    (folder / "link").symlink_to(other)
    escapes = [f"{way}{FIRST}" for way in ("../other/", f"{other}/", "link/", "..\\other\\", "C:")]
    for shard in (*escapes, *(name + FIRST for name in ("\0", HOSTILE, "x" * 999)), None, [FIRST]):
        reindex(folder, {ROUTER: shard})
        assert_refused(folder, f"{INDEX} to name files in its own folder")
    write(folder / "inner")
    reindex(folder, {ROUTER: f"./inner/{FIRST}"})
    assert_identical(output(folder), clean)


def test_the_hubs_cache_of_links_works_offline(folder, tmp_path, clean, monkeypatch):
    commit, entry = "0" * 40, tmp_path / "cache" / "models--someone--model"
    snapshot = entry / "snapshots" / commit
    for directory in (snapshot, entry / "blobs", entry / "refs"):
        directory.mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    for blob, path in enumerate(sorted(folder.iterdir())):
        path.rename(entry / "blobs" / str(blob))
        (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
    assert_identical(output(snapshot), clean)
    cached = partial(huggingface_hub.hf_hub_download, cache_dir=entry.parent, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cached)
    assert_identical(output("someone/model"), clean)
    (snapshot / SECOND).unlink()
    assert_refused("someone/model", f"whose {SECOND} can be downloaded", OSError)


def test_a_pickle_is_refused_under_any_name(folder):
    torch.save(TENSORS, folder / SECOND)
    assert_refused(folder, f"{SECOND} to be a whole safetensors file")
    reindex(folder, {ROUTER: "pytorch_model.bin"})
    assert_refused(folder, "pickles are not read.*, got 'pytorch_model.bin'")


def test_the_command_prints_names_as_plain_text(tmp_path, capsys):
    def assert_plain(printed):
        assert SPELT in printed
        assert printed.replace("\n", "").isprintable()

    folder = write(tmp_path / HOSTILE)
    command = ["run", "--device", "cpu", "--tokens", "4", "--model", str(folder)]
    assert main(command) == 0
    assert_plain(capsys.readouterr().out)
    with pytest.raises(SystemExit):
        main([*command, HOSTILE])
    assert_plain(capsys.readouterr().err)
    (folder / FIRST).unlink()
    assert main(command) == 2
    assert_plain(capsys.readouterr().err)
    stray = write(tmp_path, CONFIG, TENSORS | {f"{BLOCK}{HOSTILE}.weight": torch.ones(1)})
    assert main([*command, "--model", str(stray)]) == 2
    assert_plain(capsys.readouterr().err)
