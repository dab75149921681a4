"""Models from `transformers` train on the back end as they do in eager PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch_steps import check_training, compiled  # noqa: E402

from hotgrad.torch import explain  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}


def padded_text(length):
    ids = torch.randint(1, 50, (3, length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 :] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}


def images(count):
    pixels = torch.randn(count, 3, 16, 16, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.randint(0, 2, (count,))}


MODELS = {
    "BertForMaskedLM": SMALL | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 4}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0),
    "LlamaForCausalLM": SMALL | {"num_key_value_heads": 2},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    | {"num_heads": 4, "dropout_rate": 0, "decoder_start_token_id": 0},
    "ViTForImageClassification": SMALL | {"image_size": 16, "patch_size": 4},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16]}
    | {"depths": [1, 1], "layer_type": "basic"},
}
ARITHMETIC = {"linear", "addmm", "matmul", "conv2d", "scaled_dot_product_attention", "layer_norm"}
# These compute their norms, their softmax or their loss in float32, whatever the model's dtype.
PARTLY_FLOAT32 = "GPT2", "Llama", "T5"


def arithmetic_in_pytorch(model, batch):
    """Of a forward and a backward pass, by PyTorch's own count."""
    with torch.profiler.profile(with_flops=True) as profile:
        model(**batch).loss.backward()
    return sum(event.flops for event in profile.events())


@pytest.mark.parametrize("name", MODELS)
def test_ten_steps_on_batches_of_changing_sizes(name):
    torch.manual_seed(0)
    kind, make_batch = getattr(transformers, name), images if "Image" in name else padded_text
    model = kind(kind.config_class(vocab_size=50, **MODELS[name])).double()
    batches = [make_batch(size) for size in (8, 11, 8, 5, 13, 11, 9, 5, 17, 8)]
    precision = torch.float32 if name.startswith(PARTLY_FLOAT32) else torch.float64
    ours = check_training(model, batches, lambda model, batch: model(**batch).loss, precision)
    assert arithmetic_in_pytorch(ours, batches[0]) < 0.05 * arithmetic_in_pytorch(model, batches[0])
    explanation = explain(model, **batches[0])
    assert ARITHMETIC & explanation.on_hotgrad.keys()
    assert not ARITHMETIC & explanation.in_pytorch.keys()


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("options", [{"batch_first": True}, {"bidirectional": True, "bias": False}])
def test_recurrent_layers(kind, options):
    torch.manual_seed(0)
    layer = getattr(torch.nn, kind)(5, 7, num_layers=2, **options).double()
    batches = [torch.randn(size, 4, 5).double() for size in (3, 6, 3)]

    def loss_of(layer, x):
        outputs, state = layer(x)
        return outputs.sin().sum() + state[1].sum()

    with torch._dynamo.config.patch(allow_rnn=True):
        check_training(layer, batches, loss_of)
        assert kind.lower() in explain(layer, batches[0]).on_hotgrad


@pytest.mark.parametrize("how", ["autocast", "weights"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ResNetForImageClassification"])
def test_bfloat16_is_as_near_to_float64_as_pytorch_s(name, how):
    torch.manual_seed(0)
    kind, make_batch = getattr(transformers, name), images if "Image" in name else padded_text
    model, batch = kind(kind.config_class(vocab_size=50, **MODELS[name])).bfloat16(), make_batch(16)
    dtype = torch.bfloat16 if how == "weights" else torch.float32

    def gradients(dtype, wrap=lambda model: model):
        twin = copy.deepcopy(model).to(dtype)
        given = {
            k: x.bfloat16().to(dtype) if x.is_floating_point() else x for k, x in batch.items()
        }
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            outputs = wrap(twin)(**given)
            reports.append(explain(twin, **given) if wrap is compiled else None)
        outputs.loss.backward()
        return outputs.logits.dtype, torch.cat([x.grad.flatten() for x in twin.parameters()])

    reports = []
    (our_dtype, ours), (their_dtype, theirs) = gradients(dtype, compiled), gradients(dtype)
    _, exact = gradients(torch.float64)
    assert (our_dtype, ours.dtype) == (their_dtype, theirs.dtype) == (torch.bfloat16, dtype)
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert not ARITHMETIC & reports[0].in_pytorch.keys()
