"""How close a pretrained text encoder stays to float, as one delegate of an integer chip.

    python benchmarks/attention.py [names on Hugging Face]

It needs `pip install ai-edge-litert transformers`. The sentences are from Python's own reference.
"""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import etbackend
import etbackend.runtime
from etbackend.numerics import decibels
from etbackend.quantization import INT16, Scheme

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from integer_npu import Npu

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLES, TOKENS = 48, 32


class InterpolatingNpu(Npu):
    interpolates_tables = True


class Encoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModel.from_pretrained(name)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.net(input_ids=tokens, attention_mask=mask).last_hidden_state


def sentences(name: str) -> list[tuple[Tensor, Tensor]]:
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,150}\.", text)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    batch = tokenizer(found[: 2 * SAMPLES], return_tensors="pt", **options)
    return list(zip(batch.input_ids.split(1), batch.attention_mask.split(1), strict=True))


@torch.no_grad()
def measure(name: str, backend: etbackend.Backend, scheme: Scheme) -> dict[str, Any]:
    """Calibrate on half of the sentences, and compare the real tokens of the other half."""
    model, calls = Encoder(name).eval(), sentences(name)
    program = etbackend.quantize(model, calls[0], backend, calibration=calls[::2], prefer=scheme)
    lowered = etbackend.lower(program, partitioner=etbackend.AutoTagPartitioner(backend))
    etbackend.runtime.register(backend)
    on_chip, in_float = (
        torch.cat([run(tokens, mask)[mask.bool()] for tokens, mask in calls[1::2]])
        for run in (etbackend.runtime.load(lowered.to_executorch().buffer), model)
    )
    (report,) = etbackend.explain(lowered).methods
    return {"delegates": len(report.delegates), "dB": round(decibels(on_chip, in_float), 1)}


if __name__ == "__main__":
    from litert_backend import LiteRtBackend

    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[MINILM])
    for name in parser.parse_args().names:
        for backend in (Npu(), InterpolatingNpu(), LiteRtBackend()):
            print(name, backend.id, "in 16 bits", measure(name, backend, INT16), flush=True)
