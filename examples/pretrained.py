"""Export a pretrained model to a .pte, run it in ExecuTorch, and say how far it is from PyTorch."""

import argparse
import logging
import sys
import time
from pathlib import Path
from typing import Any

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT, help="a Hugging Face name or a folder")
    parser.add_argument("-o", "--output", type=Path, default=Path("model.pte"))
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
    return int(any(problems))


if __name__ == "__main__":
    sys.exit(main())
