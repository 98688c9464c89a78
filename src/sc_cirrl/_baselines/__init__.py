"""The methods that ours is compared with."""

from sc_cirrl._baselines._methods import MEANS, ORACLE, Method, choose_methods
from sc_cirrl._baselines._task import Predict, Task

__all__ = ["MEANS", "ORACLE", "Method", "Predict", "Task", "choose_methods"]
