"""A rank updates only its share, so it needs only its share of the summed gradient."""

import simmesh as sm


def step(weight, grad, velocity, mesh):
    grad = sm.reshard(grad, mesh, "S0")
    velocity = 0.9 * velocity + grad
    weight = weight - 0.1 * velocity
    return sm.reshard(weight, mesh, "R"), velocity
