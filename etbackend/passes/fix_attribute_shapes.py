from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs


def fix_attribute_shapes(program: ExportedProgram) -> None:
    """Give each attribute a static fake. Without one, ExecuTorch 1.5 makes its sizes symbolic."""
    for body in graphs.bodies(program.graph_module):
        for node, tensor in graphs.tensor_attributes(body).items():
            node.meta["val"] = exir.fake(tensor, program.graph)
