"""Runs of elementwise launches on one shape, done together a tile at a time, in cache.

A run that reads the result of the product just before it is done by that product's tasks.
"""
cimport cython
from libc.stdint cimport int64_t

from ..kernels.arrays.array cimport Array, broadcast_view, same_shape
from ..kernels._call cimport BFLOAT16, Call, Layout, ceil_div, compute_dtype, item_size
from ..kernels.arrays.launch cimport Launch
from ..kernels.launchers.views cimport merged_rows
from ..kernels.cpu.elementwise.block cimport Block, BlockFunction
from ..kernels.cpu.gemm.follower cimport Follower
from ..kernels.cpu.sharing cimport for_shares

from ..kernels.arrays.launch import load_family
from ..kernels.launchers.elementwise import MAP
from ..kernels.launchers.products import is_product


cdef enum:
    TILE = 2048  # elements
    SHORT_ROW = 16
    PRODUCT_OPERANDS = 7
    FOLLOWED_ELEMENTS = 65536  # a smaller result of a product stays in cache anyway
    FOLLOWED_DEPTH = 16  # a shallower product may have fewer tasks than its chain needs

# By whether the input is bfloat16, and then the output.
cdef size_t conversions[2][2]
conversions = load_family("any_dtype_mapping").CONVERSIONS


