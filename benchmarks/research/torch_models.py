"""The six research models again, in PyTorch. Each returns a function that takes one step."""

import torch
from torch import nn
from torch.nn import functional


def lenet():
    layers = []
    for before, after in ((1, 20), (20, 50)):
        layers += [nn.Conv2d(before, after, 5), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 256), nn.ReLU(), nn.Linear(256, 10))
    return _classifier(net, _images(1, 28))


class _Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(_normed(before, after, stride), nn.ReLU(), _normed(after, after))
        self.shortcut = nn.Conv2d(before, after, 1, 2, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x):
        return functional.relu(self.body(x) + self.shortcut(x))


def _normed(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(_normed(3, 16), nn.ReLU(), *map(_Residual, widths, widths[1:]), *head)
    return _classifier(net, _images(3, 32), lambda weights: torch.optim.SGD(weights, 0.01, 0.9))


def vae():
    down, up = [], []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        down += [nn.Conv2d(before, after, 4, 2, 1), nn.ReLU()]
        up = [nn.ReLU(), nn.ConvTranspose2d(after, before, 4, 2, 1), *up]
    encode = nn.Sequential(*down, nn.Flatten(), nn.Linear(2048, 128))
    decode = nn.Sequential(nn.Linear(64, 2048), nn.Unflatten(1, (128, 4, 4)), *up)
    both, x = nn.ModuleList([encode, decode]).to(memory_format=torch.channels_last), _images(3, 32)

    def loss():
        mean, log_variance = encode(x).chunk(2, 1)
        logits = decode(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        errors = functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return (errors + (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2) / len(x)

    return _step(_adam(both.parameters()), loss)


def lstm_lm():
    parts = [nn.Embedding(10_000, 200), nn.LSTM(200, 200, 2), nn.Linear(200, 10_000)]
    (embed, lstm, project), weights = parts, list(nn.ModuleList(parts).parameters())
    x, y = torch.randint(10_000, (20, 20)), torch.randint(10_000, (400,))
    optimizer = torch.optim.SGD(weights, 1.0)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(weights, 5) and None)
    return _step(
        optimizer, lambda: functional.cross_entropy(project(lstm(embed(x))[0]).flatten(0, 1), y)
    )


class _Pick(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.forward = pick


def lstm_classifier():
    lstm, last = nn.LSTM(128, 128, batch_first=True), _Pick(lambda found: found[1][0][0])
    net = nn.Sequential(nn.Embedding(2000, 128), lstm, last, nn.Linear(128, 10))
    return _classifier(net, torch.randint(2000, (64, 80)))


def bert():
    layers = [nn.TransformerEncoderLayer(128, 2, 512, 0.1, "gelu", batch_first=True) for _ in "ab"]
    for layer in layers:
        layer.dropout = nn.Identity()  # BERT drops nothing inside its feed-forward block.
    embed = nn.Embedding(2000, 128), nn.LayerNorm(128), nn.Dropout(0.1)
    net = nn.Sequential(*embed, *layers, _Pick(lambda rows: rows[:, 0]), nn.Linear(128, 10))
    return _classifier(net, torch.randint(2000, (32, 128)))


def _images(channels, size):
    return torch.rand(64, channels, size, size).contiguous(memory_format=torch.channels_last)


def _adam(weights):
    return torch.optim.Adam(weights, fused=True)


def _classifier(net, x, optimizer=_adam):
    net, y = net.to(memory_format=torch.channels_last), torch.randint(10, (len(x),))
    return _step(optimizer(net.parameters()), lambda: functional.cross_entropy(net(x), y))


def _step(optimizer, loss):
    def step():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()

    return step
