"""The methods that ours is compared with."""

from sc_cirrl._baselines._methods import MEANS, ORACLE, Method, Predict, Task, choose_methods
