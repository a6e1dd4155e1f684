"""Makes the example's package importable."""

import sys

from processes import ROOT

sys.path.append(str(ROOT / "examples"))
