"""Export a pretrained model to a .pte, run it in ExecuTorch, and say how far it is from PyTorch.

It runs in float on the sample backend, and then in integers on the simulated NPU beside this file.
"""

import argparse
import logging
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLES, TOKENS = 40, 32
START = time.monotonic()


def step(text: str) -> None:
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


def load_model(name: str) -> tuple[Any, dict[str, Any]]:
    """Return a Hugging Face text or vision model, and example keyword inputs for it."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    saved_as = "".join(config.architectures or ())
    kind, extra = transformers.AutoModel, {}
    if saved_as.endswith(("LMHeadModel", "ForCausalLM")):
        kind, extra = transformers.AutoModelForCausalLM, {"use_cache": False}
    elif saved_as.endswith("ForImageClassification"):
        kind = transformers.AutoModelForImageClassification
    elif config.is_encoder_decoder:
        kind = transformers.AutoModelForTextEncoding
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    tokens = torch.randint(1000, 5000, (1, 64))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **extra}


def typical_inputs(name: str, example: dict[str, Any]) -> list[dict[str, Any]]:
    """Return sentences from Python's reference, or for a vision model blurred noise."""
    import torch
    import transformers

    if "pixel_values" in example:
        images = torch.nn.functional.interpolate(
            torch.randn(SAMPLES, 3, 14, 14), 224, mode="bicubic"
        )
        return [{"pixel_values": image} for image in images.split(1)]
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,150}\.", text)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    encoded = (tokenizer(each, return_tensors="pt", **options) for each in sentences[:SAMPLES])
    return [example | {key: each[key] for key in each if key in example} for each in encoded]


def in_integers(model: Any, samples: list[dict[str, Any]]) -> None:
    """Quantize with the default options, and try the result on samples that it has not seen."""
    import torch
    from integer_npu import Npu
    from torch.utils._pytree import tree_leaves

    import etbackend
    from etbackend.numerics import decibels

    seen, unseen = samples[:-8], samples[-8:]
    step("Quantizing it for an NPU with 8 and 16 bits, and no float")
    program = etbackend.quantize(model, (), Npu(), kwargs=seen[0], calibration=seen)
    step("Lowering it, and running it in ExecuTorch's runtime")
    lowered = etbackend.lower(program, partitioner=etbackend.AutoTagPartitioner(Npu()))
    etbackend.runtime.register(Npu())
    with torch.no_grad():
        got, want = (
            torch.cat([tree_leaves(run(**sample))[0].clone() for sample in unseen])
            for run in (etbackend.runtime.load(lowered.to_executorch().buffer), model)
        )
    print(etbackend.explain(lowered).methods[0].summary())
    print(etbackend.diagnostics.accuracy_of(program))
    print(f"On {len(unseen)} other inputs, the NPU is at {decibels(got, want):.1f} dB to PyTorch")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT, help="a Hugging Face name or a folder")
    parser.add_argument("-o", "--output", type=Path, default=Path("model.pte"))
    parser.add_argument("--float-only", action="store_true", help="leave out the integer NPU")
    options = parser.parse_args()

    step(f"Loading {options.model}")
    logging.disable(logging.WARNING)  # torchao reports the GPU libraries that it cannot load.
    import torch
    from etbackend.partitioners import SamplePartitioner
    from torch.utils._pytree import tree_leaves

    import etbackend
    from etbackend.numerics import difference
    from etbackend.sample import SampleBackend

    try:
        model, inputs = load_model(options.model)
        step("Lowering it to the sample backend")
        lowered = etbackend.lower(model, (), SamplePartitioner(), kwargs=inputs)
        step(f"Saving {options.output}")
        etbackend.save(lowered, options.output)
        step("Running it in ExecuTorch's runtime")
        etbackend.runtime.register(SampleBackend())
        got = tree_leaves(etbackend.runtime.load(options.output)(**inputs))
    except (etbackend.EtBackendError, OSError) as error:
        sys.exit(f"error: {error}")
    with torch.no_grad():
        want = tree_leaves(model(**inputs))
    errors, problems = zip(
        *(difference(*pair) for pair in zip(got, want, strict=True)), strict=True
    )
    size, weights = options.output.stat().st_size, sum(p.nbytes for p in model.parameters())
    print(etbackend.explain(lowered).methods[0].summary())
    print(f"{options.output} is {size / 2**20:.1f} MiB, {size / weights:.3f} times the weights")
    print(f"It differs from PyTorch by {max(errors):.1e} of the largest output")
    for problem in filter(None, problems):
        print(f"An output is wrong: {problem}")
    if not options.float_only:
        try:
            in_integers(model, typical_inputs(options.model, inputs))
        except (etbackend.EtBackendError, OSError) as error:
            sys.exit(f"error: {error}")
    return int(any(problems))


if __name__ == "__main__":
    sys.exit(main())
