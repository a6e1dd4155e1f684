"""The operations that dominate training time. Each has a fast form and a plain-torch twin."""

from .activation import bias_act
from .backend import use_backend
from .conv import conv2d, input_gradients_only
from .fir import fir
from .warp import warp

__all__ = ["bias_act", "conv2d", "fir", "input_gradients_only", "use_backend", "warp"]
