"""`python -m npucc`."""

from npucc.tools.cli import main

raise SystemExit(main())
