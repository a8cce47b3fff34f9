"""The error of a layout that cannot be, or that does not fit its data."""


class LayoutError(ValueError):
    """A mesh, placement or shape is wrong. The message gives the layouts and the fix."""
