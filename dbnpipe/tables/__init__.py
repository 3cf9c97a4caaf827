"""Reading tabular data, and encoding it as a numeric matrix.

A `TableReader` (CSV, Excel, Parquet or data frame) yields batches of Arrow columns.
`infer_schema` decides from a sample of the rows which type and role each column has.
`TableEncoder` then converts each batch to float64 rows, with the codec of each column's type.
"""
