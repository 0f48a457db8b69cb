"""Random models in which tensors are shared, tied, viewed, mutated and read inside branches."""

import random

import torch
from torch import nn
from torch.nn import functional as F

REFUSABLE = ("sin", "cos", "cat", "mul.Tensor", "tanh", "split_with_sizes", "view", "addmm", "sum")

# Every value is 4 by 4, so that any step can read any other.
PURE = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: (a * b).tanh(),
    "scale": lambda a, b: a * 0.5 - 1,
    "sin": lambda a, b: a.sin(),
    "cos": lambda a, b: a.cos(),
    "linear": lambda a, b: F.linear(a, b).tanh(),
    "matmul": lambda a, b: (a @ b).tanh(),
    "cat": lambda a, b: torch.cat([a, b])[2:6],
    "split": lambda a, b: torch.cat(a.split(2)[::-1]) + b,
    "transpose": lambda a, b: a.t() + 0,
    "clone": lambda a, b: a.clone(),
    "view": lambda a, b: a.reshape(16).clone().view(4, 4),
    "cond": lambda a, b: torch.cond(
        a.sum() > 0.123, lambda u, v: (u * v).sin() + v, lambda u, v: u - 1, _separate(a, b)
    ),
}
KINDS = ("parameter", "buffer", "unsaved", "plain", "listed", "tied", "transposed", "window")


def _separate(a, b):
    """`cond` wants operands that do not alias, and branches that agree on strides."""
    return a.clone(memory_format=torch.contiguous_format), b.contiguous()


class RandomModel(nn.Module):
    """The same seed gives the same model. `everywhere` leaves out what only `lower` can do."""

    def __init__(self, seed, everywhere):
        super().__init__()
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

        def tensor(*shape):
            return torch.randn(shape or (4, 4), generator=generator)

        self.listed, self.weights, self.states = [], [], []
        for number in range(rng.randint(1, 4)):
            self._add_weight(f"w{number}", rng.choice(KINDS), tensor)
        for number in range(rng.choice([0, 0, 1, 2, 3])):
            start = tensor() if rng.random() < 0.6 else torch.zeros(4, 4)
            is_buffer = everywhere or rng.random() < 0.6
            held = nn.Buffer(start, persistent=rng.random() < 0.5) if is_buffer else start
            setattr(self, f"s{number}", held)
            self.states.append(f"s{number}")

        count, self.steps = 2 + len(self.weights), []
        writes = ["add_", "copy_"] if everywhere else ["add_", "copy_", "move", "rebind"]
        for _ in range(rng.randint(2, 12)):
            operands = rng.randrange(max(0, count - 3), count), rng.randrange(count)
            if self.states and rng.random() < 0.4:
                kind, state = rng.choice([*writes, "read"]), rng.choice(self.states)
                self.steps.append((kind, operands[0], (state, rng.choice(self.states))))
            else:
                weights = [0.3 if name == "cond" else 1 for name in PURE]
                kind = rng.choices(list(PURE), weights)[0]
                self.steps.append((kind, *rng.sample(operands, 2)))
            count += 1
        self.returned = [count - 1, *(rng.randrange(count) for _ in range(rng.randint(0, 2)))]
        self.exclude = rng.sample(REFUSABLE, rng.randint(0, 4))
        self.own_state = rng.random() < 0.5
        self.calls = [(tensor(), tensor()) for _ in range(3)]

    def _add_weight(self, name, kind, tensor):
        if kind == "listed":
            self.listed.append(tensor())
            self.weights.append(len(self.listed) - 1)
            return
        earlier = [self._weight(key) for key in self.weights]
        makers = {
            "parameter": lambda: nn.Parameter(tensor()),
            "buffer": lambda: nn.Buffer(tensor()),
            "unsaved": lambda: nn.Buffer(tensor(), persistent=False),
            "plain": tensor,
            "tied": lambda: earlier[-1] if earlier else tensor(),
            "transposed": lambda: nn.Buffer((earlier[-1] if earlier else tensor()).detach().t()),
            "window": lambda: tensor(6, 8)[1:5, ::2],
        }
        setattr(self, name, makers[kind]())
        self.weights.append(name)

    def _weight(self, key):
        return self.listed[key] if isinstance(key, int) else getattr(self, key)

    def forward(self, x, y):
        values = [x, *map(self._weight, self.weights), y]
        for kind, first, second in self.steps:
            if kind in PURE:
                values.append(PURE[kind](values[first], values[second]))
                continue
            name, other = second
            state, value = getattr(self, name), values[first]
            if kind == "add_":
                state.add_(value.tanh())
            elif kind == "copy_":
                state.copy_(value * 0.5)
            elif kind == "move" and name != other:
                state.copy_(getattr(self, other))
            elif kind == "rebind":
                setattr(self, name, getattr(self, other) * 0.5 + value.cos())
            values.append(state.clone() if kind == "read" else getattr(self, name) + value)
        return [values[index] for index in self.returned]
