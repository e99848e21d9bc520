"""Greedy, beam and sampled decoding over one step interface. Depends on torch alone."""
