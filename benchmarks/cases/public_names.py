"""Each public function, layer and optimiser, as hotgrad spells it and as PyTorch does.

The functions are those of `ops.py` and the ones below, which are written in the same way.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from .operands import wanted_by
from .ops import OPS


class Function(NamedTuple):
    hotgrad: Callable
    torch: Callable
    random: bool = False

    @property
    def operands(self):
        return wanted_by(self.hotgrad)


class Layer(NamedTuple):
    operands: list
    arguments: Callable  # of the library's `nn` and the size
    options: dict
    random: bool


FUNCTIONS = {name: Function(x["hotgrad"], x["torch"], x["random"]) for name, x in OPS.items()}
LAYERS = {}


def function(name, ours, theirs=None, random=False):
    FUNCTIONS[name] = Function(ours, theirs or ours, random)


def alike(names, operands, *arguments, torch="{}"):
    """Functions that both libraries call in the same way. `torch` is where PyTorch has each."""

    def spelling(path):
        find = attrgetter(path)

        def call(m, *given):
            return find(m)(*given, *arguments)

        call.operands = operands.split()
        return call

    for name in names.split():
        function(name, spelling(name), spelling(torch.format(name)))


def layer(names, operands, arguments=lambda nn, n: (), random=False, **options):
    for name in names.split():
        LAYERS[f"nn.{name}"] = Layer(operands.split(), arguments, options, random)


FUNCTIONAL = "nn.functional.{}"

# Elementwise
alike("asinh cosh sinh isinf zeros_like special.erfc special.ndtr special.log_ndtr", "x")
alike("acos atanh tan special.erfinv special.logit", "chances")
alike("acosh", "above_one")
alike("special.digamma", "positive")
alike("special.lgamma", "positive", torch="lgamma")
alike("atan2", "x y")
alike("floor_divide remainder special.xlogy", "x positive")
alike("elu hardswish mish relu6", "x", torch=FUNCTIONAL)
alike("bias_add", "x row", torch="add")
alike("broadcast_mul", "x row", torch="mul")
function("add_n", lambda m, x, y, chances: m.add_n([x, y, chances]), lambda m, x, y, z: x + y + z)
function("astype", lambda m, p: m.astype(p, "float32"), lambda m, p: p.float())

# Creation
function("zeros", lambda m, n: m.zeros(n.shape))
function("ones", lambda m, n: m.ones(n.shape))
function("full", lambda m, n: m.full(n.shape, 2.5))
function(
    "random.randint",
    lambda m, n: m.random.randint(n.shape, high=1000),
    lambda m, n: m.randint(1000, n.shape),
    random=True,
)
function(
    "random.bernoulli",
    lambda m, n: m.random.bernoulli(n.shape, p=0.3),
    lambda m, n: m.empty(n.shape, dtype=m.bool).bernoulli_(0.3),
    random=True,
)
function(
    "random.permutation",
    lambda m, n: m.random.permutation(n.rows * n.columns),
    lambda m, n: m.randperm(n.rows * n.columns),
    random=True,
)
function(
    "random.categorical",
    lambda m, targets: m.random.categorical(targets),
    lambda m, targets: m.multinomial(targets.softmax(1), 1)[:, 0],
    random=True,
)

# Speech. PyTorch's gradient of the loss is right only after a log_softmax.
function(
    "ctc_loss",
    lambda m, sequences, transcripts, frames: m.ctc_loss(
        m.log_softmax(sequences), transcripts, frames, frames // 4
    ),
    lambda m, x, transcripts, frames: m.nn.functional.ctc_loss(
        x.log_softmax(-1).transpose(0, 1), transcripts, frames, frames // 4
    ),
)
function(
    "spectrogram",
    lambda m, x: m.spectrogram(x, 48, 20),
    lambda m, x: m.stft(x, 48, 20, window=m.hann_window(48), return_complex=True).abs() ** 2,
)

# Reductions, scans and sorting
alike("prod", "near_one")
alike("cumprod", "near_one", 1)
alike("logsumexp", "x", 0)
alike("cumulative_sum", "column", 0, torch="cumsum")
alike("cumsum", "x", 1)
alike("nan_to_num", "x")
function("median", lambda m, distinct: m.median(distinct, 1), lambda m, x: x.median(1).values)
alike("diff", "x")
alike("argsort", "distinct")
alike("cosine_similarity", "x y")
function("normalize", lambda m, x: m.normalize(x), lambda m, x: m.nn.functional.normalize(x))
function("prod_underflowing", lambda m, chances: m.prod(chances, 1))
function("sort", lambda m, distinct: m.sort(distinct), lambda m, x: x.sort().values)
alike("top_k", "distinct", 5, torch="topk")
function(
    "segment_sum",
    lambda m, x, rows: m.segment_sum(x, rows, len(x)),
    lambda m, x, rows: m.zeros(x.shape).index_add_(0, rows, x),
)
function(
    "segment_max",
    lambda m, distinct, rows: m.segment_max(distinct, rows % 9, 9),
    lambda m, x, rows: m.full((9, x.shape[1]), -m.inf).scatter_reduce(
        0, (rows % 9)[:, None].expand_as(x), x, "amax"
    ),
)

# Shapes
alike("diag", "row")
alike("trace linalg.diagonal squeeze", "x")
alike("atleast_2d", "row")
alike("flip", "x", (1,))
alike("moveaxis swapaxes", "images", 1, 3)
alike("reshape", "x", (-1,))
alike("permute_dims", "images", (0, 2, 3, 1), torch="permute")
alike("expand_dims", "x", 1, torch="unsqueeze")
alike("array_split", "x", 4, torch="tensor_split")
alike("split", "x", [5, 20], 1, torch="tensor_split")
alike("unstack", "images", torch="unbind")
alike("stop_gradient", "x", torch="detach")
function("broadcast_to", lambda m, row, n: m.broadcast_to(row, n.shape))
function("hstack", lambda m, x, y: m.hstack([x, y]))
function("vstack", lambda m, x, y: m.vstack([x, y]))
function("dynamic_slice", lambda m, x: m.dynamic_slice(x, 3, 30), lambda m, x: x.narrow(0, 3, 30))

# Products and linear algebra
alike("outer", "column row")
alike("linalg.vecdot", "x y")
function("linalg.cross", lambda m, triples: m.linalg.cross(triples[1:], triples[:-1]))
function("matmul", lambda m, x, y: m.matmul(x, y[:29].T))
function("matmul_vector", lambda m, x, row: x @ row)
function("tensordot", lambda m, images: m.tensordot(images, images[0], 3))
function("einsum", lambda m, queries, keys: m.einsum("bhqd,bhkd->bhqk", queries, keys))
function(
    "grouped_matmul",
    lambda m, x, experts, ends: m.grouped_matmul(x, experts, ends),
    lambda m, x, experts, ends: m.cat(
        [a @ b for a, b in zip(x.tensor_split(ends[:-1]), experts, strict=True)]
    ),
)
alike("linalg.solve", "square sides")
alike("linalg.inv linalg.det linalg.svdvals linalg.pinv linalg.matrix_rank", "square")
alike("linalg.cholesky linalg.eigvalsh", "symmetric")
alike("linalg.matrix_power", "square", 5)
alike("linalg.vector_norm linalg.matrix_norm", "x")
function(
    "linalg.solve_triangular",
    lambda m, symmetric, sides: m.linalg.solve_triangular(symmetric, sides),
    lambda m, symmetric, sides: m.linalg.solve_triangular(symmetric, sides, upper=True),
)
function("linalg.slogdet", lambda m, square: m.linalg.slogdet(2 * square)[1])
# The signs of these vectors are arbitrary.
function("linalg.eigh", lambda m, symmetric: m.linalg.eigh(symmetric)[1] ** 2)
function("linalg.qr", lambda m, square: m.linalg.qr(square)[0] ** 2)
function("linalg.svd", lambda m, square: m.linalg.svd(square, full_matrices=False)[0] ** 2)

# Parts of networks
alike("attention", "queries keys values", torch="nn.functional.scaled_dot_product_attention")
alike("softmax_cross_entropy", "x labels", torch="nn.functional.cross_entropy")
alike("binary_cross_entropy", "chances targets", torch=FUNCTIONAL)
function(
    "linear_cross_entropy",
    lambda m, x, y, rows: m.linear_cross_entropy(x[:, :29], y[:, :29], rows),
    lambda m, x, y, rows: m.nn.functional.cross_entropy(x[:, :29] @ y[:, :29].T, rows),
)


def rope_in_torch(m, x):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = m.arange(length)[:, None] * 1e4 ** -(m.arange(half) / half)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return m.cat([a * cos - b * sin, b * cos + a * sin], -1)


function("rope", lambda m, queries: m.rope(queries, m.arange(queries.shape[2])), rope_in_torch)

layer("ELU GELU Hardswish LeakyReLU Mish PReLU ReLU ReLU6 SiLU Sigmoid Softplus Tanh", "x")
layer("Softmax LogSoftmax", "images", dim=1)
layer("Identity Flatten", "images")
layer("Dropout Dropout2d", "images", random=True, p=0.2)
layer("Linear", "x", lambda nn, n: (n.columns, n.order))
layer("Embedding", "rows", lambda nn, n: n.shape)
layer("EmbeddingBag", "bags", lambda nn, n: n.shape)
for axes, operand in enumerate(["signals", "images", "volumes"], start=1):
    channels = attrgetter("images" if axes < 3 else "volumes")
    layer(f"Conv{axes}d", operand, lambda nn, n, of=channels: (of(n)[1], 22, 3), padding=1)
for axes, operand in enumerate(["signals", "images"], start=1):
    layer(f"ConvTranspose{axes}d", operand, lambda nn, n: (n.channels, 10, 3), stride=2)
    layer(f"MaxPool{axes}d AvgPool{axes}d", operand, kernel_size=3, stride=2)
    layer(f"BatchNorm{axes}d", operand, lambda nn, n: (n.channels,))
layer("AdaptiveAvgPool2d", "images", output_size=5)
layer("AdaptiveAvgPool1d", "signals", output_size=5)
layer("GLU", "sequences")
layer("GRUCell LSTMCell", "x", lambda nn, n: (n.columns, n.order))
layer("Upsample", "images", scale_factor=2)
layer("InstanceNorm2d", "images", lambda nn, n: (n.channels,))
layer("GroupNorm", "images", lambda nn, n: (2, n.channels))
layer("LayerNorm RMSNorm", "x", lambda nn, n: (n.columns,))
layer("CosineSimilarity", "sequences memory")
layer("L1Loss MSELoss HuberLoss SmoothL1Loss", "x y")
layer("BCELoss", "chances targets")
layer("BCEWithLogitsLoss", "x targets")
layer("NLLLoss CrossEntropyLoss", "x labels")
layer("KLDivLoss", "x targets", reduction="batchmean")
layer("GRU LSTM RNN", "sequences", lambda nn, n: (n.features, n.features // 3), batch_first=True)
layer(
    "MultiheadAttention", "sequences memory memory", lambda nn, n: (n.features, 3), batch_first=True
)

BLOCK = {"nhead": 3, "dim_feedforward": 100, "dropout": 0.0, "activation": "gelu"}
for kind, operands in [("Encoder", "sequences"), ("Decoder", "sequences memory")]:
    block = f"Transformer{kind}Layer"
    layer(block, operands, lambda nn, n: (n.features,), batch_first=True, **BLOCK)

# The options of each optimiser, in both libraries.
OPTIMIZERS = {
    "optim.SGD": {"lr": 0.1, "momentum": 0.9},
    "optim.Adam": {"lr": 0.1},
    "optim.AdamW": {"lr": 0.1},
    "optim.RMSprop": {"lr": 0.01},
    "optim.LBFGS": {"max_iter": 4},
    "optim.EMA": {"decay": 0.9},
    "optim.clip_by_global_norm": {},
}

# Their results have no gradient, or a gradient of zero.
FORWARD_ONLY = """
    sign floor ceil round floor_divide isnan isfinite isinf ones_like zeros_like full_like equal
    not_equal less less_equal greater greater_equal astype_int32 argmax argmax_axis0 argmax_axis1
    argmin argmin_axis0 argmin_axis1 argsort stop_gradient linalg.matrix_rank
