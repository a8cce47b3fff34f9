"""Exercise 4. On the mesh dp=2,tp=3, each rank runs tanh(x @ w) * gain on its own blocks.

x is placed "S0,R", w is "R,S1", and the scalar gain is "R,R". The result is "S0,S1".

Each rank then runs the backward pass on its own blocks too. Say how the three gradients that it
gets are placed. They were copied from the forward pass below, which is the usual mistake.
Only what is Partial may be summed: the backward pass may send 1,256 bytes.
"""

X_GRAD = "S0,R"
W_GRAD = "R,S1"
GAIN_GRAD = "R,R"
