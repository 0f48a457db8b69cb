"""The delegates of ten small architectures on Vulkan or TOSA, with and without `legalize`.

    python benchmarks/delegates.py {vulkan,tosa} [architectures]

It needs `pip install transformers`, and for TOSA what requirements/tosa.txt says. TOSA's delegates
run in its reference model, with PyTorch as the host. Vulkan's are not run.
"""

import argparse
import logging
import time
from typing import Any

import torch
from architectures import MODELS
from executorch.exir import to_edge_transform_and_lower

import etbackend
from etbackend._ir import graphs
from etbackend._ir.reference import Reference


def vulkan() -> Any:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    logging.getLogger().setLevel(logging.WARNING)  # That import has lowered it.
    return VulkanPartitioner()


def tosa() -> Any:
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    return TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))


class OnTosa(Reference):
    def call_delegate(self, delegate: Any, *inputs: Any) -> list[Any]:
        import tosa_reference_model

        arrays = [each.contiguous().numpy() for each in inputs]
        results, status = tosa_reference_model.run(
            delegate.processed_bytes, arrays, verbosity="NONE"
        )
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"TOSA's reference model says {status}.")
        return list(map(torch.from_numpy, results))


def counts(lowered: Any) -> str:
    module = lowered.exported_program().graph_module
    return f"{len(graphs.delegates(module))} and {len(graphs.operators(module))}"


def measure(name: str, partitioner: Any) -> str:
    torch.manual_seed(0)
    model, *calls = MODELS[name]()
    model, start = model.eval(), time.perf_counter()
    try:
        program = torch.export.export(model, calls[0])
        stock = counts(to_edge_transform_and_lower(program, partitioner=[partitioner()]))
    except Exception as error:
        stock = f"it raises {str(error)[:60]!r}"
    middle = time.perf_counter()
    lowered = etbackend.lower(model, calls[0], partitioner(), legalize=True)
    ratio = (time.perf_counter() - middle) / (middle - start)
    text = f"{name}: stock, {stock}; legalized, {counts(lowered)}; lowering {ratio:.2f}"
    if partitioner is tosa:
        with torch.no_grad():
            pairs = [(OnTosa(lowered.exported_program())(call)[0], model(*call)) for call in calls]
        text += (
            f"; error {max((got - want).abs().max() / want.abs().max() for got, want in pairs):.0e}"
        )
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend", choices=("vulkan", "tosa"))
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    print("Delegates and the host's operators:")
    for name in options.names or MODELS:
        print(measure(name, {"vulkan": vulkan, "tosa": tosa}[options.backend]), flush=True)
