"""The graph of a traced function, and the passes that simplify, fuse and plan it."""
