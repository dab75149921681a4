"""Checkpoints' checksums, and the indices of models that are split into several files."""

import json

import numpy as np
import pytest
import safetensors.numpy
import xxhash
from test_checkpoints import path, plain  # noqa: F401 (a fixture)

import hotgrad as hg

# ruff: noqa: F811


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def test_no_flipped_bit_changes_what_is_loaded(path):
    state = {"w": np.float32([1, 2]), "none": np.zeros((0, 2), bool), "lr": 0.25}
    hg.save(path, state)
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(whole):
            for changed in byte ^ 1, byte ^ 1 << (1 + at % 7), byte:
                file.seek(at)
                file.write(bytes([changed]))
                try:
                    assert plain(hg.load(path)) == plain(state)
                except ValueError:
                    assert changed != byte


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
@pytest.mark.parametrize(
    "damage", [np.s_[-1:], np.s_[-300_000:-299_000], np.s_[-600_000:]], ids=str
)
def test_zeroed_data_is_refused_with_its_name(path, dtype, damage):
    hg.save(path, {"layer": {"w": hg.full(600_000, -1, "int32").astype(dtype)}})
    assert hg.load(path)["layer"]["w"].all()
    whole = np.fromfile(path, np.uint8)
    whole[damage] = 0
    whole.tofile(path)
    with pytest.raises(ValueError, match=f"'layer/w'.*{path.name}.*does not match its checksum"):
        hg.load(path)


def test_another_program_can_check_the_data_and_add_to_it(path):
    hg.save(path, {"w": np.arange(6.0).reshape(2, 3).T})
    arrays, metadata = safetensors.numpy.load_file(path), metadata_of(path)
    expected = {"w": xxhash.xxh3_64_hexdigest(arrays["w"].tobytes())}
    assert json.loads(metadata["hotgrad.xxh3"])["tensors"] == expected
    safetensors.numpy.save_file(arrays | {"added": np.ones(1)}, path, metadata)
    assert list(hg.load(path)) == ["w", "added"]
    safetensors.numpy.save_file({"w": arrays["w"].reshape(2, 3)}, path, metadata)
    with pytest.raises(ValueError, match=r"header .* does not match its checksum"):
        hg.load(path)


@pytest.fixture
def index(tmp_path):
    for name, value in ("a", 1.0), ("b", 2.0):
        hg.save(tmp_path / f"{name}.safetensors", {name: np.full(3, value)})
    return json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["model.safetensors.index.fp16.json", "index.json", "A.INDEX.JSON"]
)
def test_an_index_may_have_any_json_name(tmp_path, index, name, encoding):
    (tmp_path / name).write_text(index, encoding)
    assert plain(hg.load(tmp_path / name)) == plain({"a": np.full(3, 1.0), "b": np.full(3, 2.0)})


def test_a_checkpoint_that_is_named_like_an_index_still_loads(tmp_path):
    hg.save(tmp_path / "state.json", {"step": 3})
    assert hg.load(tmp_path / "state.json") == {"step": 3}


def test_a_damaged_shard_is_named(tmp_path, index):
    (tmp_path / "index.json").write_text(index)
    shard = tmp_path / "b.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match=r"b\.safetensors.*checksum"):
        hg.load(tmp_path / "index.json")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"weight_map": {\n"a": "a.safetensors",}}', "not valid JSON: .* line 2 column"),
        ("", "not valid JSON: Expecting value"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('{"hidden_size": 8}', "not an index with a 'weight_map'"),
        ('["weight_map"]', "not an index with a 'weight_map'"),
        ('{"weight_map": {"a": ""}}', "not a file beside it"),
    ],
)
def test_a_bad_index_s_fault_is_named(tmp_path, text, says):
    (tmp_path / "model.index.json").write_text(text)
    with pytest.raises(ValueError, match=rf"model\.index\.json.*{says}"):
        hg.load(tmp_path / "model.index.json")