""".split()

# They read values in Python, so their traced time is their eager time.
UNTRACEABLE = ["index_by_mask", "optim.LBFGS"]

# Why each of the other public names has no row.
UNTIMED = {
    "its layer is timed": """
        adaptive_avg_pool2d avg_pool1d avg_pool2d batch_norm conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d embedding embedding_bag group_norm interpolate kl_div l1_loss layer_norm
        linear max_pool1d max_pool2d nll_loss rms_norm
    """,
    "its function is timed": "nn.CTCLoss",
    "it is another name for a function that is timed": """
        linalg.matmul linalg.matrix_transpose linalg.outer linalg.tensordot linalg.trace
    """,
    "it holds or calls other layers": """
        nn.Module nn.ModuleDict nn.ModuleList nn.Sequential nn.TransformerDecoder
        nn.TransformerEncoder
    """,
    "its time is that of the function that it is given": """
        GradientTape check_gradients checkpoint cond custom_gradient export_onnx function grad
        hessian hvp jacfwd jacobian jacrev jvp numerical_gradient register_op scan value_and_grad
        vjp vmap while_loop optim.Optimizer
    """,
    "it brings data in or out": "Tensor Variable asarray from_dlpack identity_n load save tensor",
    "it computes one number in Python": """
        optim.cosine_decay optim.one_cycle optim.step_decay optim.warmup optim.ReduceLROnPlateau
    """,
    "it is a setting, a constant or a report": """
        NOT_DIFFERENTIABLE autocast detect_anomaly device empty_cache get_config get_num_threads
        memory_stats profile register_structure set_convolution set_default_dtype set_num_threads
        show_config random.get_state random.seed random.set_state float32 float64 int32 int64
        uint8
    """,
}
