"""Reports as web pages. A page is drawn from the JSON report alone, and needs nothing else."""
