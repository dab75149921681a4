# The product behind convolution. Its left matrix is a view of overlapping windows, never a copy:
# three axes number its rows, and three more its depth.


cdef inline int64_t offset_of(
    const int64_t* shape, const int64_t* strides, int64_t* position, int count, int64_t index
) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(count - 1, -1, -1):
        position[axis] = index % shape[axis]
        offset += position[axis] * strides[axis]
        index //= shape[axis]
    return offset


cdef inline void list_offsets(
    int64_t* offsets, const int64_t* shape, const int64_t* strides, int axes, int64_t first,
    int64_t count,
) noexcept nogil:
    """Where `count` elements lie, from the one numbered `first` in row-major order."""
    cdef int64_t position[3]
    cdef int64_t offset = offset_of(shape, strides, position, axes, first), i
    cdef int axis
    for i in range(count):
        offsets[i] = offset
        for axis in range(axes - 1, -1, -1):
            offset += strides[axis]
            position[axis] += 1
            if position[axis] < shape[axis]:
                break
            offset -= shape[axis] * strides[axis]
            position[axis] = 0


cdef void multiply_windows(
    const Product* p, const Layout* layout, int64_t first_row, int64_t k, int64_t end, char* scratch
) noexcept nogil:
    """Multiply the depth from `k` to `end`, which are the ends of runs if runs are short."""
    cdef int64_t run = layout.shape[5], start = k, depth, row, height, count, done, r
    cdef int64_t run_offsets[DEPTH_BLOCK]
    cdef int64_t row_offsets[WINDOW_ROWS + TILE_ROWS]
    # Where the depth strides through memory, a shorter block keeps a's cache lines in L1.
    cdef int64_t limit = DEPTH_BLOCK if layout.strides[5] <= 4 else DEPTH_BLOCK // 3
    cdef Product rest = p[0]
    cdef Strip strip
    if p.rows > WINDOW_ROWS:
        count_path("windows: rows in groups")
    rest.b, rest.depth = submatrix(p.b, start, 0), end - start
    while k < end:
        strip.runs, strip.run_length = min(limit, end - k) // run, run
        if strip.runs == 0 or k % run:
            count_path("windows: part of a long run")
            strip.runs, strip.run_length = 1, min(run - k % run, end - k)
            strip.run_length = ceil_div(strip.run_length, ceil_div(strip.run_length, limit))
        else:
            count_path("windows: whole runs" if limit == DEPTH_BLOCK else "windows: strided runs")
        if k > start:
            count_path("windows: depth in blocks")
        list_offsets(run_offsets, &layout.shape[3], &layout.strides[3], 2, k // run, strip.runs)
        run_offsets[0] += k % run * layout.strides[5]
        strip.run_offsets, strip.a_step = run_offsets, layout.strides[5]
        depth, row = strip.runs * strip.run_length, 0
        aim_strip(&strip, &rest, k - start, depth, scratch)
        while row < p.rows:
            count, done = min(p.rows - row, WINDOW_ROWS), 0
            list_offsets(
                row_offsets, layout.shape, layout.strides, 3, first_row + row, count + TILE_ROWS
            )
            while done < count:
                height = strip_height(count - done)
                for r in range(TILE_ROWS):
                    strip.a[r] = p.a.data + row_offsets[done + r]
                multiply_strip(&strip, height)
                done += height
            row += count
        k += depth


cdef void windows_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Layout* layout = job.call.layouts[LEFT]
    cdef int64_t first_row, first_column, row = 0, column
    cdef Product share = share_of(job, index, &first_row, &first_column), p
    cdef int64_t part = index // (job.row_tasks * job.column_tasks)
    cdef int64_t height = share.rows if share.depth <= DEPTH_BLOCK else 2 * WINDOW_ROWS
    cdef int64_t start = cut(share.depth, job.depth_unit, job.depth_tasks, part)
    cdef int64_t end = cut(share.depth, job.depth_unit, job.depth_tasks, part + 1)
    if share.rows > height:
        count_path("windows: rows in blocks")
    if share.columns > job.method.block_columns:
        count_path("windows: columns in blocks")
    while row < share.rows:
        column = 0
        while column < share.columns:
            p = part_of(&share, row, height, column, job.method.block_columns)
            multiply_windows(&p, layout, first_row + row, start, end, scratch)
            column += p.columns
        row += height


cdef int windows(Call* call) noexcept nogil:
    """Operands: out, the windows, b, and a bias that may be absent. Setting: relu.

    The output and the bias have dense rows, and no operand is empty.
    """
    cdef const Layout* out = call.layouts[OUT]
    cdef int64_t run = call.layouts[LEFT].shape[5]
    cdef Job job
    job.call, job.matrices, job.depth_unit = call, 1, run if run <= DEPTH_BLOCK else 1
    job.product = bare_product(
        out.shape[0], out.shape[1], call.layouts[RIGHT].shape[0],
        matrix(<real*>call.data[LEFT], 0, 0), matrix_of(call, RIGHT), matrix_of(call, OUT),
    )
    job.product.addend = matrix_of(call, ADDEND)
    job.product.relu = call.settings.windows.relu
    job.method = Method(False, OUTER, DEPTH_BLOCK, columns_in_cache(DEPTH_BLOCK))
    run_tasks(call, windows_task, &job, share_out(&job))
    join_partial_sums(&job)
    if job.depth_tasks > 1:
        count_path(
            "windows: split depth inside runs" if run > DEPTH_BLOCK
            else "windows: split depth into single runs"
            if job.product.depth < 2 * job.depth_tasks * run
            else "windows: split depth between runs"
        )
    if job.row_tasks * job.column_tasks > 1:
        count_path("windows: split output")
    return 0
