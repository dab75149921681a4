"""`hg.load` of a folder, as Hugging Face lays one out."""

import json

import numpy as np
import pytest

import hotgrad as hg

save_file = pytest.importorskip("safetensors.numpy").save_file
STATE = {"a.weight": np.arange(3, dtype=np.float32), "b.weight": np.eye(2, dtype=np.float32)}


def write_whole(folder):
    save_file(STATE, folder / "model.safetensors")


def write_shards(folder):
    places = {key: f"model-0000{at}-of-00002.safetensors" for at, key in enumerate(STATE, 1)}
    for key, shard in places.items():
        save_file({key: STATE[key]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def assert_loads(folder):
    found = {key: x.tolist() for key, x in hg.load(folder).items()}
    assert found == {key: x.tolist() for key, x in STATE.items()}


@pytest.mark.parametrize("write", [write_whole, write_shards])
def test_a_folder_and_a_snapshot_of_links(tmp_path, write):
    snapshot, blobs = tmp_path / "snapshots" / "f00d", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    write(snapshot)
    save_file({"other": np.ones(1)}, snapshot / "adapter_model.safetensors")
    assert_loads(f"{snapshot}/")
    assert_loads(bytes(snapshot))
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot)
    with pytest.raises(FileNotFoundError, match=r"mean: .*snapshots.f00d.model\.safetensors"):
        hg.load(tmp_path)


def test_a_model_beside_an_index_is_ambiguous(tmp_path):
    write_whole(tmp_path)
    write_shards(tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors and model\.safetensors\.index\.json"):
        hg.load(tmp_path)


def test_a_shard_without_its_index_is_not_taken_for_the_model(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model-00001-of-00002\.safetensors"):
        hg.load(tmp_path)


def test_a_folder_with_nothing_or_only_a_pickle(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors nor"):
        hg.load(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(FileNotFoundError, match=r"convert.*pytorch_model\.bin"):
        hg.load(tmp_path)
