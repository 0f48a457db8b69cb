"""`etbackend new`: writes a backend project from the files in `templates/`.

Each folder there is a layer, and a later layer's file continues an earlier one's. In a path,
`package` stands for the project's package and a leading `dot_` for a dot. In a file, `$package`,
`$backend`, `$entry_point` and `$distribution` are filled in, and `$$` is a dollar sign.
"""

import os
import re
import string
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from etbackend import _files
from etbackend.errors import EtBackendError

_TEMPLATES = Path(__file__).with_name("templates")
# As `<Name>Backend`, these would take the id of a backend that ExecuTorch or etbackend ships.
_TAKEN = "cpu cuda metal neutron openvino qnn sample vgf vulkan xnnpack"


def create(
    folder: Path, name: str | None = None, layers: Sequence[str] = ("common", "float")
) -> tuple[dict[str, str], list[str]]:
    """Write a project, or nothing if a file is in the way. Return its names and its files."""
    names = derive_names(Path(os.path.abspath(folder)).name if name is None else name)
    files = _render(layers, names)
    package = f"src/{names['package']}"
    schema, generated = f"{package}/program.fbs", f"{package}/program_generated.py"
    for path in (folder / file for file in (*files, generated)):
        blocked = (p for p in path.parents if os.path.lexists(p) and not p.is_dir())
        if obstacle := path if os.path.lexists(path) else next(blocked, None):
            raise EtBackendError(
                f"{str(obstacle)!r} already exists, so nothing was written. Give a new folder."
            )
    files[generated] = _generate(files[schema])
    for file in files:
        _files.make_folder((folder / file).parent)
    _files.write_texts({folder / file: text for file, text in files.items()})
    return names, sorted(files)


def derive_names(name: str) -> dict[str, str]:
    """Return names that are safe in code and commands. Only ASCII letters and digits survive."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain)
    words = re.findall(r"[a-z0-9]+", spaced.lower())
    if words[-1:] == ["backend"]:
        words.pop()
    if not words or words[0][0].isdigit() or "".join(words) in _TAKEN.split():
        words.insert(0, "my")
    return {
        "package": "_".join([*words, "backend"]),
        "backend": "".join(map(str.capitalize, [*words, "backend"])),
        "entry_point": "-".join(words),
        "distribution": "-".join([*words, "backend"]),
    }


def _render(layers: Sequence[str], names: Mapping[str, str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for layer in layers:
        for template in (_TEMPLATES / layer).rglob("*.tmpl"):
            parts = template.relative_to(_TEMPLATES / layer).with_suffix("").parts
            path = (names["package"] if p == "package" else re.sub("^dot_", ".", p) for p in parts)
            file, text = "/".join(path), string.Template(template.read_text()).substitute(names)
            files[file] = files.get(file, "") + text
    return files


def _generate(schema: str) -> str:
    from etbackend.serialization import generate_python

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "program.fbs"
        path.write_text(schema)
        return generate_python(path, "--gen-object-api")
