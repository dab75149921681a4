# The block sizes and costs of products, of sharing out work, and of the thread pool.
#
# Each says what it is and where its value comes from. "Derived" follows from the stated facts.
# "By hand" was picked while tuning, and no measurement of it was kept: before changing one, compare
# `pytest --benchmark` on both sides. Those marked "bits" decide the order of a product's sums.

# The thread pool. All by hand, from one fact: waking a sleeper takes tens of microseconds, which is
# longer than most gaps between two ops.
cdef enum:
    SPIN_NS = 30000  # an idle worker spins this long, and then yields its core between looks
    YIELD_NS = 250000  # after this long it sleeps
    CALLER_SPIN_NS = 100000  # the caller spins this long for the workers, and then sleeps
    SPINS_PER_YIELD = 16  # a worker's looks for a job between two readings of the clock
    SPINS_PER_CLOCK = 32  # the same for the caller
    FEW_LANES = 4  # looking into each of so few costs less than keeping a list of those with tasks

# Sharing out any kernel's work. All by hand.
cdef enum:
    TINY_ELEMENTS = 4096  # smaller operands keep the GIL: the call ends before another could use it
    SHARE_WORK = 12288  # the additions of two floats that are worth a thread
    MANY_SHARES = 16  # with this many times that for each thread, the work is cut finer
    SHARES_PER_THREAD = 8  # into this many tasks for each, in case a thread is held up

# Sharing out a product. All by hand.
cdef enum:
    THREAD_CYCLES = 4500  # less work is not worth a thread
    TASK_CYCLES = 1500000  # more is worth cutting again, in case a thread is held up
    MAX_TASKS_PER_THREAD = 16  # where that cutting stops
    TASK_ROWS = 512  # the rows over which packing b pays well
    SHALLOW_DEPTH = 32  # a product with less depth mostly writes, so it is cut by rows
    SHALLOW_ROWS = 32  # if each task then has this many
    WIDE_PANELS = 16  # with more panels, uneven shares of the columns matter little
    LONG_DEPTH_RATIO = 4  # a depth this many times the longer side is split too (bits)
    SPLIT_DEPTH = 1024  # the least depth of such a part (bits)
    FEW_ROWS_SPLIT_DEPTH = 256  # the same, for a product of few rows (bits)
    SPLIT_WORK = 65536  # the least multiply-adds of such a part (bits)
    MAX_SPLITS = 64  # the most parts (bits)
    JOIN_ELEMENTS = 32768  # the partial sums that are worth a thread to add up
    SHARED_B_TASKS = 4  # so many threads share one packed copy of b
    PACKED_TASK_ROWS = 32  # the fewest rows of a task whose b is packed already
    WIDEST_BY_ROWS = 4  # with more columns to a row, no task should have to read all of b
    PACKED_DEPTH = 128  # of a task that packs b for the others
    PACKED_COLUMNS = 128  # the same: a multiple of any NR
    PAIRS_UNIT = 32  # a batch of inner products is cut only at multiples of this
    PAIRS_DEPTH = 128  # the depth of theirs that one lane sums at a time (bits)
    TINY_PRODUCT = 32768  # up to so many multiply-adds, dense matrices go straight to tiles (bits)
    TINY_ROWS = 6  # if they have this many rows (bits)
    TINY_SIDE = 8  # so do any matrices with no longer side (bits)

# The blocks of a product on one thread. By hand, unless they say otherwise.
cdef enum:
    DEPTH_BLOCK = 512  # the depth that is summed in registers at a time (bits)
    L2_SIXTEENTHS = 9  # the share of L2 that packed b fills, leaving room for what streams past
    ROW_GROUP = 48  # the rows of a that are packed at a time
    FEW_ROWS = 12  # up to so many rows, b is not worth packing (bits)
    FEW_ROWS_PANELS = 8  # if it also has this many panels (bits)
    FEW_ROWS_BYTES = 65536  # and more than this many bytes (bits)
    FEW_ROWS_DEPTH = 48  # it is read at this depth, nearly in the order that it lies in (bits)
    STREAMED_ROWS = 2  # up to so many rows, b is streamed without tiles, as bfloat16 is (bits)
    OBVIOUS_PANELS = 4  # a dense product this wide takes tiles without weighing the costs (bits)
    DOT_BYTES = 8192  # the depth of a block of dot products (bits)
    DOT_BYTES_AHEAD = 1024  # how far ahead they fetch bfloat16 columns
    DOT_GROUP = 48  # the most rows for which dot products are considered (bits)
    DOT_COLUMNS = 1024  # the columns of sums held in scratch space, for up to DOT_GROUP rows (bits)
    STREAMED_COLUMNS = 4096  # the same, for streamed rows
    SUMS_COLUMNS = 256  # the same, for more than DOT_GROUP rows
    TRANSPOSED_COLUMNS = 128  # the columns of sums that are transposed at a time
    # An operand is read where it lies if it spans little enough to stay in L1. These are half of
    # and all of the two usual sizes of L1, 32 kB and 48 kB.
    IN_PLACE_A_BYTES = 32768
    IN_PLACE_B_BYTES = 49152
    REREAD_B_BYTES = 16384  # for a b that is read again for more than REREAD_ROWS rows
    REREAD_ROWS = 64
    PACKING_AHEAD = 4  # packing b fetches the row so many further on
    FETCHED_ELEMENTS = 32768  # a larger a is fetched ahead of its use
    SHORT_STRIP = 4096  # columns times depth
    STRIPS_AHEAD = 3  # such a strip fetches the rows of a so many strips further on

