"""Passes that give one op a form which TensorFlow's kernels run faster. None of them compiles.

Their limits on sizes come from benchmarks/ops.py.
"""

from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.conv_forms import Blocks, Folded, Patches, Pointwise
from monitrain.compiler.passes.forms.conv_onednn import (
    FewChannels,
    LongStrides,
    PaddedApart,
    Phases,
    Pieces,
    Small,
)
from monitrain.compiler.passes.forms.conv_pass import CONV_FORMS
from monitrain.compiler.passes.forms.eigen import SmallLayers, TinyProducts, WideFilters
from monitrain.compiler.passes.forms.histograms import Histograms
from monitrain.compiler.passes.forms.lrn import BandedLrn
from monitrain.compiler.passes.forms.pooling import PooledRelu
from monitrain.compiler.passes.forms.products import TransposedWeights
from monitrain.compiler.passes.forms.resizing import ResizeProducts
from monitrain.compiler.passes.forms.slicing import SlicePadding
from monitrain.compiler.passes.forms.sums import ColumnSums

CONV_FORMS.extend(
    [
        Small(),
        Folded(),
        Pointwise(),
        Patches(),
        Blocks(),
        Phases(),
        Pieces(),
        FewChannels(),
        LongStrides(),
        PaddedApart(),
    ]
)

FORMS: list[Pass] = [
    *CONV_FORMS,
    SmallLayers(),
    TinyProducts(),
    WideFilters(),
    BandedLrn(),
    ColumnSums(),
    Histograms(),
    PooledRelu(),
    ResizeProducts(),
    SlicePadding(),
    TransposedWeights(),
]
