"""The registered ops, called with keywords like `tf.raw_ops`.

They put the custom op itself into a graph, so XLA and exports cannot take it. `tf_gelu.gelu` and
its neighbours have no such limit.
"""

from tf_gelu._loader import library as _library

Gelu = _library.Gelu
GeluGrad = _library.GeluGrad
GeluGradGrad = _library.GeluGradGrad
Geglu = _library.Geglu
GegluGrad = _library.GegluGrad
BiasGelu = _library.BiasGelu
BiasGeluGrad = _library.BiasGeluGrad