cdef inline int64_t tile_rows(const Links* chain) noexcept nogil:
    return max(TILE // chain.columns, 1)


cdef void run_converted(const Link* link, const Block* given, char* spare) noexcept nogil:
    """Widen each bfloat16 input into a spare tile, and round the output from one."""
    cdef Block block = given[0], copy = given[0]
    cdef int i
    if <size_t>link.function == conversions[0][0]:
        (<BlockFunction>conversions[link.bf16[1]][link.bf16[0]])(given)
        return
    for i in range(link.operands):
        if not link.bf16[i]:
            continue
        copy.rows = given.rows if i == 0 or given.row_bytes[i] else 1
        copy.columns, copy.repeats[1] = 1 if given.repeats[i] else given.columns, False
        block.data[i] = spare + i * (TILE * sizeof(float) + 64)
        block.row_bytes[i] = copy.columns * sizeof(float) if copy.rows > 1 else 0
        if i:
            copy.data[0], copy.row_bytes[0] = block.data[i], block.row_bytes[i]
            copy.data[1], copy.row_bytes[1] = given.data[i], given.row_bytes[i]
            (<BlockFunction>conversions[1][0])(&copy)
    link.function(&block)
    if link.bf16[0]:
        copy = given[0]
        copy.data[1], copy.row_bytes[1], copy.repeats[1] = block.data[0], block.row_bytes[0], False
        (<BlockFunction>conversions[0][1])(&copy)


cdef inline void run_tile(
    const Call* call, int64_t row, int64_t rows, int64_t column, int64_t columns, char* scratch
) noexcept nogil:
    cdef const Links* chain = <Links*>call.settings.chain.links
    cdef int64_t step, size
    cdef char* spare = scratch + MAX_LINKS * (TILE * sizeof(float) + 64)
    cdef const Link* link
    cdef char** data = call.data
    cdef Block block
    cdef int number, i
    cdef bint flat
    block.streaming = False
    for number in range(chain.count):
        link, flat = &chain.links[number], True
        for i in range(link.operands):
            step, block.repeats[i] = link.row_steps[i], link.repeats[i]
            size = 2 if link.bf16[i] else chain.item_size
            if link.tiles[i] >= 0:
                step, block.data[i] = columns, scratch + link.tiles[i] * (TILE * size + 64)
            else:
                block.data[i] = (
                    data[i] + (row * step + (0 if link.repeats[i] else column)) * size
                )
            block.row_bytes[i] = step * size
            flat &= step == (0 if link.repeats[i] else columns)
        block.rows, block.columns = 1 if flat else rows, rows * columns if flat else columns
        block.parameters = link.parameters
        if link.converts:
            run_converted(link, &block, spare)
        else:
            link.function(&block)
        data += link.operands


cdef void run_tiles(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const Links* chain = <Links*>call.settings.chain.links
    cdef int64_t across = ceil_div(chain.columns, TILE), tile, row, column
    for tile in range(first, end):
        row, column = tile // across * tile_rows(chain), tile % across * TILE
        run_tile(
            call, row, min(tile_rows(chain), chain.rows - row), column,
            min(TILE, chain.columns - column), scratch,
        )


cdef void run_block(
    const void* call, int64_t row, int64_t rows, int64_t column, int64_t columns, char* scratch
) noexcept nogil:
    cdef int64_t height = max(TILE // columns, 1), down = 0, across
    while down < rows:
        across = 0
        while across < columns:
            run_tile(
                <Call*>call, row + down, min(height, rows - down), column + across,
                min(TILE, columns - across), scratch,
            )
            across += TILE
        down += height


cdef bint run_with_product(const Call* call, const Links* chain) noexcept nogil:
    """Run the product. Returns whether that has also run the links."""
    cdef Follower follower = Follower(run_block, call, False)
    cdef Call product = call[0]
    cdef char* data[PRODUCT_OPERANDS + 1]
    cdef int first = call.count - PRODUCT_OPERANDS, i
    for i in range(PRODUCT_OPERANDS):
        data[i] = call.data[first + i]
    data[<int>PRODUCT_OPERANDS] = <char*>&follower
    product.count, product.data, product.layouts = PRODUCT_OPERANDS + 1, data, call.layouts + first
    product.settings = chain.product_settings
    chain.product(&product)
    return follower.is_taken


cdef int run_chain(Call* call) noexcept nogil:
    """Operands: those of each link in turn, and of any product. Setting: the links' address."""
    cdef const Links* chain = <Links*>call.settings.chain.links
    cdef int64_t tiles = ceil_div(chain.rows, tile_rows(chain)) * ceil_div(chain.columns, TILE)
    if not (chain.product and run_with_product(call, chain)):
        for_shares(call, run_tiles, tiles, chain.rows * chain.columns * chain.cost)
    return 0


cdef bint as_link(Launch launch, Link* link) except -1:
    """False if the launch is not a float formula on matrices whose rows are dense or one value."""
    if launch.kernel is not MAP or not launch.packed_settings.map.takes_scalars:
        return False
    cdef Array out = launch.operands[0], operand
    cdef const Layout* shape = &out.layout
    cdef int64_t columns = shape.shape[shape.ndim - 1] if shape.ndim else 1
    cdef int i
    if shape.size == 0 or shape.ndim == 0:
        return False
    link.function = <BlockFunction>launch.packed_settings.map.formula
    link.operands = len(launch.operands)
    for i in range(3):
        link.parameters[i] = launch.packed_settings.map.parameters[i]
    for i in range(link.operands):
        operand, link.tiles[i] = launch.operands[i], -1
        if operand.layout.size == shape.size and operand.layout.contiguous:
            link.row_steps[i], link.repeats[i] = columns, False
            continue
        operand = merged_rows(broadcast_view("chain", operand, shape.ndim, shape.shape), 1)
        if operand is None or not 0 <= operand.layout.strides[1] <= 1:
            return False
        link.row_steps[i] = operand.layout.strides[0] if shape.size > columns else 0
        link.repeats[i] = operand.layout.strides[1] == 0
        if (i == 0 and link.repeats[i]) or (
            columns < SHORT_ROW and (link.row_steps[i] or not link.repeats[i])
        ):
            return False
    return True


@cython.final
cdef class Chain:
    """Elementwise launches that run as one."""

    @property
    def op_name(self):
        launches = self.launches[self.links.count:] + self.launches[:self.links.count]
        return "+".join([launch.op_name for launch in launches])

    @property
    def own_operands(self):
        """Those that could be kept in tiles, since no product needs them in memory."""
        if self.product is None:
            return self.operands
        needed = {each.storage for each in self.product.operands if each is not None}
        return [each for each in self.operands if each is not None and each.storage not in needed]

    cdef keep_in_tiles(self, dict tiles):
        """`tiles` numbers the storages that nothing outside the chain uses."""
        cdef int number, i
        cdef Link* link
        cdef Array operand
        for number in range(self.links.count):
            link = &self.links.links[number]
            link.converts = False
            for i, operand in enumerate((<Launch>self.launches[number]).operands):
                link.tiles[i] = tiles.get(operand.storage, -1)
                link.bf16[i] = operand.layout.dtype == BFLOAT16 and link.tiles[i] < 0
                link.converts |= link.bf16[i]


cdef bint joins(Chain chain, dict seen, set written, Launch launch, const Link* link) except -1:
    """Tiles are independent only if all that touch written memory do so element for element."""
    cdef Array out = launch.operands[0], first = (<Launch>chain.launches[0]).operands[0], operand
    cdef int i
    if chain.links.count == MAX_LINKS or not same_shape(&out.layout, &first.layout) or (
        compute_dtype(out.layout.dtype) != compute_dtype(first.layout.dtype)
    ):
        return False
    for i in range(link.operands):
        operand = launch.operands[i]
        if i == 0 or operand.storage in written:
            place = operand.offset, link.row_steps[i], link.repeats[i]
            if seen.get(operand.storage, place) != place:
                return False
    return True


cdef bint can_follow(Chain chain, Launch product) except -1:
    """Whether the chain may start on a block of the product before the others are done."""
    cdef Array out = product.operands[0], a = product.operands[1], operand
    cdef const Link* link
    cdef bint reads_it = False
    cdef int number, i
    if (
        out.layout.size < FOLLOWED_ELEMENTS or a.layout.shape[a.layout.ndim - 1] < FOLLOWED_DEPTH
        or out.shape != (chain.links.rows, chain.links.columns) or not out.layout.contiguous
        or len(chain.operands) + PRODUCT_OPERANDS > MAX_LINKS * MAP_OPERANDS
    ):
        return False
    cdef set read = {each.storage for each in product.operands if each is not None}
    for number in range(chain.links.count):
        link = &chain.links.links[number]
        for i, operand in enumerate((<Launch>chain.launches[number]).operands):
            if operand.storage is out.storage:
                place = operand.offset, operand.layout.dtype, link.row_steps[i], link.repeats[i]
                if place != (out.offset, out.layout.dtype, chain.links.columns, False):
                    return False
                reads_it = True
            elif i == 0 and operand.storage in read:
                return False
    return reads_it


cdef list after_products(list steps):
    """The steps, with each product taken into the chain that can follow it."""
    cdef list joined = []
    cdef Chain chain
    for step in steps:
        if type(step) is Chain and joined and is_product(joined[len(joined) - 1]) and (
            can_follow(step, joined[len(joined) - 1])
        ):
            chain = step
            chain.product = joined.pop()
            chain.links.product = chain.product.function
            chain.links.product_settings = &chain.product.packed_settings
            chain.launches.append(chain.product)
            chain.operands += (*chain.product.operands, None)[:PRODUCT_OPERANDS]
        joined.append(step)
    return joined


def chain_elementwise(list steps):
    """The steps, with each run of elementwise launches as a Chain."""
    cdef list grouped = []
    cdef Chain chain = None
    cdef dict seen = {}
    cdef set written = set()
    cdef Launch launch
    cdef Array operand
    cdef Link link
    cdef int i
    for step in steps:
        if type(step) is not Launch or not as_link(<Launch>step, &link):
            grouped.append(step)
            chain = None
            continue
        launch = <Launch>step
        operand = launch.operands[0]
        if chain is None or not joins(chain, seen, written, launch, &link):
            chain, seen, written = Chain(), {}, set()
            chain.launches, chain.operands = [], ()
            chain.links.columns = operand.layout.shape[operand.layout.ndim - 1]
            chain.links.rows = operand.layout.size // chain.links.columns
            chain.links.item_size = item_size(compute_dtype(operand.layout.dtype))
            grouped.append(chain)
        written.add(operand.storage)
        for i in range(link.operands):
            operand = launch.operands[i]
            place = operand.offset, link.row_steps[i], link.repeats[i]
            if seen.setdefault(operand.storage, place) != place:
                seen[operand.storage] = None
        chain.links.links[chain.links.count] = link
        chain.links.count += 1
        chain.links.cost += launch.packed_settings.map.cost
        chain.launches.append(launch)
        chain.operands += launch.operands
    # Alone, a large launch is better off in the map kernel, which can write past the cache.
    return [
        step.launches[0]
        if type(step) is Chain and len(step.launches) == 1 and step.operands[0].size > 8 * TILE
        else step
        for step in after_products(grouped)
    ]
