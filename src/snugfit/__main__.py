import sys

from snugfit.cli.main import main

sys.exit(main())
