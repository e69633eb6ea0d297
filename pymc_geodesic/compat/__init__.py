"""Everything that relies on the internals of PyMC. Start reading at `patches`."""
