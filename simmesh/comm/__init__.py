"""Which process holds which rank, the collectives between them, and their trace."""
