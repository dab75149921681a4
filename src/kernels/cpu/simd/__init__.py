"""The vector primitives of each instruction set, and the helpers that are built on them."""
