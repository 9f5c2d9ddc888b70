"""The JSON objects and the CSV files that both the commands and the admin API print.

A document is a struct, and one function builds it. So the commands and the admin API cannot drift apart.
The docstring of each struct is also its description in the admin API's OpenAPI document.

The commands must work without `comporta[gateway]`, so nothing in this package may import Starlette.
"""
