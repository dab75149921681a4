"""Random nestings of the transforms, loops and branches, against Python's loops over PyTorch.

`programs.py` writes a program's source, `libraries.py` gives its names two meanings, and
`checks.py` compares them.
"""
