"""Matrix products: the microkernels, and the one driver that runs any of them."""
