"""sm.verify: train in parallel and on one rank, side by side, and compare every step."""
