"""The rules for ATen's ops, by family. Importing a module here adds its rules to the table."""

from . import activations as activations
from . import creation as creation
from . import elementwise as elementwise
from . import indexing as indexing
from . import layers as layers
from . import reductions as reductions
from . import shapes as shapes
