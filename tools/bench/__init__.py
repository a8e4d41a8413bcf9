"""The benchmark: primrefs beside eager and stock Inductor, in one run."""
