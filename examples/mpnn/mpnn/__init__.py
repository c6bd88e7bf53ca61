"""The application behind run_training.py: flags, data sets, epochs, checkpoints and scores."""
