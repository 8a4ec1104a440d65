"""Ask the ranks of a stalled job where they stand, and name those that did not arrive."""
