"""The training examples, from their command lines, on tiny generated data."""

import gzip
import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import hotgrad as hg

pytestmark = pytest.mark.filterwarnings("error:.* runs eagerly")
TEXT = "The café's cat sat on the mat.\nThen it left, naïvely.\n" * 8


def example(name, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module(name)


@pytest.fixture
def fashion(monkeypatch):
    return example("fashion_mnist", monkeypatch)


@pytest.fixture
def gpt2(monkeypatch):
    pytest.importorskip("tokenizers")
    return example("finetune_gpt2", monkeypatch)


@pytest.fixture
def texts(monkeypatch):
    pytest.importorskip("tokenizers")
    return example("text_files", monkeypatch)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def stripes(tmp_path):
    """Noisy images whose label is the place of a bright stripe."""
    rng = np.random.default_rng(0)
    for split, count, pack, end in (("train", 100, gzip.compress, ".gz"), ("t10k", 30, bytes, "")):
        labels = rng.integers(10, size=count, dtype=np.uint8)
        images = rng.integers(100, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(28) // 3 == labels[:, None]] = 255
        (tmp_path / f"{split}-images-idx3-ubyte{end}").write_bytes(pack(idx(images)))
        (tmp_path / f"{split}-labels-idx1-ubyte{end}").write_bytes(pack(idx(labels)))
    return tmp_path


def check_resumption(script, arguments, folder, monkeypatch, capsys):
    """Run whole, then stopped after its first save and run again. Returns what it printed last."""
    whole, broken = ([*map(str, arguments), "--out", str(folder / name)] for name in "ab")
    script.main(whole)
    printed = capsys.readouterr().out
    with monkeypatch.context() as patch:

        def interrupt(run):
            raise KeyboardInterrupt

        patch.setattr(script.Run, "_draw", interrupt)
        with pytest.raises(SystemExit, match="Stopped"):
            script.main(broken)
    script.main(broken)
    assert "Resuming after step" in capsys.readouterr().out
    first, second = (hg.load(folder / name / "checkpoint.safetensors") for name in "ab")
    losses = first["losses"].numpy()
    assert np.array_equal(losses, second["losses"].numpy())
    assert losses[-3:].mean() < 0.9 * losses[0]
    assert (folder / "b" / "loss.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="another --out"):
        script.main([*broken, "--lr", "0.5"])
    return printed


def test_fashion_mnist_learns_and_resumes(fashion, stripes, monkeypatch, capsys):
    arguments = [stripes, "--epochs", 2, "--batch-size", 16]
    assert "accuracy: 100.00%" in check_resumption(fashion, arguments, stripes, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-20], "truncated or damaged"),
        ("t10k-images-idx3-ubyte", lambda data: data[:-1], "23519 bytes of data"),
        ("t10k-labels-idx1-ubyte", lambda data: b"<html>" + data, "not an IDX file"),
        ("t10k-labels-idx1-ubyte", lambda data: idx(np.zeros(7, np.uint8)), "each of 7 t10k"),
        ("t10k-labels-idx1-ubyte", None, "neither t10k-labels-idx1-ubyte"),
    ],
)
def test_fashion_mnist_names_a_bad_file(fashion, stripes, name, damage, message):
    path = stripes / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(SystemExit, match=message):
        fashion.main([str(stripes), "--out", str(stripes / "run")])


def test_diffusion_learns_resumes_and_draws_samples(stripes, monkeypatch, capsys):
    arguments = [stripes, "--steps", 16, "--save-every", 9, "--batch-size", 4, "--sample-steps", 1]
    check_resumption(example("diffusion", monkeypatch), arguments, stripes, monkeypatch, capsys)
    sheet = pytest.importorskip("matplotlib.image").imread(stripes / "b" / "samples.png")
    assert sheet.shape[:2] == (224, 224) and sheet[..., 0].std() > 0


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A random model as the transformers library saves it, and the model itself."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer

    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=280, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3, "vocab_size": 280}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder, model


def test_gpt2_has_the_logits_of_transformers(gpt2, tiny_gpt2):
    folder, theirs = tiny_gpt2
    ids = pytest.importorskip("torch").randint(280, (2, 13))
    logits = gpt2.load_pretrained(str(folder)).eval()(ids.numpy())
    np.testing.assert_allclose(logits.numpy(), theirs(ids).logits.detach().numpy(), atol=2e-5)


