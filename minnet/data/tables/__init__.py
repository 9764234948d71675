"""Tables as people have them.

First the file's form is detected, from a sample: its `dialect`, its `heading`, each column's
`notation`, and the `choice` of inputs and targets. Then it is read in that form, with no
more guessing: `body` gives a Grid of raw cells, `columns` turns them into numbers or refuses one,
and `contents` gathers those in the `store` on which the `table` stands.
"""

from minnet.data.tables.reading import arrange_like, read_like, read_table, table_of_inputs

__all__ = ["arrange_like", "read_like", "read_table", "table_of_inputs"]