# Skipping a product's zeros. All by hand.
cdef enum:
    SEARCHED_SIDE = 64  # a product with a shorter side is not searched for them
    STEPS_PER_SAMPLE = 16  # one in so many steps of the depth is looked at first
    MOST_SAMPLES = 64
    ENOUGH_SAMPLES = 2  # if so many of those add nothing, all the steps are looked at
    SCATTERING_PRIME = 1000003  # its multiples, modulo the depth, are the sampled steps
    FLAGGED_STEPS = 128  # the steps that one task looks at

# Convolution. Those from GRADIENT_ROWS to MOST_TILES were swept on ResNet-18's layers on Zen 5.
# Halving or doubling one of them there costs at most a tenth.
cdef enum:
    WINDOW_ROWS = 384  # the pixels that are worked on at a time, so that their sums stay in cache
    WINDOW_DEPTH = 576  # the depth that is summed in registers at a time: 3x3 of 64 channels (bits)
    GRADIENT_OUTPUT_BLOCKS = 8  # the most blocks of outputs that share one gathering of windows
    GRADIENT_ROWS = 576  # the taps times inputs that a task of a weight's gradient makes
    GRADIENT_PIXELS = 128  # the pixels that it sums in registers at a time (bits)
    GRADIENT_TILES = 32  # the same for Winograd's tiles (bits)
    STREAMED_TILES = 24  # a block of tiles that a stored, transformed weight streams past
    MOST_TILES = 64  # a block for which each task transforms the filters, and all that fit
    FEWEST_TILES = 8  # the smallest that such a block is made, to give more threads a task
    # The rest are by hand.
    TRANSFORMED_INPUTS = 8  # whose filters one task transforms for the others
    FEW_TILES = 128  # up to so many, transforming the filters in each task beats storing them
    FEWEST_CHANNELS = 16  # for the transform: with fewer, a vector of the widest target is not full
    MOST_CHANNEL_BYTES = 8192  # with more, too few tiles' patches fit in a thread's scratch space
    GRADIENT_TASKS = 32  # a weight's gradient is split over the pixels for at least so many (bits)
    SPLIT_CYCLES = 65536  # and for the square root of its cycles over this (bits)
    JOINED_OUTPUTS = 4  # that one task adds up the splits' sums for
    # A share of it has at least so many, so that its products take five times as long as its sums.
    SPLIT_PIXELS = 512
    SPLIT_TILES = 64

# The model of a product's cycles, which chooses its method (bits) and its number of tasks.
cdef extern from *:
    """
    #define HG_FMA_CYCLES 0.5
    #define HG_FMA_LATENCY 4.0
    #define HG_DOT_ROW_CYCLES 2.3
    #define HG_DOT_FINISH_CYCLES 12.0
    #define HG_COPY_VECTOR_CYCLES 2.0
    #define HG_TRANSPOSE_VECTOR_CYCLES 3.0
    #define HG_COPY_ELEMENT_CYCLES 1.0
    #define HG_STRIDED_A_CYCLES 0.3
    #define HG_STRIDED_OUT_CYCLES 0.7
    #define HG_FLIP_GAIN 0.95
    """
    # Derived: recent x86 cores start two vector multiply-adds in a cycle, and each takes four.
    const double FMA_CYCLES "HG_FMA_CYCLES"
    const double FMA_LATENCY "HG_FMA_LATENCY"
    # The rest are by hand. A row's step of four dot products, and the adding up of their lanes:
    const double DOT_ROW_CYCLES "HG_DOT_ROW_CYCLES"
    const double DOT_FINISH_CYCLES "HG_DOT_FINISH_CYCLES"
    # Moving a vector, a vector of a transposed block, and a lone element:
    const double COPY_VECTOR_CYCLES "HG_COPY_VECTOR_CYCLES"
    const double TRANSPOSE_VECTOR_CYCLES "HG_TRANSPOSE_VECTOR_CYCLES"
    const double COPY_ELEMENT_CYCLES "HG_COPY_ELEMENT_CYCLES"
    # What an element of a, or of the output, costs more if its rows are not dense:
    const double STRIDED_A_CYCLES "HG_STRIDED_A_CYCLES"
    const double STRIDED_OUT_CYCLES "HG_STRIDED_OUT_CYCLES"
    # The transposed product is taken if it costs less than this share of the straight one:
    const double FLIP_GAIN "HG_FLIP_GAIN"

cdef enum:
    MATRIX_CYCLES = 60  # starting on one matrix of a batch; by hand
    SCRATCH_SUMS_CYCLES = 100  # starting to collect sums in scratch space; by hand
