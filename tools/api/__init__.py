"""The Python calls: thin layers over the studies, as the commands are."""
