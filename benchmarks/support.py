"""The parts of tests/support that the benchmarks use. They need the development dependencies."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from copies import Copy, public_python
from enforced_site import ANN, Site, why_no_site

__all__ = ["ANN", "Copy", "Site", "public_python", "why_no_site"]