def test_gpt2_learns_resumes_and_samples(gpt2, tiny_gpt2, tmp_path, monkeypatch, capsys):
    text = tmp_path / "text.txt"
    text.write_text(TEXT, "utf-16")
    arguments = [text, "--model", tiny_gpt2[0], "--length", 12, "--lr", 0.02, "--prompt", "Then"]
    arguments += ["--steps", 12, "--save-every", 7, "--sample-tokens", 20]
    assert "A sample:\n\nThen" in check_resumption(gpt2, arguments, tmp_path, monkeypatch, capsys)
    for length, message in ((17, "model's 16 tokens"), (5000, "too few for --length 5000")):
        with pytest.raises(SystemExit, match=message):
            gpt2.main([*map(str, arguments), "--length", str(length)])


@pytest.fixture(scope="module")
def tiny_llama(tiny_gpt2, tmp_path_factory):
    """The same for a Llama, which is saved in bfloat16."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("llama")
    shutil.copy(tiny_gpt2[0] / "tokenizer.json", folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 280}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder, transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_llama_has_the_logits_and_the_tokens_of_transformers(tiny_llama, texts, monkeypatch):
    (folder, theirs), llama = tiny_llama, example("llama", monkeypatch)
    ids, model = pytest.importorskip("torch").randint(280, (2, 13)), llama.Llama(str(folder), 2)
    np.testing.assert_allclose(model(ids.numpy()), theirs(ids).logits.detach(), atol=5e-5)
    generator = llama.Generator(model, 30)
    for prompt in ids, ids[1:, :4]:
        expected = theirs.generate(prompt[:1], max_length=30, do_sample=False)[0].tolist()
        assert [*prompt[0].tolist(), *generator.tokens(prompt[0].tolist())] == expected
    assert generator.step.cache_info().misses == 3  # each length of prompt, and one token


def test_lora_learns_resumes_and_generates(tiny_llama, texts, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    arguments = [text, "--model", tiny_llama[0], "--length", 12, "--lr", 0.05, "--prompt", "Then"]
    arguments += ["--steps", 20, "--save-every", 11, "--sample-tokens", 5]
    script = example("finetune_lora", monkeypatch)
    assert "A sample:\n\nThen" in check_resumption(script, arguments, tmp_path, monkeypatch, capsys)


def test_the_pytorch_loop_learns_as_it_does_eagerly(tiny_gpt2, tmp_path, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    script, text, folder = example("finetune_in_pytorch", monkeypatch), tmp_path / "text", tmp_path
    text.write_text(TEXT, "utf-8-sig")
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2[0], **no_dropout).save_pretrained(
        folder
    )
    shutil.copy(tiny_gpt2[0] / "tokenizer.json", folder)
    arguments = [text, "--model", folder, "--length", 12, "--lr", 0.01, "--steps", 12]
    ids, losses = (
        torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)]),
        [],
    )
    runs = {"compiled": [], "eager": ["--eager"], "recomputing": ["--gradient-checkpointing"]}
    for name, flags in runs.items():
        script.main([*map(str, arguments), "--out", str(folder / name), *flags])
        tuned = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        losses.append(tuned(ids[:, :16], labels=ids[:, :16]).loss.item())
    assert losses == pytest.approx([losses[1]] * 3, rel=1e-3)
    assert losses[0] < 0.9 * tiny_gpt2[1](ids[:, :16], labels=ids[:, :16]).loss.item()
    for length, message in ((17, "model's 16 tokens"), (5000, "too few for --length 5000")):
        with pytest.raises(SystemExit, match=message):
            script.main([*map(str, arguments), "--length", str(length)])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_read_as_people_save_it(texts, tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text("\ufeff" + TEXT, encoding, newline=newline)
    assert texts.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [("one\ncafé\n", "cp1252", "line 2 has the byte 0xe9"), ("plain\n", "utf-16-le", "NUL")],
)
def test_an_unmarked_encoding_must_be_named(texts, tmp_path, text, encoding, message):
    path = tmp_path / "text.txt"
    path.write_text(text, encoding)
    with pytest.raises(ValueError, match=f"{message}.*--encoding"):
        texts.read_text(path)
    assert texts.read_text(path, encoding) == text
