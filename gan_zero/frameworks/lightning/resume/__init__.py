"""What it takes for Lightning's loops and callbacks to stop together and to resume exactly."""
