# The settings of each kernel: the numbers that it takes beside its operands.
#
# This file is their only declaration. A kernel and a Cython launcher use the struct, as in
# `settings.product.relu`. A Python launcher passes keywords and a CUDA variant reads
# `launch.settings.relu`, both by the names that `arrays/launch.pyx` finds in the struct.
# Every field is an int64_t or a double, and a flag is an int64_t. A `microkernel` is the address
# of a descriptor from cpu/gemm/microkernel.pxd.

cdef struct MapSettings:
    int64_t formula  # the address of a BlockFunction
    int64_t cost  # of an element, in additions
    int64_t takes_scalars
    double parameters[8]

cdef struct ChainSettings:
    int64_t links  # their address

cdef struct MatrixSettings:
    int64_t microkernel

cdef struct ProductSettings:
    int64_t relu
    int64_t microkernel

cdef struct ConvolutionSettings:
    int64_t stride_down
    int64_t stride_across
    int64_t top  # the padding, which may be negative
    int64_t left
    int64_t dilation_down  # likewise
    int64_t dilation_across
    int64_t relu
    int64_t microkernel
    int64_t plain_microkernel

cdef struct PoolSettings:
    int64_t height  # of a window
    int64_t width
    int64_t stride_down
    int64_t stride_across
    int64_t padding_down
    int64_t padding_across

cdef struct AttentionSettings:
    int64_t microkernel
    int64_t causal
    double scale
    double dropout  # the chance of dropping a weight

cdef struct RecurrentSettings:
    int64_t reverse  # whether the forward pass starts at the end of each sequence
    int64_t microkernel

cdef struct LinearLossSettings:
    int64_t microkernel
    int64_t has_ignore_index
    int64_t ignore_index
    double label_smoothing

cdef struct NormalizeSettings:
    int64_t centered  # whether to take the mean off
    double eps

cdef struct BatchNormSettings:
    int64_t activation  # none, relu or silu
    double eps

cdef struct MomentsSettings:
    double eps

cdef struct SoftmaxSettings:
    int64_t kind  # from softmax_call.pxd
    int64_t has_ignore_index
    int64_t ignore_index
    double label_smoothing

cdef struct ReduceSettings:
    int64_t kind  # from kinds.pxd
    int64_t axes  # a bit for each reduced axis
    double divisor  # of a float result

cdef struct SpreadSettings:
    int64_t axes  # a bit for each reduced axis
    int64_t takes_root
    double divisor
    double eps

cdef struct IndexSettings:
    int64_t negatives  # what a negative index means

cdef struct WrapSettings:
    int64_t negatives  # first, as above, since the kernels share their check of the indices
    int64_t length  # of the indexed axis

cdef struct SelectSettings:
    int64_t descending

cdef struct CountSettings:
    int64_t integer_start  # for an int64 output
    int64_t integer_step
    double start  # for a float output
    double step

cdef struct ScatterSettings:
    int64_t negatives  # where IndexSettings has it
    int64_t how  # from any_dtype_indexing.pyx

cdef struct RotarySettings:
    int64_t interleaved

cdef struct UniformSettings:
    double low
    double width
    double largest  # the float just below the high end

cdef struct NormalSettings:
    double mean
    double std

cdef struct IntegersSettings:
    int64_t lowest
    int64_t highest

cdef struct DropoutSettings:
    double p

cdef struct RangeSettings:
    double low
    double high

cdef struct StepSettings:
    int64_t rule  # from optimizer_call.pxd
    int64_t group  # the row of the options
    int64_t first_count  # where the first parameter's count is
    int64_t tick  # 1 in the one launch of a step that counts it

# A member has its kernel's name, and a kernel with no member has no settings. Kernels whose members
# are of one type may share code that reads either.
cdef union Settings:
    MapSettings map
    ChainSettings chain
    ProductSettings product
    MatrixSettings pack, cholesky, cholesky_grad, solve_lower, solve_upper, factor, solve
    MatrixSettings determinant, cofactors
    MatrixSettings minus_whole_product, minus_lower_product, minus_upper_product
    ConvolutionSettings convolve, weight_gradient
    ConvolutionSettings depthwise, depthwise_input_grad, depthwise_weight_grad
    PoolSettings pool, unpool
    AttentionSettings attend, attend_grad
    NormalizeSettings normalize, normalize_grad
    BatchNormSettings batch_norm, batch_norm_sums, batch_norm_input_grad
    MomentsSettings channel_moments, group_norm
    SoftmaxSettings softmax
    LinearLossSettings linear_loss
    RecurrentSettings recur, recur_grad
    ReduceSettings reduce, widen
    SpreadSettings finish
    IndexSettings gather, scatter_add
    ScatterSettings scatter
    RotarySettings rotate
    WrapSettings wrap_indices
    SelectSettings select_first
    CountSettings count_up
    UniformSettings uniform
    NormalSettings normal
    IntegersSettings integers
    DropoutSettings dropout
    RangeSettings within
    StepSettings step
