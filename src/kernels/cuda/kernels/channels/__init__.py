"""Batch normalisation, in three launches each way, and the gates of squeeze-and-excite.

An input is a matrix with a column for each channel and inner place. A thread keeps to a few
columns, so it works out their channels' constants once.
"""
