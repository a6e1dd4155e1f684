"""Where the weights live at each stage, and how an update reaches every rank."""
