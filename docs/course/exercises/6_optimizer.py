"""Exercise 6. Shard SGD with momentum by hand, on the mesh dp=4. The weight is (16, 8).

The weight arrives as R and must leave as R. The gradient arrives as P, straight from the backward
pass. The velocity arrives as S0 and must leave as S0, since a rank has no room for all of it.

The code below is right, but sends 4,608 bytes. Plain data parallelism sends 3,072: match that.
"""

import simmesh as sm


def step(weight, grad, velocity, mesh):
    grad = sm.reshard(grad, mesh, "R")
    velocity = 0.9 * velocity + grad
    weight = weight - 0.1 * velocity
    return sm.reshard(weight, mesh, "R"), velocity
