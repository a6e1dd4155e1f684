"""Makes the example and its plain-torch twin importable."""

import sys

from processes import ROOT

sys.path += [str(ROOT / "examples" / "distill"), str(ROOT / "benchmarks")]
