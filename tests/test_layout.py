"""The rules about which code may be where."""

import subprocess

from harness import ROOT, clean_environment


def test_imports_keep_to_the_layers():
    subprocess.run(["lint-imports", "--no-cache"], cwd=ROOT, env=clean_environment(), check=True)
