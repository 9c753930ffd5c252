import sys

from foveal._cli import main

sys.exit(main())
