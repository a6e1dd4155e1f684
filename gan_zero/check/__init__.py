"""`gan-zero check`.

Start at `launch`, which starts or joins the ranks. `report` prints the table, and `trial` fills one row of it.
"""
