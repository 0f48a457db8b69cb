from torch.export import ExportedProgram

from etbackend._ir import meta, programs, tensors
from etbackend.errors import EtBackendError


def refuse_changed_weights(program: ExportedProgram) -> None:
    """Refuse a weight that was too large for `keep_old_values` to copy, and has changed since."""
    for node, entry in programs.stored(program).items():
        identity, digest = node.meta.get(meta.DIGEST, (None, None))
        if identity == tensors.identity(entry.tensor) and digest != tensors.digest(entry.tensor):
            raise EtBackendError(
                f"{entry.name!r} has changed since lower(), so the file would mix old weights "
                "with new ones. Lower the model again, or save it before changing it."
            )
