"""A seeded differential fuzzer: hotgrad against PyTorch in float64. Run `python -m fuzz --help`.

`entries/` says how to draw a random call of each op, layer and optimiser, and `checks.py` what is
then checked. To add an op, copy the entry of a similar one.
"""

import os

os.environ.setdefault("HOTGRAD_POISON", "1")  # before hotgrad is imported
