"""The package's shape: its public names, the direction of its imports, its docs and its wheel."""

import ast
import re
import shutil
import subprocess
import zipfile

import api
import networkx
import pytest
import rules
from speed import script
from support import ROOT, python

LAYERS = ["_ir", "numerics", "constraints", "fx", "backend", "serialization", "edges"]
LAYERS += ["validation", "rewrites", "forms", "matching", "target", "legalization", "host"]
LAYERS += ["probing", "passes", "compiling", "partitioning", "lowering", "saving"]
LAYERS += ["runtime", "quantization", "named_backend", "simulation", "sample", "diagnostics"]
LAYERS += ["testing", "cli", "__main__", "partitioners"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_one_way():
    def level(name):
        return LAYERS.index(name) if name in LAYERS else -1

    for path in set(ROOT.glob("etbackend/**/*.py")) - {ROOT / "etbackend/__init__.py"}:
        layer = path.relative_to(ROOT / "etbackend").parts[0].removesuffix(".py")
        for parts in (parts for parts in imports(path) if parts[0] == "etbackend" and parts[1:]):
            assert level(parts[1]) <= level(layer), f"{path} imports {parts}"


def test_no_modules_import_each_other_in_a_ring():
    """Imports inside a function or under TYPE_CHECKING count too."""
    paths = [path for path in ROOT.glob("etbackend/**/*.py") if "templates" not in path.parts]
    modules = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in paths}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    network = networkx.DiGraph()
    for name, path in modules.items():
        for parts in imports(path):
            known = [each for n in (0, 1) if (each := ".".join(parts[: len(parts) - n])) in modules]
            network.add_edges_from((name, each) for each in known[:1])
    assert network.number_of_edges() > len(modules)
    assert next(networkx.simple_cycles(network), None) is None


def test_the_sample_and_the_partitioners_use_public_names_only():
    public = {path for path, _ in api.names()} | set(api.MODULES)
    for path in [*ROOT.glob("etbackend/sample/*.py"), *ROOT.glob("partitioners/*.py")]:
        used = {".".join(parts) for parts in imports(path) if parts[0] == "etbackend"}
        assert not {name for name in used - public if ".sample." not in name}, path


def test_the_reference_is_current():
    assert api.PAGE.read_text() == api.reference(), "Run: python scripts/api.py"


def test_the_table_of_rules_is_current():
    assert rules.PAGE.read_text() == rules.page(), "Run: python scripts/rules.py"


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
@pytest.mark.once
def test_the_guides_run_as_written(tmp_path):
    pages = ("quick-start", "writing-a-backend", "partitioning", "legalization", "integer-chips")
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    (tmp_path / "guide.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))
    done = script("guide.py", cwd=tmp_path)
    assert done.returncode == 0 and "2 of 3 operators in 1 delegate" in done.stdout, done.stderr
    assert "aten.div.Tensor, aten.pow.Tensor_Scalar, aten.neg.default: mul" in done.stdout


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_accuracy_runs_as_written(tmp_path):
    shutil.copy(ROOT / "examples/integer_npu.py", tmp_path)
    assert "1 (linear)" in run_page("accuracy", tmp_path)[1]


def run_page(name, folder):
    text = (ROOT / "docs" / f"{name}.md").read_text()
    (folder / "guide.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))
    done = script("guide.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    return text, done.stdout


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_an_outside_compiler_prints_what_it_says(tmp_path):
    text, printed = run_page("outside-compiler", tmp_path)
    wanted = re.search(r"```text\n(.*?)```", text, re.S)[1]
    assert re.sub(r"py:\d+", "py", printed.strip()) == re.sub(r"py:\d+", "py", wanted.strip())
    entries = {path: path.stat().st_mtime_ns for path in tmp_path.glob("chip-cache/*")}
    assert run_page("outside-compiler", tmp_path)[1] == printed
    assert entries == {path: path.stat().st_mtime_ns for path in tmp_path.glob("chip-cache/*")}


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_language_models_runs(tmp_path):
    assert run_page("language-models", tmp_path)[1].startswith("0.16 of one table")


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_a_language_model_on_an_npu_runs(tmp_path):
    shutil.copy(ROOT / "examples/integer_npu.py", tmp_path)
    assert "dB against float on 40 samples" in run_page("npu-language-models", tmp_path)[1]


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_transformers_runs(tmp_path):
    shutil.copy(ROOT / "examples/integer_npu.py", tmp_path)
    text, printed = run_page("transformers", tmp_path)
    assert "in 1 delegate" in printed and int(re.search(r"(\d+) dB to float", printed)[1]) > 35
    assert f"in {len((tmp_path / 'integer_npu.py').read_text().splitlines())} lines" in text


@pytest.mark.slow
@pytest.mark.once
def test_the_guide_to_xnnpack_prints_what_it_says(tmp_path):
    text, printed = run_page("xnnpack", tmp_path)
    assert printed == re.search(r"```text\n(.*?)```", text, re.S)[1]


@pytest.mark.slow
def test_the_page_on_executorchs_tools_runs(tmp_path):
    printed = run_page("executorch-tools", tmp_path)[1]
    assert "1/aten_relu_default ['aten.relu.default']" in printed and "[layer_norm]" in printed


@pytest.mark.slow
@pytest.mark.once
def test_a_wheel_does_the_main_job_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    built = python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["etbackend"]
    command = ["git", "ls-files", "etbackend", "partitioners", "schemas"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        assert (site / "etbackend" / name.removeprefix("etbackend/")).exists(), name

    shutil.copy(ROOT / "examples/kv_cache_decoder.py", tmp_path)
    code = "import kv_cache_decoder as k; print(k.etbackend.partitioners.__file__); k.main()"
    (tmp_path / "main.py").write_text(code)
    done = script("main.py", cwd=tmp_path, site=site)
    assert done.returncode == 0 and done.stdout.startswith(str(site)), done.stderr
