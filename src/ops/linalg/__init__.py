"""Matrix products, solves and factorisations."""
