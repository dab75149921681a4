"""The rules for ATen's ops, by family. Importing a module here adds its rules to the table."""

from . import activations as activations
from . import convolution as convolution
from . import creation as creation
from . import division as division
from . import elementwise as elementwise
from . import indexing as indexing
from . import layers as layers
from . import linalg as linalg
from . import losses as losses
from . import norms as norms
from . import padding as padding
from . import pooling as pooling
from . import recurrent as recurrent
from . import reductions as reductions
from . import resizing as resizing
from . import routing as routing
from . import scatters as scatters
from . import shapes as shapes
from . import special as special
