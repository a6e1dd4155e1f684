"""What the memory report and the time report share. Only `drawing` imports matplotlib."""
