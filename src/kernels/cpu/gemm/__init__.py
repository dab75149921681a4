"""Matrix products: the one driver that blocks, packs, splits and finishes for any microkernel."""
