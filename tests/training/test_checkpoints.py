"""Saving, loading, damaged files, and resumption to the same bits."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hotgrad as hg
from hotgrad import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def plain(state):
    """The state in a form that `==` compares exactly, types included."""
    if isinstance(state, dict):
        return [(key, plain(value)) for key, value in state.items()]
    if isinstance(state, list | tuple):
        return type(state), [plain(item) for item in state]
    if isinstance(state, hg.Tensor | np.ndarray):
        array = hg.tensor(state).numpy()
        return array.dtype, array.shape, array.tobytes()
    return repr(state)


def test_a_nested_state_comes_back_as_it_was(path):
    grid = np.arange(12.0).reshape(3, 4)
    state = {
        "views": [hg.tensor(grid).T, grid[::-1, ::2], hg.broadcast_to(hg.ones((1,)), (2, 3))],
        "dtypes": {name: grid.astype(name) for name in ("f4", "f8", "i4", "i8", "u1", "?")},
        "edges": (hg.Variable(3.0), np.zeros((0, 2)), {}, [], None),
        "numbers": {0: 1, "0": 0.1, "big": 2**70, "nan": float("nan"), "on": True, "é": "ü"},
        "a": {"b": grid},
        "a/b": -grid,
        "__metadata__": grid + 1,
        "tensor": "not one",
    }
    hg.save(path, state)
    assert plain(hg.load(path)) == plain(state)
    assert os.listdir(path.parent) == [path.name]


def test_other_libraries_read_a_flat_state(path):
    layer = nn.Sequential(nn.Linear(2, 3))
    hg.save(path, layer.state_dict())
    theirs = safetensors.numpy.load_file(path)
    assert plain({key: theirs[key] for key in ("0.weight", "0.bias")}) == plain(layer.state_dict())


def test_narrow_types_from_pytorch_widen_exactly(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    values = torch.tensor([[1.5, -0.1, 6e4], [1e-7, float("inf"), -0.0]])
    state = {"bf": values.bfloat16(), "half": values.half(), "scalar": values[0, 0].bfloat16()}
    save_file(state | {"short": torch.tensor([-300], dtype=torch.int16)}, path)
    loaded = hg.load(path)
    assert loaded.pop("short").numpy().tolist() == [-300]
    assert plain(loaded) == plain({key: value.float().numpy() for key, value in state.items()})
    torch.save(state, path)
    with pytest.raises(ValueError, match=r"torch\.save"):
        hg.load(path)


def test_a_dtype_that_we_lack_is_named(path):
    pytest.importorskip("safetensors", "0.7")  # the first to know complex numbers
    safetensors.numpy.save_file({"pairs": np.ones(3, np.complex64)}, path)
    with pytest.raises(ValueError, match=r"'pairs' \(C64\)"):
        hg.load(path)


def test_every_truncation_is_refused(path):
    hg.save(path, {"w": np.ones(3)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=path.name + (".*truncated" if size > 8 else "")):
            hg.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"name,value\n1,2\n", "is not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_foreign_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        hg.load(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (json.dumps({"version": 2}), "format version 2"),
        (json.dumps({"version": 1, "tree": {"dict": [["v", {"tensor": "v"}]]}}), "lacks 'v'"),
        (json.dumps({"version": 1, "tree": {"dict": 3}}), "damaged metadata"),
        (json.dumps({"version": 1, "tree": 3}), "damaged metadata"),
        ("{", "damaged metadata"),
    ],
)
def test_bad_metadata_is_refused(path, header, message):
    safetensors.numpy.save_file({"w": np.ones(1)}, path, metadata={"hotgrad": header})
    with pytest.raises(ValueError, match=message):
        hg.load(path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": object()}}, "'a/b', which is a object"),
        ({"a": np.ones(2, complex)}, "cannot store 'a'"),
        ({(1, 2): 0}, "keys must be"),
        (nn.ReLU(), r"state_dict\(\)"),
    ],
)
def test_a_refused_state_leaves_the_old_file(path, state, message):
    hg.save(path, {"old": 1})
    with pytest.raises(TypeError, match=message):
        hg.save(path, state)
    assert hg.load(path) == {"old": 1}


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.posix
def test_a_full_disk_or_a_kill_leaves_the_old_file(path, killed):
    hg.save(path, {"old": 1})
    # Past the size limit a write fails, or the process dies in it if it heeds the signal.
    program = f"""
