# The public names that are imported on first use, which keeps `import hotgrad` short.
# Type checkers read this file, and so does `__init__.py`.
from . import devices as devices
from . import distributed as distributed
from . import kernels as kernels
from . import linalg as linalg
from . import nn as nn
from . import optim as optim
from . import random as random
from . import special as special
from ._checkpoints import load as load
from ._checkpoints import save as save
from .control.flow import cond as cond
from .control.flow import scan as scan
from .control.flow import while_loop as while_loop
from .interop.onnx.export import export_onnx as export_onnx
from .tracing import function as function
from .tracing import profile as profile
