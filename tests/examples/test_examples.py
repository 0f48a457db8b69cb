import ast
import re

import pytest
from speed import script
from support import ROOT


@pytest.mark.slow
def test_the_tiny_backend():
    done = script(ROOT / "examples/tiny_backend.py")
    assert "3 of 4 operators in 2 delegates" in done.stdout, done.stderr
    assert "Matches PyTorch" in done.stdout and "Warning" not in done.stderr


@pytest.mark.slow
def test_the_decoder_generates_pytorchs_tokens():
    done = script(ROOT / "examples/kv_cache_decoder.py")
    got, want = map(ast.literal_eval, re.findall(r"\[.*\]", done.stdout))
    assert got == want and len(got) == 20 and len(set(got)) > 5, done.stderr
    assert float(re.search(r"is (\S+) times", done.stdout)[1]) < 1.05


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("number", [0, 1])
def test_the_readmes_examples_print_what_it_says(tmp_path, number):
    code, output = re.findall(
        r"```python\n(.*?)```\s+```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )[number]
    (tmp_path / "example.py").write_text(code)
    done = script("example.py", cwd=tmp_path)
    assert done.stdout.replace(f"{tmp_path}/", "") == output, done.stderr


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        pytest.param("microsoft/resnet-50", marks=pytest.mark.exhaustive),
    ],
)
def test_pretrained_models(name, tmp_path):
    options = [] if "MiniLM" in name else ["--float-only"]
    done = script(ROOT / "examples/pretrained.py", name, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    figures = re.search(r"in (\d+) deleg.*, (\S+) times.*by (\S+) of", done.stdout, re.DOTALL)
    delegates, size, error = map(float, figures.groups())
    assert 1 <= delegates <= 3 and size <= 1.02 and error <= 1e-4
    if not options:
        pattern = r"in 1 delegate.*with (\d+)% of the multiplications.*NPU is at (\S+) dB"
        wide, decibels = map(float, re.search(pattern, done.stdout, re.DOTALL).groups())
        assert wide <= 80 and decibels >= 18


@pytest.mark.notebook
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/notebooks/*.ipynb")), ids=lambda p: p.stem
)
def test_notebooks(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600, kernel_name="python3")
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
