from ..arrays.array cimport Array


cpdef tuple cross_entropy(Array logits, Array labels, object ignore_index, double smoothing)
cpdef tuple loss_options(object ignore_index, object label_smoothing)