import resource, signal, sys, hotgrad as hg
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
hg.save(sys.argv[1], dict(new=hg.ones((10_000,))))
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, path], capture_output=True, text=True
    )
    assert hg.load(path) == {"old": 1}
    if killed:
        assert done.returncode < 0
        assert len(os.listdir(path.parent)) == 2
        hg.save(path.with_name("other"), {})
        assert sorted(os.listdir(path.parent)) == ["other", path.name]
    else:
        assert "OSError: save: could not write" in done.stderr
        assert os.listdir(path.parent) == [path.name]


def test_a_killed_writer_leaves_the_old_file_and_is_cleared_up_after(path):
    hg.save(path, {"old": 1})
    program = """
import os, sys, safetensors.numpy, hotgrad
safetensors.numpy.save_file = lambda _, new, **__: (new.write_bytes(b"half"), os._exit(3))
hotgrad.save(sys.argv[1], {})
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 3
    assert (hg.load(path), len(os.listdir(path.parent))) == ({"old": 1}, 2)
    hg.save(path, {"new": 2})
    assert (hg.load(path), os.listdir(path.parent)) == ({"new": 2}, [path.name])


def test_a_file_that_is_being_read_is_replaced(path):
    hg.save(path, {"old": 1})
    with ThreadPoolExecutor(1) as thread:
        with open(path, "rb"):
            saving = thread.submit(hg.save, path, {"new": 2})
            wait([saving], timeout=0.3)
        saving.result()
    assert hg.load(path) == {"new": 2}


def test_a_live_writer_s_work_is_never_cleared(path, monkeypatch):
    write = safetensors.numpy.save_file

    def write_and_be_overtaken(*args, **kwargs):
        write(*args, **kwargs)
        monkeypatch.undo()
        hg.save(path, {"by": "this process"})
        program = "import sys, hotgrad; hotgrad.save(sys.argv[1], {})"
        subprocess.run([sys.executable, "-c", program, path], check=True)

    monkeypatch.setattr(safetensors.numpy, "save_file", write_and_be_overtaken)
    hg.save(path, {"by": "the slow writer"})
    assert hg.load(path) == {"by": "the slow writer"}
    assert os.listdir(path.parent) == [path.name]


def test_many_threads_save_and_load_one_path(path):
    def save_and_load(number):
        hg.save(path, {"number": number, "w": np.full(number, number)})
        state = hg.load(path)
        return state["w"].tolist() == [state["number"]] * state["number"]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(save_and_load, range(100)))
    assert os.listdir(path.parent) == [path.name]


def test_another_host_s_partial_folder_is_cleared_only_when_idle(path):
    other_host, not_ours = (
        path.with_name(f".a.{token}.partial") for token in ("00000000-" + "0" * 12, "b")
    )
    other_host.mkdir()
    files = [other_host / "new", not_ours]
    for file in files:
        file.touch()
    hg.save(path, {})
    assert all(file.exists() for file in files)
    for each in (*files, other_host):
        os.utime(each, (0, 0))
    hg.save(path, {})
    assert set(path.parent.iterdir()) == {path, not_ours}


def test_a_file_system_without_locks_still_saves(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("msvcrt.locking" if os.name == "nt" else "fcntl.flock", refuse)
    hg.save(path, {"new": 1})
    assert (hg.load(path), os.listdir(path.parent)) == ({"new": 1}, [path.name])


@pytest.mark.parametrize("dtype", "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split())
def test_every_dtype_of_numpy_s_loads(path, dtype):
    grid = np.array([[0, 1, 127], [-3, 5, 9]]).clip(0 if "u" in dtype else -3).astype(dtype)
    state = {"empty": grid[:0], "grid": grid, "scalar": np.array(grid[0, 1])}
    safetensors.numpy.save_file(state, path)
    assert plain(hg.load(path)) == plain(state)


def test_an_integer_that_would_change_is_refused(path):
    safetensors.numpy.save_file({"big": np.array([2**63], np.uint64)}, path)
    with pytest.raises(ValueError, match=r"'big'.*does not fit"):
        hg.load(path)


@pytest.mark.unsanitized
@pytest.mark.linux
@pytest.mark.parametrize(
    ("kind", "spare_megabytes", "outcome"),
    [
        ("F32", 96, "loaded"),
        ("BF16", 176, "loaded"),
        ("F32", 32, "MemoryError"),
        ("BF16", 96, "MemoryError"),
    ],
)
def test_loading_needs_little_more_memory_than_its_result(path, kind, spare_megabytes, outcome):
    """The file has 64 MB of zeros, in eight tensors."""
    nbytes = 8 << 20
    spec = {"dtype": kind, "shape": [nbytes // (2 if kind == "BF16" else 4)]}
    header = json.dumps(
        {at: spec | {"data_offsets": [at * nbytes, (at + 1) * nbytes]} for at in range(8)}
    ).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + 8 * nbytes)
    program = f"""
