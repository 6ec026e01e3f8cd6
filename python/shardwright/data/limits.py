"""The most that we take from a data file. docs/data.md lists these."""

LONGEST_ROW = 64 << 20
"""Characters in a line or a row. A million token ids with their labels take a quarter of it."""
LINES_ABOVE_HEADER = 100
LONGEST_HEADER = 1 << 20

LARGEST_EXPANSION = 200
"""Of a compressed file. Prose packs to about a third, and a gzip bomb to a thousandth."""
ANY_EXPANSION_UP_TO = 128 << 20
