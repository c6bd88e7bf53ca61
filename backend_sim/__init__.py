"""The simulator: executes and times a binary. It never imports the compiler or torch."""
