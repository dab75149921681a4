KERNELS: tuple[str, ...]
call_v1: object
