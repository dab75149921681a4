"""The ops of neural networks: activations, layers and losses."""
