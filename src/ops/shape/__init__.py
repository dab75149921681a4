"""Making, reshaping and indexing tensors."""
