"""`gan-zero check`. `launch` starts or joins the ranks, `report` prints the table, and `trial` fills one row of it."""
