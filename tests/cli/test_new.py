import ast
import json
import re
import tomllib
import zipfile

import pytest
from speed import script
from support import ROOT, install, installed_wheel, python

from etbackend.cli import main, project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("folder", "package", "backend"),
    [
        ("my-chip", "my_chip_backend", "MyChipBackend"),
        ("AcmeBackend", "acme_backend", "AcmeBackend"),
        ("3d npu", "my_3d_npu_backend", "My3dNpuBackend"),
        ("class", "class_backend", "ClassBackend"),
        ("torch", "torch_backend", "TorchBackend"),
        ("backend", "my_backend", "MyBackend"),
        ("xnnpack", "my_xnnpack_backend", "MyXnnpackBackend"),
        ("puce-é", "puce_e_backend", "PuceEBackend"),
        ("芯片", "my_backend", "MyBackend"),
        ('a"""\n$(b)', "a_b_backend", "ABBackend"),
    ],
)
def test_any_folder_name_gives_valid_code(tmp_path, folder, package, backend):
    _, files = project.create(tmp_path / folder)
    settings = tomllib.loads((tmp_path / folder / "pyproject.toml").read_text())
    entry_points = settings["project"]["entry-points"]["etbackend.backends"]
    assert list(entry_points.values()) == [f"{package}:{backend}"]
    assert f"src/{package}/program_generated.py" in files
    for file in (file for file in files if file.endswith(".py")):
        assert ast.parse((tmp_path / folder / file).read_text()).body


@pytest.mark.parametrize("obstacle", ["README.md", "src", "tests/test_backend.py"])
def test_nothing_is_written_when_a_file_is_in_the_way(tmp_path, capfd, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    assert main(["new", str(tmp_path)]) == 2
    assert "already exists" in capfd.readouterr().err
    assert contents(tmp_path) == {tmp_path / obstacle: b"mine"}


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / "README.md").symlink_to(tmp_path / "elsewhere")
    assert main(["new", str(tmp_path)]) == 2
    assert not contents(tmp_path)


def test_other_files_may_share_the_folder(tmp_path, capfd, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.chdir(tmp_path)
    assert main(["new", ".", "--name", "acme", "--json"]) == 0
    data = json.loads(capfd.readouterr().out)
    assert data["backend"] == "AcmeBackend"
    assert set(contents(tmp_path)) == {tmp_path / f for f in [*data["files"], "notes.txt"]}


def succeed(*arguments, run=python, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.once
def test_from_a_wheel_to_a_backend_with_one_more_operator(tmp_path):
    site, folder = installed_wheel(tmp_path), tmp_path / "1 o'clock $chip"
    (wheel,) = tmp_path.glob("*.whl")
    templates = (ROOT / "etbackend/cli/templates").rglob("*.tmpl")
    assert {str(t.relative_to(ROOT)) for t in templates} < set(zipfile.ZipFile(wheel).namelist())
    outside = {"run": script, "cwd": tmp_path, "site": site}
    (tmp_path / "where.py").write_text("import etbackend; print(etbackend.__file__)")
    assert str(site) in succeed("where.py", **outside)

    succeed(site / "bin/etbackend", "new", folder, **outside)
    inside = {**outside, "cwd": folder}
    assert "11 passed" in succeed("-m", "pytest", **inside)

    # The README's steps for adding an operator.
    (package,) = folder.glob("src/*_backend")
    method = re.search(r"( +@op.*?)\n +```", (folder / "README.md").read_text(), re.DOTALL)[1]
    method = re.sub("(?m)^", " ", method)
    for file, old, new in [
        ("program.fbs", "Linear }", "Linear, Sigmoid }"),
        ("backend.py", "    def compile", f"{method}\n\n    def compile"),
        ("runtime.py", "KERNELS = {", "KERNELS = {Opcode.Sigmoid: torch.sigmoid,"),
    ]:
        (package / file).write_text((package / file).read_text().replace(old, new))
    succeed("generate.py", **inside)
    install(folder, site)
    check = "check", "my-1-o-clock-chip", "sigmoid", "--suite", "operators", "--json"
    report = json.loads(succeed(site / "bin/etbackend", *check, **outside))
    assert {result["outcome"] for result in report["results"]} == {"matched"}


@pytest.mark.parametrize("options", [[], ["--native"], ["--int8"], ["--int8", "--native"]])
def test_each_kind_of_project_is_tidy(tmp_path, options):
    assert main(["new", str(tmp_path), "--name", "npu", *options]) == 0
    assert bool(list(tmp_path.glob("src/*/runtime.cpp"))) == ("--native" in options)
    succeed("-m", "ruff", "check", "--no-cache", "--select", "E,F,B", cwd=tmp_path)
