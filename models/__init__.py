"""The networks that the demo, tests and benchmarks use.

Each factory works without arguments and takes `norm="brn"`, `"bn"` or `"none"`. Further keyword
arguments, such as `schedule`, go to the norm layers.
"""

from models.resnet import resnet18
from models.small import cnn, mlp

__all__ = ["cnn", "mlp", "resnet18"]
