"""Models that other libraries build. Those libraries are optional, and are never imported here."""
