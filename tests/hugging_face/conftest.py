import sys

import pytest
from ranks_harness import Pool
from resident_memory import map_large_blocks


@pytest.fixture(scope="package")
def two_ranks():
    """New ranks, in which `resident_memory` can measure. All tests here share them, as the imports take seconds."""
    pool = Pool(2)
    if sys.platform == "linux":
        pool.run(map_large_blocks)
    yield pool
    pool.close()
