from typing import final

from ..kernels.arrays.array import Array
from ..kernels.cuda.common.links import Link
from ..kernels.cuda.runtime.gpu import Gpu

def count_export(array: Array) -> None: ...

@final
class KeptCopies:
    def __init__(self, gpu: Gpu, homes: list[Array | None]) -> None: ...
    def keep(self, link: Link) -> Array | None: ...
