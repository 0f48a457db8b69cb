"""What to tell the user of a model that cannot be exported, or that needs care once saved."""

import re
from collections.abc import Mapping

from torch import nn
from torch.export import ExportedProgram

from etbackend._compat import OpOverload
from etbackend._ir import graphs
from etbackend.host.kernels import without_kernel

# torch raises most of these as a plain RuntimeError, so only the text tells them apart.
_BY_TEXT = {
    r"Cache'> in output": (
        "Pass use_cache=False, or wrap the model in transformers' "
        "TorchExportableModuleWithStaticCache."
    ),
    r"in output, which is not a known type": "Return tensors, in tuples, lists or dicts.",
    r"data-dependent": (
        "Python code there depends on a tensor's values. Write it with torch.where or torch.cond."
    ),
    r"fake tensor in the exported program": (
        "Export cannot follow a tensor's `.data`. Use the tensor itself, or detach() it."
    ),
    r"uninitialized parameter": "Call the model once first, so that its lazy layers get weights.",
    r"dynamic.shape|Constraints violated": "Make dynamic_shapes agree with that.",
    r"devices.*meta|meta.*device": (
        "A tensor on the meta device has no values. Load the weights first, as with "
        "load_state_dict(weights, assign=True), and give real example inputs."
    ),
    r"input type <class 'numpy": "Make each example input a tensor, with torch.from_numpy.",
    r"two devices": "Put the model and its example inputs on the CPU.",
}
_RECURRENT = (
    "Export unrolls an LSTM, a GRU or an RNN, so its sequence length cannot be dynamic. Pad to one "
    "length, or lower a single step that takes and returns the hidden state."
)
_EXPERTS = 'Load the model with experts_implementation="batched_mm".'


def on_export(error: Exception, model: nn.Module) -> str:
    if any(hasattr(module, "calculate_qparams") for module in model.modules()):
        return "It still has its observers. Call torchao's convert_pt2e on it first."
    text = str(error)
    if re.search(r"speciali[sz]ed|Constraints violated", text) and _has(model, "RNNBase"):
        return _RECURRENT
    if "data-dependent" in text and _has(model, "Experts"):
        return _EXPERTS
    if fixes := text.partition("Suggested fixes:")[2].strip().partition("\n\n")[0]:
        return f"Change dynamic_shapes, as torch suggests: {' '.join(fixes.split())}."
    remedies = (remedy for pattern, remedy in _BY_TEXT.items() if re.search(pattern, text))
    return next(remedies, "Check that the model runs on the example inputs.")


def on_missing_kernels(methods: Mapping[str, ExportedProgram]) -> dict[OpOverload, str]:
    texts = {}
    for program in methods.values():
        for op, (first, *_) in without_kernel(program).items():
            place = graphs.source_line(first) or first.name
            remedy = "Delegate it, avoid it, or link a kernel for it into the application."
            remedy = _EXPERTS if "grouped_mm" in str(op) or "integrations/moe" in place else remedy
            texts[op] = f"The host has no kernel for {op}, used at {place}. {remedy}"
    return texts


def _has(model: nn.Module, suffix: str) -> bool:
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    return any(cls.__name__.endswith(suffix) for cls in classes)
