"""`python -m gan_zero.cli`, the same as `gan-zero`."""

import sys

from gan_zero.cli import main

if __name__ == "__main__":
    sys.exit(main())
