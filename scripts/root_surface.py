"""The table in docs/security.md of the modules that root's entry point can import."""

from collections import defaultdict
from pathlib import Path

import grimp

ROOT = Path(__file__).resolve().parent.parent
ENTRY_POINT = "gpurun.enforced.server"
START, END = "<!-- The next table is written by scripts/generate.py. -->\n", "<!-- End of the table. -->\n"


def modules() -> list[str]:
    """The modules that root's entry point can import, even lazily. The subpackages' `__init__.py` are left out."""
    graph = grimp.build_graph("gpurun", exclude_type_checking_imports=True, cache_dir=None)
    graph.remove_import(importer="gpurun", imported="gpurun.api")  # Only a user of the Python API triggers this one.
    return sorted(graph.find_upstream_modules(ENTRY_POINT) | {ENTRY_POINT, "gpurun"})


def _line_count(module: str) -> int:
    path = ROOT / ("gpurun/__init__" if module == "gpurun" else module.replace(".", "/"))
    return len(path.with_suffix(".py").read_text().splitlines())


def table() -> str:
    reached = modules()
    by_package = defaultdict(list)
    for module in reached:
        package, _, name = module.rpartition(".") if "." in module else ("gpurun", "", "__init__")
        by_package[package.removeprefix("gpurun.")].append(name)
    lines = round(sum(map(_line_count, reached)), -2)
    rows = [f"| `{package}` | {', '.join(names)} |" for package, names in sorted(by_package.items())]
    total = f"| In all | {len(reached)} modules, about {lines:,} lines with comments and blank lines |"
    return "\n".join(["", "| Package | Modules |", "| --- | --- |", *rows, total, "", ""])


def with_table(page: str) -> str:
    return page[: page.index(START)] + START + table() + page[page.index(END) :]
