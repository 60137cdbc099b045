import sys

from ggufsmith.cli.main import main

sys.exit(main())
