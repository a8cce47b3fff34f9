import sys

from simmesh.cli.main import main

sys.exit(main())