import resource, sys, safetensors.numpy, hotgrad as hg
load = hg.load
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + ({spare_megabytes} << 20),) * 2)
try:
    load(sys.argv[1])
    print("loaded")
except MemoryError as error:
    print("MemoryError", error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert printed.startswith(outcome)
    assert outcome == "loaded" or path.name in printed


@pytest.mark.posix
def test_saving_keeps_links_and_permissions(path):
    hg.save(path, {"old": 1})
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    hg.save(link, {"new": 2})
    assert link.is_symlink()
    assert hg.load(path) == {"new": 2}
    assert path.stat().st_mode & 0o777 == 0o640


def test_bad_paths_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        hg.load(path)
    with pytest.raises(FileNotFoundError, match="folder"):
        hg.save(path / "below", {})
    with pytest.raises(ValueError, match="not a regular file"):
        hg.save(path.parent, {})


@pytest.mark.parametrize("module", ["safetensors.numpy", "xxhash"])
def test_a_missing_library_says_how_to_get_it(path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"hotgrad\[checkpoints\]"):
        hg.save(path, {})


class Training:
    def __init__(self, seed, optimizer="AdamW", **options):
        hg.random.seed(seed)
        self.model = nn.Sequential(
            nn.Embedding(9, 4, sparse=True), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3)
        )
        lr = hg.optim.warmup(hg.optim.cosine_decay(0.1, 10), 2)
        self.opt = getattr(hg.optim, optimizer)(self.model.parameters(), lr=lr, **options)

    def run(self, steps):
        for _ in range(steps):
            ids = hg.random.randint((6,), high=9)
            with hg.GradientTape() as tape:
                loss = hg.softmax_cross_entropy(self.model(ids), ids.numpy() % 3)
            self.opt.step(tape.gradient(loss, self.opt.params))
        return {
            "model": self.model.state_dict(),
            "optimizer": self.opt.state_dict(),
            "random": hg.random.get_state(),
        }

    def resume(self, path):
        state = hg.load(path)
        self.model.load_state_dict(state["model"])
        self.opt.load_state_dict(state["optimizer"])
        hg.random.set_state(state["random"])
        return self


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("RMSprop", {"momentum": 0.5, "centered": True})],
)
def test_a_resumed_run_has_the_same_bits(path, optimizer, options):
    unbroken = Training(0, optimizer, **options).run(10)
    hg.save(path, Training(0, optimizer, **options).run(4))
    assert plain(Training(1, optimizer, **options).resume(path).run(6)) == plain(unbroken)


def test_a_file_of_format_version_1_still_resumes():
    """The file holds `Training(0).run(4)`. Never write it again: users have files like it."""
    resumed = Training(1).resume(Path(__file__).with_name("data") / "version1.safetensors").run(6)
    for name, value in Training(0).run(10)["model"].items():
        np.testing.assert_allclose(resumed["model"][name].numpy(), value.numpy(), atol=1e-4)
