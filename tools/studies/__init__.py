"""Each study drives launches in its own way, and declares the kind of report that it gives."""
