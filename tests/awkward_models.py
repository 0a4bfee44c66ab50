"""Small models of the kinds that exporters get wrong: name -> (model, inputs, shapes, others)."""

import torch
import torch.nn.functional as F
from torch import nn

rand = torch.randn
PICTURES = {"x": ((1, 3, 16, 16), (2, 3, 32, 32), (4, 3, 64, 64))}


class Does(nn.Module):
    """`step(self, x, y)` as a model, with any layers that it needs."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step = step
        for name, layer in layers.items():
            if torch.is_tensor(layer):
                self.register_buffer(name, layer)
            else:
                setattr(self, name, layer)
        self.eval()

    def forward(self, x, y=None):
        return self.step(self, x, y)


def attention(m, x, y):
    q = m.table(x)[:, None]
    return F.scaled_dot_product_attention(q, q, q, y[:, None, None].bool())


def minus_a_billion(m, x, y):
    q = m.table(x)
    return (q @ q.mT / 4 + (1 - y[:, None].to(q.dtype)) * -1e9).softmax(-1) @ q


def texts(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(50, mask.shape), mask


def masked(step, *lengths):
    shapes = dict.fromkeys("xy", ((1, 2), (2, 9), (4, 24)))
    return Does(step, table=nn.Embedding(50, 16)), texts(9, 5), shapes, texts(*lengths)


def recurrent(kind):
    model = Does(lambda m, x, _: m.rnn(x)[0], rnn=kind(8, 16, batch_first=True))
    return model, (rand(2, 9, 8),), {"x": ((1, 2, 8), (2, 9, 8), (4, 30, 8))}, (rand(3, 17, 8),)


def warp(mode, padding):
    def call():
        return rand(2, 3, 10, 10), torch.rand(2, 7, 7, 2) * 2.4 - 1.2

    return Does(lambda _, x, y: F.grid_sample(x, y, mode, padding, False)), call(), None, call()


def plain(step, shapes=None, other=(2, 3, 32, 32), **layers):
    return Does(step, **layers), (rand(2, 3, 32, 32),), shapes, (rand(other),)


def either(m, x, _):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def conv():
    return nn.Conv2d(3, 8, 3)


RIGHT = {
    "attention with an empty row": lambda: masked(attention, 17, 0, 4),
    "a mask of -1e9": lambda: masked(minus_a_billion, 17, 2, 4),
    "LSTM": lambda: recurrent(nn.LSTM),
    "GRU": lambda: recurrent(nn.GRU),
    "bilinear warp": lambda: warp("bilinear", "border"),
    "bicubic warp": lambda: warp("bicubic", "zeros"),
    "a range of 1 to 2": lambda: plain(
        lambda m, x, _: m.conv(x).flatten(1),
        {"x": [(n, 3, 32, 32) for n in (1, 2, 2)]},
        (1, 3, 32, 32),
        conv=conv(),
    ),
    "any size": lambda: plain(lambda m, x, _: m.conv(x), PICTURES, (3, 3, 45, 23), conv=conv()),
    "a changed input": lambda: plain(lambda m, x, _: m.conv(x.mul_(2)), conv=conv()),
    "an output twice": lambda: plain(lambda _, x, y: (x.tanh(), x, x.tanh())),
    "torch.cond": lambda: (Does(either), (rand(2, 8) + 2,), None, (rand(2, 8) - 2,)),
}


def remember(m, x, _):
    m.last = m.last + x
    return m.last


REFUSED = {
    r"axis 3 of input 'x'.*holds at 16 to 40\.": lambda: plain(
        lambda _, x, y: x / 2 if x.shape[3] > 40 else x + 1, PICTURES
    ),
    r"axis 3 of input 'x'.*holds at 16, 24, 32, 40": lambda: plain(
        lambda _, x, y: F.pad(x, (0, 8 - x.shape[3] % 8)) if x.shape[3] % 8 else x, PICTURES
    ),
    r"axis 2 of input 'x'.*holds at 32\.": lambda: plain(
        lambda _, x, y: F.adaptive_avg_pool2d(x, 4), PICTURES
    ),
    r"keeps state between calls, in last": lambda: plain(remember, last=torch.zeros(2, 3, 32, 32)),
    r"keeps state between calls, in total": lambda: plain(
        lambda m, x, _: m.total.add_(x) * 2, total=torch.zeros(2, 3, 32, 32)
    ),
    r"awkward_models.py, line \d+.*x\.sum\(\) > 0.*torch\.where": lambda: plain(
        lambda _, x, y: x if x.sum() > 0 else -x
    ),
}
