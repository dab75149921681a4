from ...core.dispatch import Op

ADD_TO_SUBSCRIPT: Op
SUBSCRIPT: Op

def is_basic(key: tuple[object, ...]) -> bool: ...
