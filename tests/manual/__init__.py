"""The manual's code, taken from its pages and run. `test_pages.py` fails on a block that no test here runs."""
