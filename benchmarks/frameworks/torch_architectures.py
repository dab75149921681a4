"""Small PyTorch models as people write them, each with a construct that is hard for a backend.

An architecture gives a module, whose call gives the loss, and a function from the number of the
step to that call's arguments.
"""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

ARCHITECTURES = {}


class Architecture(NamedTuple):
    model: nn.Module
    arguments: object
    dynamic: bool | None = None  # for torch.compile


def architecture(make):
    ARCHITECTURES[make.__name__] = make
    return make


def _fixed(model, *arguments, dynamic=None):
    return Architecture(model, lambda _: arguments, dynamic)


class LanguageLoss(nn.Module):
    def __init__(self, kind, **settings):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(kind, vocab_size=2000, **settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


class Classifier(nn.Sequential):
    def forward(self, x, labels):
        return functional.cross_entropy(super().forward(x), labels)


def _ids(batch=8, length=64):
    return torch.randint(2000, (batch, length))


def _images(batch, side):
    return torch.randn(batch, 3, side, side), torch.randint(10, (batch,))


_DECODER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _DECODER | {"intermediate_size": 384, "num_key_value_heads": 2}


@architecture
def dynamic_llama():
    return _fixed(LanguageLoss("llama", **_LLAMA), _ids(), dynamic=True)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decode = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))

    def forward(self, x, noise, weight):
        mean, log_variance = self.encode(x).chunk(2, -1)
        logits = self.decode(mean + noise * torch.exp(0.5 * log_variance))
        misfit = functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return (misfit + weight * divergence) / len(x)


@architecture
def annealed_vae():
    x, noise = torch.rand(256, 784), torch.randn(256, 20)
    return Architecture(Autoencoder(), lambda step: (x, noise, 1 - 0.999 ** (step + 1)))


@architecture
def bloom():
    return _fixed(LanguageLoss("bloom", **_DECODER), _ids())


@architecture
def mamba():
    return _fixed(LanguageLoss("mamba", hidden_size=128, num_hidden_layers=2), _ids(8, 16))


@architecture
def checkpointed_llama():
    loss = LanguageLoss("llama", **_LLAMA)
    loss.model.activation_checkpointing_enable()
    return _fixed(loss, _ids())


def _same(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding="same"), nn.GroupNorm(8, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding="same"), nn.GroupNorm(8, outputs), nn.SiLU()),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.up = _same(3, 32), _same(32, 64), _same(96, 32)
        self.head = nn.Conv2d(32, 10, 1)

    def forward(self, images, labels):
        skip = self.top(images)
        x = self.bottom(functional.max_pool2d(skip, 2))
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        return functional.cross_entropy(self.head(self.up(torch.cat([x, skip], 1))), labels)


@architecture
def unet():
    return _fixed(UNet(), torch.randn(8, 3, 32, 32), torch.randint(10, (8, 32, 32)))


class Gan(nn.Module):
    """The generator's step."""

    def __init__(self):
        super().__init__()

        def up(inputs, outputs, *window):
            layer = nn.ConvTranspose2d(inputs, outputs, *window, bias=False)
            return layer, nn.BatchNorm2d(outputs), nn.ReLU(True)

        self.generate = nn.Sequential(
            *(*up(100, 128, 4, 1, 0), *up(128, 64, 4, 2, 1), *up(64, 32, 4, 2, 1)),
            *(nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()),
        )
        self.judge = nn.Sequential(
            *(nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2, True)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.LeakyReLU(0.2, True)),
            *(nn.Conv2d(64, 1, 8), nn.Sigmoid()),
        )

    def forward(self, noise):
        verdicts = self.judge(self.generate(noise)).view(-1)
        return functional.binary_cross_entropy(verdicts, torch.ones_like(verdicts))


@architecture
def dcgan():
    return _fixed(Gan(), torch.randn(32, 100, 1, 1))


@architecture
def mixtral():
    return _fixed(LanguageLoss("mixtral", **_LLAMA, num_local_experts=4), _ids())


class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(2000, 128), nn.LSTMCell(128, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, ids, labels):
        state = None
        for x in self.embed(ids).unbind(1):
            state = self.cell(x, state)
        return functional.cross_entropy(self.head(state[0]), labels)


@architecture
def lstm_cell():
    return _fixed(CellLoop(), _ids(32, 20), torch.randint(10, (32,)))


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x, source, target):
        degree = x.new_zeros(len(x)).scatter_add_(0, target, x.new_ones(len(target)))
        scale, x = degree.clamp(min=1).rsqrt(), self.linear(x)
        messages = x[source] * (scale[source] * scale[target])[:, None]
        return torch.zeros_like(x).index_add_(0, target, messages)


