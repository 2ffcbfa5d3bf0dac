"""Writes the parts of the manual that come from the code. `make docs` runs it.

A page marks each such part with two lines, and everything between them is replaced:

    <!-- generated: metrics -->
    <!-- end of generated text -->

`pages.PARTS` lists the names that a page can use.
"""
