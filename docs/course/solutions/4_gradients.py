"""Mesh dim by mesh dim: S stays S. An R whose copies did different work gets a P."""

X_GRAD = "S0,P"
W_GRAD = "P,S1"
GAIN_GRAD = "P,P"
