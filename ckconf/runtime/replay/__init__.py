"""What a recomputation must find as the first run found it."""
