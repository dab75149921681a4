from ...core.batching import BatchRule
from ...core.dispatch import Op

ADD_TO_SUBSCRIPT: Op
SUBSCRIPT: Op
update_in_batch: BatchRule

def is_basic(key: tuple[object, ...]) -> bool: ...
