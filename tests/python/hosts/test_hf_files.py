"""The files that evenmoe.hf.from_pretrained hands to transformers."""

import importlib
import json
import shutil

import pytest
import torch

from support import assert_identical
from support.models import tiny_model

INDEX = "model.safetensors.index.json"
TOKENS = torch.arange(1, 9)[None]


def load(source, **options):
    return importlib.import_module("evenmoe.hf").from_pretrained(source, **options)


def logits(source, **options):
    with torch.no_grad():
        return load(source, **options)(TOKENS).logits


def assert_refused(source, message, error=ValueError, **options):
    with pytest.raises(error, match=f"^hf.from_pretrained: expected .*{message}") as caught:
        load(source, **options)
    assert str(caught.value).isprintable()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tiny_model("mixtral").save_pretrained(folder, max_shard_size="200KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_a_missing_or_damaged_shard_is_named(folder):
    shard = last_shard(folder)
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_refused(folder, f"{shard.name} to be a whole .* not fully covered")
    torch.save({}, shard)
    assert_refused(folder, f"{shard.name} to be a whole safetensors file")
    shard.unlink()
    assert_refused(folder, f"hold {shard.name}, got no such file", FileNotFoundError)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_an_index_cannot_leave_its_folder(folder, way):
    shard = last_shard(folder)
    outside = shard.rename(folder.parent / shard.name)
    (folder / "link").symlink_to(folder.parent)
    name = {"parent": f"../{shard.name}", "absolute": str(outside), "link": f"link/{shard.name}"}
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(shard.name, name[way]))
    assert_refused(folder, f"{INDEX} to name files in its own folder")


def test_no_pickle_is_read(folder, monkeypatch):
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(tiny_model("mixtral").state_dict(), folder / name)
    assert_refused(folder, "use_safetensors to be left out", use_safetensors=False)
    with monkeypatch.context() as patch:
        patch.setattr("transformers.utils.is_peft_available", lambda: True)
        (folder / "adapter_config.json").write_text("{}")
        assert_refused(folder, "hold adapter_model.safetensors", FileNotFoundError)
    (folder / "adapter_config.json").unlink()  # peft may really be installed.
    edit(folder / INDEX, weight_map={"lm_head.weight": "pytorch_model.bin"})
    assert_refused(folder, r"pickles are not read\), got 'pytorch_model.bin'")
    (folder / INDEX).unlink()
    assert_refused(folder, rf"{INDEX} \(pickles are not read\)", FileNotFoundError)
    edit(folder / "config.json", transformers_weights="adapter_model.bin")
    assert_refused(folder, "transformers_weights .*, got 'adapter_model.bin'")


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_that_transformers_cannot_read_is_named(saved, folder, name):
    edit(folder / name, note="")
    text = (folder / name).read_text().replace('"note"', '\r\n"é"')
    for encoding, got in {"utf-8-sig": "BOM", "utf-16": "decode", "cp1252": "decode"}.items():
        (folder / name).write_bytes(text.encode(encoding))
        assert_refused(folder, f"{name} to be JSON, got .*{got}")
    (folder / name).write_bytes(text[:-9].encode())
    assert_refused(folder, f"{name} to be JSON, got .* line ")
    (folder / name).write_bytes(text.encode())
    assert_identical(logits(folder), logits(saved))


def test_an_index_needs_its_metadata(folder):
    edit(folder / INDEX, metadata=None)
    assert_refused(folder, "have a metadata object")


def test_experts_that_are_missing_are_not_drawn_at_random(folder):
    edit(folder / "config.json", num_hidden_layers=3)
    assert_refused(folder, "hold model.layers.2.mlp.experts.down_proj, as its config says")


def test_a_source_that_is_no_checkpoint_is_named(folder):
    assert_refused(folder / "typo", "be a folder or a hub id", FileNotFoundError)
    assert_refused(folder / "config.json", "a hub id, got the file", FileNotFoundError)
    assert_refused(folder.parent, "hold config.json", FileNotFoundError)
    assert_refused(None, "be a string or a path, got NoneType", TypeError)


def test_files_are_found_where_transformers_looks(saved, folder):
    expected = logits(saved)
    index = (folder / INDEX).rename(folder / "model.safetensors.index.other.json")
    assert_identical(logits(folder.parent, subfolder=folder.name, variant="other"), expected)
    index.rename(folder / f"own.{INDEX}")
    edit(folder / "config.json", transformers_weights=f"own.{INDEX}")
    config = (folder / "config.json").rename(folder.parent / "settings.json")
    assert_identical(logits(folder, config=str(config)), expected)


def test_a_model_in_the_hubs_cache_is_checked_too(saved, tmp_path):
    commit, entry = "0" * 40, tmp_path / "models--someone--model"
    snapshot = shutil.copytree(saved, entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    assert_identical(logits("someone/model", **offline), logits(saved))
    shard = last_shard(snapshot)
    shard.write_bytes(b"")
    assert_refused("someone/model", f"{shard.name} .*, got 0 bytes", **offline)
    shard.unlink()
    assert_refused("someone/model", f"hold {shard.name}", FileNotFoundError, **offline)
