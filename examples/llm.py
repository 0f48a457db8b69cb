"""Export a language model with four-bit weights to the sample backend, and stream its answer.

python examples/llm.py "Why is the sky blue?"
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    logging.disable(logging.WARNING)  # On import, torchao reports the GPU libraries that it lacks.

import torch
import transformers
from etbackend.partitioners import SamplePartitioner
from torch import Tensor, nn
from torchao import quantization as ao
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import etbackend
from etbackend.sample import SampleBackend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(nn.Module):
    """Takes tokens and their positions, as ExecuTorch's runner gives them, and scores the next."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, -1:])
        self.cached = TorchExportableModuleWithStaticCache(model, 1, context)
        self.context = context

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.cached(input_ids=tokens, cache_position=positions)

    def example(self) -> dict[str, Any]:
        length = torch.export.Dim("length", max=self.context - 1)
        args = torch.ones(1, 2, dtype=torch.long), torch.arange(2)
        return {"args": args, "dynamic_shapes": ({1: length}, {0: length})}


def quantized(name: str, context: int) -> Decoder:
    """Return the model with 4-bit weights in groups of 32, and 8-bit tokens for its layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    four_bits = torch.int4, ao.PerGroup(32)
    table = model.get_input_embeddings()  # In the head's form, so that a tied one is stored once.
    ao.quantize_(model, ao.IntxWeightOnlyConfig(*four_bits), lambda each, _: each is table)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(*four_bits))
    return Decoder(model, context)


def export(decoder: Decoder, path: Path) -> None:
    model, example = decoder.cached.model, decoder.example()
    ends = model.generation_config.eos_token_id
    metadata = {
        "get_bos_id": model.generation_config.bos_token_id or 0,
        "get_eos_ids": ends if isinstance(ends, list) else [ends],
        "get_vocab_size": model.config.vocab_size,
        "get_max_context_len": decoder.context,
        # TextLLMRunner takes a smaller one to mean a sliding window, and runs past the cache's end.
        "get_max_seq_len": decoder.context,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": False,
    }
    partitioner = SamplePartitioner(own_state=True)
    lowered = etbackend.lower(
        decoder, **example, partitioner=partitioner, constant_methods=metadata
    )
    etbackend.save(lowered, path)


def generate(program: Any, prompt: list[int], most: int) -> Iterator[int]:
    """Yield the likeliest next token, until the model ends its answer or its cache is full."""
    context = program["get_max_context_len"]()
    if len(prompt) > context:
        raise ValueError(f"The prompt has {len(prompt)} tokens. Give a --context of more.")
    ends, tokens, position = program["get_eos_ids"](), prompt, 0
    for _ in range(min(most, context + 1 - len(prompt))):
        for piece in torch.tensor(tokens).split(context - 1):
            logits = program(piece[None], torch.arange(position, position + len(piece)))
            position += len(piece)
        tokens = [int(logits[0, -1].argmax())]
        if tokens[0] in ends:
            return
        yield tokens[0]


def encode(tokenizer: Any, question: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(question)
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def answer(path: Path, name: str, question: str, most: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = encode(tokenizer, question)
    program, times = etbackend.runtime.load(path), []
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    for token in generate(program, prompt, most):
        times.append(time.perf_counter())
        streamer.put(torch.tensor([token]))
    streamer.end()
    if times[1:]:
        note(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second")


def note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--context", type=int, default=512, help="the tokens that the cache holds")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("-o", "--output", type=Path, default=Path("llm.pte"))
    parser.add_argument("--reuse", action="store_true", help="run the file that is already there")
    parser.add_argument("--python", action="store_true", help="use the slow Python runtime")
    options = parser.parse_args()
    if options.context < 4:
        parser.error("--context must be at least 4")
    try:
        etbackend.runtime.register(SampleBackend(), native=not options.python)
        if not options.reuse:
            note(f"Exporting {options.model}. Next time, --reuse skips this")
            export(quantized(options.model, options.context), options.output)
        note(f"{options.output} is {options.output.stat().st_size / 2**20:.1f} MiB")
        answer(options.output, options.model, options.prompt, options.tokens)
    except (etbackend.EtBackendError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
