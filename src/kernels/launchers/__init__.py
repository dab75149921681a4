"""Each op's work on arrays: check the operands, allocate the results, launch kernels."""
