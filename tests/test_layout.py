"""The rules about which code may be where, and what it must look like."""

import ast
import re
import subprocess

from harness import ROOT, clean_environment
from radon.complexity import cc_visit

SOURCES = {str(path.relative_to(ROOT)): path.read_text() for path in sorted((ROOT / "gpurun").rglob("*.py"))}
NVIDIA_SPECIFIC = re.compile(
    r"CUDA_[A-Z]|NVIDIA_|nvidia-|/dev/nvidia|nvidia\.com|libcuda|nvml[A-Z]|\b(GPU|MIG)-(?![a-z])"
)


def nodes(source, kind):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kind)]


def test_imports_keep_to_the_layers():
    subprocess.run(["lint-imports", "--no-cache"], cwd=ROOT, env=clean_environment(), check=True)


def test_only_the_driver_package_has_nvidias_names_and_syntax():
    found = []
    for name, source in SOURCES.items():
        # errors.py is a released API, and `DriverError.hung` is a part of it.
        if not name.startswith("gpurun/driver/") and name != "gpurun/errors.py":
            docstrings = {node.lineno for node in nodes(source, ast.Expr) if isinstance(node.value, ast.Constant)}
            texts = [node for node in nodes(source, ast.Constant) if node.lineno not in docstrings]
            found += [f"{name}:{text.lineno}" for text in texts if NVIDIA_SPECIFIC.search(str(text.value))]
    assert found == []


def test_every_class_has_a_docstring():
    classes = [(name, node) for name, source in SOURCES.items() for node in nodes(source, ast.ClassDef)]
    assert classes and [f"{name}: {node.name}" for name, node in classes if not ast.get_docstring(node)] == []


def test_no_function_has_more_than_20_branches():
    blocks = [(name, block) for name, source in SOURCES.items() for block in cc_visit(source) if block.letter != "C"]
    assert blocks and [f"{name}: {block.name}" for name, block in blocks if block.complexity > 20] == []