class GraphAttention(nn.Module):
    heads = 4

    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.query, self.key = (
            nn.Parameter(torch.randn(self.heads, outputs // self.heads) / 4) for _ in range(2)
        )

    def forward(self, x, source, target):
        x = self.linear(x).view(len(x), self.heads, -1)
        scores = (x * self.key).sum(-1)[source] + (x * self.query).sum(-1)[target]
        scores, index = functional.leaky_relu(scores, 0.2), target[:, None].expand_as(scores)
        peaks = x.new_zeros(x.shape[:2]).scatter_reduce_(
            0, index, scores.detach(), "amax", include_self=False
        )
        weights = (scores - peaks[target]).exp()
        weights = weights / x.new_zeros(x.shape[:2]).scatter_add_(0, index, weights)[target]
        messages = x.index_select(0, source) * weights[..., None]
        everywhere = target[:, None, None].expand_as(messages)
        return torch.zeros_like(x).scatter_add_(0, everywhere, messages).flatten(1)


class NodeClassifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(128, 64), layer(64, 16)

    def forward(self, x, edges, labels):
        x = self.second(functional.elu(self.first(x, *edges)), *edges)
        return functional.nll_loss(x.log_softmax(-1), labels)


def _graph(nodes=3000, edges=20_000):
    return torch.randn(nodes, 128), torch.randint(nodes, (2, edges)), torch.randint(16, (nodes,))


@architecture
def gcn():
    return _fixed(NodeClassifier(GraphConvolution), *_graph())


@architecture
def gat():
    return _fixed(NodeClassifier(GraphAttention), *_graph())


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(2000, 32, mode="sum") for _ in range(6))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(32 + 21, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, numbers, ids, offsets, clicks):
        dense = self.bottom(numbers)
        bags = [bag(own, offsets) for bag, own in zip(self.bags, ids, strict=True)]
        features = torch.stack([dense, *bags], 1)
        rows, columns = torch.tril_indices(7, 7, -1)
        pairs = torch.bmm(features, features.transpose(1, 2))[:, rows, columns]
        logits = self.top(torch.cat([dense, pairs], 1))
        return functional.binary_cross_entropy_with_logits(logits, clicks)


@architecture
def dlrm():
    counts = torch.randint(1, 20, (512,))
    ids, offsets = torch.randint(2000, (6, int(counts.sum()))), counts.cumsum(0) - counts
    return _fixed(Recommender(), torch.randn(512, 13), ids, offsets, torch.rand(512, 1).round())


def _normed(inputs, outputs, window, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return layer, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)


class Bottleneck(nn.Sequential):
    def __init__(self, inputs, outputs, stride):
        hidden = 6 * inputs
        expand, spatial = _normed(inputs, hidden, 1), _normed(hidden, hidden, 3, stride, hidden)
        super().__init__(*expand, *spatial, *_normed(hidden, outputs, 1)[:2])
        self.is_residual = inputs == outputs and stride == 1

    def forward(self, x):
        return x + super().forward(x) if self.is_residual else super().forward(x)


@architecture
def mobilenet_v2():
    blocks = (16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2)
    model = Classifier(
        *(*_normed(3, 16, 3, 2), *(Bottleneck(*block) for block in blocks)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return _fixed(model, *_images(16, 64))


class Critic(nn.Module):
    """The critic's step of WGAN-GP."""

    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(
            *(nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(2048, 1)),
        )

    def forward(self, real, fake, share):
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(self.score(mixed).sum(), mixed, create_graph=True)
        penalty = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        return self.score(fake).mean() - self.score(real).mean() + 10 * penalty


@architecture
def gradient_penalty():
    return _fixed(Critic(), *torch.randn(2, 32, 3, 32, 32), torch.rand(32, 1, 1, 1))


class ForceField(nn.Module):
    """Like SchNet, on every pair of a molecule's atoms. It fits energies and forces."""

    def __init__(self, width=64, blocks=3):
        super().__init__()

        def mlp(inputs, outputs):
            return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))

        self.embed, self.head = nn.Embedding(10, width), mlp(width, 1)
        self.filters = nn.ModuleList(mlp(32, width) for _ in range(blocks))
        self.updates = nn.ModuleList(mlp(width, width) for _ in range(blocks))
        self.register_buffer("centers", torch.linspace(0, 5, 32))

    def forward(self, elements, positions, energies, forces):
        offsets = positions[:, :, None] - positions[:, None]
        distances = (offsets.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        basis, x = torch.exp(-10 * (distances - self.centers) ** 2), self.embed(elements)
        for weigh, update in zip(self.filters, self.updates, strict=True):
            x = x + update((weigh(basis) * x[:, None]).mean(2))
        energy = self.head(x).sum((1, 2))
        (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return functional.mse_loss(energy, energies) + 10 * functional.mse_loss(-slopes, forces)


@architecture
def force_field():
    positions, forces = torch.randn(16, 21, 3, requires_grad=True), torch.randn(16, 21, 3)
    return _fixed(ForceField(), torch.randint(10, (16, 21)), positions, torch.randn(16), forces)
