"""A decoder with a KV cache, as a prefill and a decode method over one set of weights."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from etbackend.partitioners import SamplePartitioner
from torch import Tensor, nn
from torch.nn import functional as F

import etbackend
from etbackend.sample import SampleBackend

VOCABULARY, WIDTH, HEADS, CONTEXT = 512, 128, 4, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.keys = torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS)
        self.values = torch.zeros(1, HEADS, CONTEXT, WIDTH // HEADS)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        self.keys[:, :, positions] = heads[1]
        self.values[:, :, positions] = heads[2]
        visible = torch.arange(CONTEXT) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(heads[0] * 8, self.keys, self.values, visible)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight
        nn.init.normal_(self.places.weight, std=0.05)
        self.length = torch.zeros(1, dtype=torch.int64)

    def prefill(self, prompt: Tensor) -> Tensor:
        return self._advance(prompt, torch.arange(prompt.shape[1]))

    def decode(self, token: Tensor) -> Tensor:
        return self._advance(token, self.length)

    def _advance(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places(positions)
        for layer in self.layers:
            x = layer(x, positions)
        self.length = positions[-1:] + 1
        return self.head(x[:, -1])


def generate(
    prefill: Callable[..., Tensor], decode: Callable[..., Tensor], prompt: Tensor
) -> list[int]:
    tokens = [int(prefill(prompt).argmax())]
    while len(tokens) < 20:
        tokens.append(int(decode(torch.tensor([tokens[-1:]])).argmax()))
    return tokens


def main() -> None:
    torch.manual_seed(0)
    model, prompt = Decoder().eval(), torch.randint(VOCABULARY, (1, 7))
    lowered = etbackend.lower(
        model,
        {"prefill": (prompt[:, :4],), "decode": (prompt[:, :1],)},
        SamplePartitioner(),
        dynamic_shapes={"prefill": ({1: torch.export.Dim("prompt", min=2, max=32)},)},
    )
    etbackend.runtime.register(SampleBackend())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "decoder.pte"
        etbackend.save(lowered, path)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        print(f"The file is {path.stat().st_size / weights:.2f} times the weights")
        program = etbackend.runtime.load(path)
        got = generate(program["prefill"], program["decode"], prompt)
    with torch.no_grad():
        want = generate(model.prefill, model.decode, prompt)
    print(f"ExecuTorch: {got}\nPyTorch:    {want}")
    raise SystemExit(got != want)


if __name__ == "__main__":
    main()
