"""Alignment by value: where in the reference the values of a piece lie, whatever its layout."""
