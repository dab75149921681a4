"""Tensors, ops, the dispatch that runs them, promotion, and the protocol of devices."""
