from torch.export import ExportedProgram

from etbackend._ir import graphs, meta


def remove_tags(program: ExportedProgram) -> None:
    """Remove the tags that ExecuTorch leaves in control flow, which trip the next partitioner."""
    for node in graphs.host_nodes(program.graph_module):
        for key in (meta.TAG, meta.UNIT, meta.ABSORBED, meta.JOB):
            node.meta.pop(key, None)
