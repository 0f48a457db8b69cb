"""Quantize a language model for an NPU that has only integers, and stream its answer from there.

python examples/npu_llm.py "Why is the sky blue?"
"""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    logging.disable(logging.WARNING)  # On import, torchao reports the GPU libraries that it lacks.

import torch
import transformers
from integer_npu import Npu
from llm import MODEL, encode, note
from torch import Tensor, nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import etbackend

QUESTIONS = (
    "How do bees make honey?",
    "Write a short letter to a friend who has moved to Lisbon.",
    "What is 17 times 23? Show the steps.",
    "Give me a recipe for lentil soup.",
    "Write a Python function that reverses a list.",
    "Who was Marie Curie, and what did she find?",
    "Tell a story about a fox in the snow.",
    "Name three rivers in Africa, and say where they end.",
)

Call = tuple[str, tuple[Tensor, Tensor]]


class Decoder(nn.Module):
    """Takes tokens and their positions, and scores what follows each."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, 1, context)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.cached(input_ids=tokens, cache_position=positions)


def prefills(tokens: Sequence[int], chunk: int) -> Iterator[Call]:
    """The padding is hidden by the causal mask, until later tokens overwrite it in the cache."""
    padded = torch.tensor([*tokens, *[tokens[-1]] * (-len(tokens) % chunk)])
    for positions in torch.arange(len(padded)).split(chunk):
        yield "prefill", (padded[None, positions], positions)


def decode(token: int, position: int) -> Call:
    return "decode", (torch.tensor([[token]]), torch.tensor([position]))


def sequence(tokens: Sequence[int], chunk: int, decoded: int = 8) -> list[Call]:
    """Return the calls for a text. The methods have the same scales, so a few decodes will do."""
    start = max(len(tokens) - decoded, 1)
    steps = (decode(tokens[position], position) for position in range(start, len(tokens)))
    return [*prefills(tokens[:start], chunk), *steps]


def conversations(model: Any, tokenizer: Any, context: int) -> Iterator[list[int]]:
    """Yield questions with the float model's answers, each of which fills the cache."""
    for question in QUESTIONS:
        prompt = torch.tensor([encode(tokenizer, question)[: context - 1]])
        length = {"min_length": context, "max_length": context, "max_new_tokens": None}
        yield model.generate(prompt, do_sample=False, **length)[0].tolist()


def export(
    model: Any, texts: Sequence[Sequence[int]], context: int, chunk: int, path: Path
) -> None:
    if context % chunk:
        raise ValueError("A padded chunk must fit in the cache. Give a --chunk that divides it.")
    sequences = [sequence(tokens, chunk) for tokens in texts]
    examples, decoder = dict(sequences[0]), Decoder(model, context).eval()
    methods = dict.fromkeys(examples, decoder)
    programs = etbackend.quantize(methods, examples, Npu(), calibration=sequences)
    note(etbackend.diagnostics.accuracy_of(programs["decode"]).summary())
    ends = model.generation_config.eos_token_id
    metadata = {
        "get_eos_ids": ends if isinstance(ends, list) else [ends],
        "get_max_context_len": context,
        "get_chunk_len": chunk,
    }
    partitioner = etbackend.AutoTagPartitioner(Npu())
    lowered = etbackend.lower(programs, partitioner=partitioner, constant_methods=metadata)
    etbackend.save(lowered, path)


def generate(program: Any, prompt: Sequence[int], most: int) -> Iterator[int]:
    """Yield the likeliest next token, until the model ends its answer or its cache is full."""
    context, chunk = program["get_max_context_len"](), program["get_chunk_len"]()
    if not 0 < len(prompt) <= context:
        raise ValueError(f"The prompt has {len(prompt)} tokens, and may have 1 to {context}.")
    for method, args in prefills(prompt, chunk):
        logits = program[method](*args)[0, (len(prompt) - 1) % chunk]
    for position in range(len(prompt), len(prompt) + most):
        if (token := int(logits.argmax())) in program["get_eos_ids"]():
            return
        yield token
        if position == context:
            return
        method, args = decode(token, position)
        logits = program[method](*args)[0, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--context", type=int, default=96, help="the tokens that the cache holds")
    parser.add_argument("--chunk", type=int, default=16, help="the tokens in one prefill")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("-o", "--output", type=Path, default=Path("npu_llm.pte"))
    parser.add_argument("--reuse", action="store_true", help="run the file that is already there")
    options = parser.parse_args()
    if not 1 < options.chunk < options.context:
        parser.error("--chunk must be at least 2, and less than --context")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        if not options.reuse:
            note(f"Quantizing {options.model}. Next time, --reuse skips this")
            kind = transformers.AutoModelForCausalLM
            model = kind.from_pretrained(options.model, dtype=torch.float32).eval()
            texts = list(conversations(model, tokenizer, options.context))
            export(model, texts, options.context, options.chunk, options.output)
        etbackend.runtime.register(Npu())
        program = etbackend.runtime.load(options.output)
        streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
        text = encode(tokenizer, options.prompt)
        for token in generate(program, tuple(text), options.tokens):
            streamer.put(torch.tensor([token]))
            text.append(token)
        streamer.end()
        if len(text) > (context := program["get_max_context_len"]()):
            note(
                f"The cache of {context} tokens is full. For more, quantize with a longer --context"
            )
    except (etbackend.EtBackendError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
