"""The kernels, in TileLang's Ascend dialect. Importing any of these modules imports TileLang.

A function marked `@T.macro` is traced: its `for` loops become device loops, its assignments become
registers, and an `if` on a Python value picks what is emitted.
"""
