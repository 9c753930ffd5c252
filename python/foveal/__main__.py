import sys

from foveal._cli._main import main

sys.exit(main())
